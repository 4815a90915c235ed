"""What a prepared loader needs from a sampler or from a stream that splits itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from samestep.runtime.exchange import require_agreement


class OrderPlace(NamedTuple):
    """A place in a foreign order."""

    pass_index: int = 0
    batches: int = 0
    """Batches of this pass that each rank has had."""
    samples: int = 0
    """Samples of this pass over all ranks."""
    bookmark: tuple[str, ...] = ()
    """That of the next `PlannedBatch`. At the start of a pass, the `end_bookmark` of the pass before."""


class PlannedBatch(NamedTuple):
    """This rank's batch in one micro-step, before it is loaded."""

    work: Any
    """What `ForeignOrder.load` needs to make this rank's batch."""
    samples: int
    """The samples of the micro-step over all ranks, without padding."""
    real: tuple[int | None, ...] | None
    """If there is padding: how many leading samples of each rank's batch are real, or None for all of them."""
    bookmark: tuple[str, ...]
    """Digests and stream states with which a resume finds this micro-step, and checks that it is the same one."""


class ForeignOrder(ABC):
    """The passes of a sampler, or of a stream that splits itself, for one topology."""

    batch_size: int | None
    """Samples in one full batch of this rank."""
    drop_last: bool
    workers_end_with_loop: bool
    """Whether there are workers that must end when a loop is left."""
    needs_ranks_to_go_on: bool
    """Whether `plan` needs the other ranks even to go on with a pass that it had begun before."""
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
    """The bookmark for a place just after the pass that `plan` began last."""

    @abstractmethod
    def plan(self, start: OrderPlace) -> Iterator[PlannedBatch]:
        """The rest of a pass, equally long on all ranks."""

    @abstractmethod
    def load(self, work: Iterable[Any]) -> Iterator[Any]:
        """The batch of each `PlannedBatch.work`."""

    @abstractmethod
    def batches_left(self, start: OrderPlace) -> int | None:
        """How many batches `plan(start)` has, where that is known without asking other ranks."""

    def locate(self, position: int) -> OrderPlace | None:
        """The place at or just before a position, where arithmetic can find it."""
        return None

    def adopt(self, saved: OrderPlace) -> OrderPlace | str:
        """The place that goes on from one of another rank count or batch size, or the reason why none does."""
        return "each rank's data depends on the rank count"

    def keep_steps_whole(self) -> None:  # noqa: B027
        """Drop a last micro-step that lacks a batch for some rank, unless the user has asked to keep it."""

    def compare_again(self) -> None:  # noqa: B027
        """The loader is being moved, so the next `plan` must check that all ranks are at one place."""

    def abandon(self) -> None:
        """Forget all that an error or an interrupt may have left half done."""
        self.close()

    def close(self) -> None:  # noqa: B027
        """Stop the workers that outlive a pass."""


def require_one_order(everyone: list[dict[str, Any]]) -> None:
    """Refuse ranks that would not follow one order."""
    require_agreement(
        everyone,
        "Give every rank the same data, sampler, seeds and state. If each rank has its own part of the data, pass "
        "already_sharded=True to prepare().",
    )
