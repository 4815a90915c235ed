"""A feed turns positions into batches. `Loader` keeps the clock, and asks its feed for one step at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from samestep.order.arrays import Ints
from samestep.order.steps import LastStep, MicroStep, Sizes, Work
from samestep.runtime.settings import Settings
from samestep.sources import Layout, Source, Stream
from samestep.state.loader import LoaderState, Revision, SourceState
from samestep.state.rounds import PassPlan

ONLY_SOURCE = "data"
"""The name of the source of a loader that has no mix."""
BY_BYTES = "passes by bytes"
"""A figure of `Feed.progress`: a guess at the share of a stream's first pass. It is only shown, and decides nothing."""
SAME_LOADER = "Build the loader alike on all ranks, and load the same state on each."


class Origin(NamedTuple):
    """Where a row comes from. In a stream, `row` counts the rows that the unit yields, after any filter."""

    source: str
    unit: str
    row: int


class Sample(NamedTuple):
    """A sample at its place in the order. A packed one has an origin for each of its documents."""

    order_index: int
    row: Any
    origins: list[Origin]


class SourcePlan(NamedTuple):
    """How a streamed source is read. `readers[lane]` is the rank that reads a lane."""

    name: str
    stream: Stream
    lanes: int
    round_rows: int
    readers: list[int]
    plan: PassPlan
    layout: Layout
    unit_bytes: Ints


class Rest(NamedTuple):
    """What is left of a step whose samples were regrouped, or are to be."""

    taken: int
    """A bit for each sample of the step that was handed out."""
    end: int
    micro_steps: int


class NextStep(NamedTuple):
    """The step that a rank is about to take."""

    start: int
    done: int
    """Its micro-steps that were handed out before."""
    last: LastStep | None
    """The epoch's last step, if that is known."""
    sizes: Sizes
    rank: int
    rest: Rest | None = None

    @property
    def ending(self) -> object:
        """What decides the epoch's end and its padding. Batches that were planned for another ending do not hold."""
        return self.rest or (self.last and (self.last, self.sizes.step))

    def end_of(self, steps: int) -> int:
        """The position after this many steps from the start, or after the epoch if that ends first."""
        if self.rest:
            return self.rest.end
        end = self.start + steps * self.sizes.step
        return min(end, self.last.end) if self.last else end


class Feed(ABC):
    samples_per_pass: int | None = None

    @property
    def counted(self) -> float | None:
        """The samples of a whole pass, if a stream has been counted."""
        return None

    @abstractmethod
    def borrows_generators(self, own_collate_fn: bool) -> bool:
        """Whether user code runs in this process, under seeded global generators."""

    def plan(self, size: int) -> list[SourcePlan]:
        """Who reads what among `size` ranks. Empty where each rank fetches its own rows."""
        return []

    @abstractmethod
    def held_out(self) -> dict[str, Source]:
        """The rows that each source keeps out of training, as far as its files are there."""

    def open_streams(self) -> list[Stream]:
        """The streams that have been opened so far. It opens nothing."""
        return []

    def start(self, agreement: dict[str, Any], position: int) -> None:  # noqa: B027
        """Called before the first step after a `stop`. Ranks that talk to each other check that they agree."""

    def start_finishing(self, workers: int, settings: Settings) -> None:  # noqa: B027
        """Called after `start` if batches will be taken. So many workers may decode and collate them."""

    @abstractmethod
    def pass_bounds(self, pass_index: int, start: int, stop: int) -> tuple[int, int] | None:
        """A pass's samples, and the position at which it ends. May be None if it holds the positions up to `stop`."""

    @abstractmethod
    def progress(self, position: int) -> dict[str, dict[str, float]]:
        """For each source, its "samples" and "passes" before a position, and other figures."""

    @abstractmethod
    def begin_step(self, step: NextStep, settings: Settings) -> Iterator[tuple[MicroStep, Any]]:
        """This rank's batches, at least to the end of the step, as `settings` deals and finishes them.

        The caller takes exactly the batches of the step. All that needs the other ranks is done before this returns.
        """

    def measure(self, step: NextStep, together: bool) -> Work | None:
        """The work of a step whose plan has none. With `together` all ranks ask, and each reads its part."""
        return None

    @abstractmethod
    def stop(self) -> None:
        """End all workers and close all files. The next step starts them again."""

    def abandon(self, position: int) -> None:
        """After an error or an interrupt at any instant, go back to the step that starts at this position."""
        self.stop()

    @abstractmethod
    def save(self, position: int) -> list[SourceState]:
        """What is needed to go on from the start of the current or the next step."""

    @abstractmethod
    def differences(self, position: int, sources: list[SourceState], latest: Revision | None) -> list[str]:
        """How the data differs from that of a state, for `Changed.in_`. `latest` is the state's last revision."""

    @abstractmethod
    def restore(self, position: int, sources: list[SourceState], latest: Revision | None) -> None:
        """Go on from what `save` gave for the same data, or raise `StateError` and change nothing."""

    @abstractmethod
    def revise(self, saved: LoaderState) -> Revision:
        """Go on with the present data from a state with other data or another order, or raise and change nothing."""

    def seek(self, position: int, current: int) -> None:  # noqa: B027
        """Get ready to go on from any position instead of the `current` one, or raise and change nothing."""

    @abstractmethod
    def samples(self, start: int, stop: int, position: int) -> list[Sample]:
        """The samples at these indices of the order, read by this process alone. The loader is at `position`."""
