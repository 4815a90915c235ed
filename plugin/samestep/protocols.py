"""What a sampler says about itself."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from samestep.checks import whole_number


@dataclass(frozen=True)
class BatchLayout:
    """The samples in one yielded batch, and the ranks that the sampler is already split over."""

    batch_size: int
    sharded_over: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "batch_size", whole_number("batch_size", self.batch_size))
        object.__setattr__(self, "sharded_over", whole_number("sharded_over", self.sharded_over))


@runtime_checkable
class BatchSizeProvider(Protocol):
    """A sampler or loader that knows its batch size."""

    def batch_layout(self) -> BatchLayout: ...
