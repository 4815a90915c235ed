"""What a prepared loader needs from a sampler or from a stream that splits itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from samestep.errors import TopologyError
from samestep.state.envelope import differences


class Cursor(NamedTuple):
    """A place in a foreign order."""

    pass_index: int = 0
    batches: int = 0
    """Batches of this pass that each rank has had."""
    samples: int = 0
    """Samples of this pass over all ranks."""
    bookmark: tuple[str, ...] = ()
    """The next micro-step's `Turn.bookmark`. At the start of a pass, `Feed.end_bookmark` of the one before."""


class Turn(NamedTuple):
    """One micro-step: a batch for every rank."""

    work: Any
    """What `Feed.load` needs to make this rank's batch."""
    samples: int
    """Over all ranks, without padding."""
    real: tuple[int | None, ...] | None
    """If there is padding: how many leading samples of each rank's batch are real, or None for all of them."""
    bookmark: tuple[str, ...]
    """Helps a later run to come back here, and to see that it has."""


class Feed(ABC):
    """The passes of a foreign order, for one topology."""

    batch_size: int | None
    """Samples in one full batch of this rank."""
    drop_last: bool
    loop_workers: bool
    """Whether there are workers that must end when a loop is left."""
    talks_within_a_pass: bool
    """Whether `turns` needs the other ranks even to go on with a pass that it had begun before."""
    borrows_generators = True
    settings: dict[str, Any]
    """What decides the order, apart from the rank count and the batch size."""
    stream_workers = 1
    """The workers among which a stream splits itself. The order depends on them, so a resume takes the saved count."""
    reseeds_stream = False
    """Whether the generators are seeded anew for each batch of a stream, as the order of a format-1 state needs."""
    data_digest: str | None = None
    """A digest of some rows, if they can be had without running user code."""
    end_bookmark: tuple[str, ...] = ()
    """The bookmark for a cursor just after the pass that `turns` began last."""

    @abstractmethod
    def turns(self, start: Cursor) -> Iterator[Turn]:
        """The rest of a pass, equally long on all ranks."""

    @abstractmethod
    def load(self, work: Iterable[Any]) -> Iterator[Any]:
        """The batch of each `Turn.work`."""

    @abstractmethod
    def batches_left(self, start: Cursor) -> int | None:
        """How many turns `turns(start)` has, where that is known without asking other ranks."""

    def locate(self, position: int) -> Cursor | None:
        """The cursor at or just before a position, where arithmetic can find it."""
        return None

    def adopt(self, saved: Cursor) -> Cursor | str:
        """The cursor that goes on from one of another rank count or batch size, or the reason why none does."""
        return "each rank's data depends on the rank count"

    def keep_steps_whole(self) -> None:  # noqa: B027
        """Drop a last micro-step that lacks a batch for some rank, unless the user has asked to keep it."""

    def compare_again(self) -> None:  # noqa: B027
        """The loader is being moved, so the next `turns` must check that all ranks are at one place."""

    def abandon(self) -> None:
        """Forget all that an error or an interrupt may have left half done."""
        self.close()

    def close(self) -> None:  # noqa: B027
        """Stop the workers that outlive a pass."""


def require_agreement(everyone: list[dict[str, Any]]) -> None:
    """Refuse ranks that would not follow one order."""
    for rank, facts in enumerate(everyone):
        if found := differences(everyone[0], facts):
            raise TopologyError(
                f"The ranks disagree. From rank 0 to rank {rank}: {found}. Give every rank the same data, sampler, "
                "seeds and state. If each rank has its own part of the data, pass already_sharded=True to prepare()."
            )
