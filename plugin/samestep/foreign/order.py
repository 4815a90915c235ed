"""What a prepared loader needs from a sampler or from a stream that splits itself."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from samestep.errors import DataError, StateError
from samestep.order.steps import MicroStep
from samestep.runtime.exchange import require_agreement
from samestep.runtime.faults import public
from samestep.state.envelope import differences, require_same
from samestep.state.prepared import PreparedState


class OrderPlace(NamedTuple):
    """A place in a foreign order."""

    pass_index: int = 0
    batches: int = 0
    """Batches of this pass that each rank has had."""
    samples: int = 0
    """Samples of this pass over all ranks."""
    bookmark: tuple[str, ...] = ()
    """That of the next `PlannedBatch`. At the start of a pass, the `end_bookmark` of the pass before."""

    def after_batch(self, micro_step: MicroStep, bookmark: tuple[str, ...] = ()) -> "OrderPlace":
        return OrderPlace(self.pass_index, self.batches + 1, self.samples + micro_step.samples, bookmark)


class PlannedBatch(NamedTuple):
    """This rank's batch in one micro-step, before it is loaded."""

    work: Any
    """What `ForeignOrder.load` needs to make this rank's batch."""
    micro_step: MicroStep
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
    repeats = 1
    """As in `SamplerInfo`."""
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

    def batches_before(self, place: OrderPlace) -> int:
        """Each rank's batches in the passes before a place, or 0 where the length of a pass is not known."""
        return place.pass_index * (self.batches_left(OrderPlace()) or 0)

    def after_pass(self, place: OrderPlace) -> OrderPlace:
        return OrderPlace(place.pass_index + 1, bookmark=self.end_bookmark)

    def find(self, position: int) -> tuple[OrderPlace, int, bool]:
        """The place of a position, the batches in the passes before it, and whether a micro-step starts right there."""
        place, before, left = OrderPlace(), 0, position
        while left > 0:
            for _, micro_step, bookmark in self.plan(place):
                if left <= 0:
                    return place._replace(bookmark=bookmark), before, not left
                place, left = place.after_batch(micro_step), left - micro_step.samples
            if not place.samples:
                raise DataError(f"Cannot seek to position {position}: pass {place.pass_index} is empty.")
            place, before = self.after_pass(place), before + place.batches
        return place, before, not left

    def resumed(self, state: PreparedState, ranks: int) -> tuple[OrderPlace, bool]:
        """The place that goes on from a state, and whether the sizes have changed. Refuses another order's."""
        place: OrderPlace | str = OrderPlace(state.pass_index, state.batches, state.samples, state.bookmark)
        saved = {"the rank count": state.ranks, "the batch size": state.batch_size}
        now = {"the rank count": ranks, "the batch size": self.batch_size}
        settings = self.settings
        if state.bookmark and not any(name.startswith("sampler ") for name in state.settings):
            # It was saved when the sampler had no adapter, so its bookmark stands in for these settings.
            settings = {name: value for name, value in settings.items() if not name.startswith("sampler ")}
        elif state.repeats != self.repeats:
            saved["the repeats of a batch"], now["the repeats of a batch"] = state.repeats, self.repeats
        if change := differences(saved, now):
            place = self.adopt(state)
            if not isinstance(place, str) and (other_order := differences(state.settings, self.settings)):
                place = f"the order differs too: {other_order}"
        if isinstance(place, str):
            raise StateError(
                f"Cannot resume: {change}, and {place}. Resume as the state was saved, or train with "
                "samestep.Loader, whose order is the same for any rank count and batch size."
            )
        require_same("data or sampler settings", state.settings, settings)
        if state.data_digest and self.data_digest:
            name = "the digest of sample rows"
            require_same("data", {name: state.data_digest}, {name: self.data_digest})
        return place, bool(change)

    def adopt(self, saved: PreparedState) -> OrderPlace | str:
        """The place that goes on from a state of another rank count or batch size, or the reason why none does."""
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


class Lookahead:
    """The batches that are planned and not yet handed out. The workers look ahead, and so does an epoch's end."""

    def __init__(self, plan: Iterator[PlannedBatch]) -> None:
        self._plan = plan
        self.coming: deque[PlannedBatch] = deque()
        self._unsent: deque[Any] = deque()

    def extend(self, count: int) -> int:
        """Know `count` batches, if there are so many. The result is how many are known."""
        while len(self.coming) < count and (planned := next(self._plan, None)):
            self.coming.append(planned)
            self._unsent.append(planned.work)
        return len(self.coming)

    def work(self) -> Iterator[Any]:
        while self._unsent or (self.extend(len(self.coming) + 1) and self._unsent):
            yield self._unsent.popleft()


def failure_on_rank(who: str, rank: int, error: Exception) -> DataError:
    """An error of user code, in a form that the other ranks can raise too."""
    failure = DataError(public(f"{who} failed on rank {rank}: {type(error).__name__}: {error}"))
    failure.__cause__ = error
    return failure


def require_one_order(everyone: list[dict[str, Any]]) -> None:
    """Refuse ranks that would not follow one order."""
    require_agreement(
        everyone,
        "Give every rank the same data, sampler, seeds and state. If each rank has its own part of the data, pass "
        "already_sharded=True to prepare().",
    )
