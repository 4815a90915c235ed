"""The loader that `prepare` returns: epochs, steps and state on top of a feed."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NoReturn
from weakref import finalize, proxy

from pydantic import Field

from samestep.checks import whole_number
from samestep.errors import ConfigError, DataError, StateError
from samestep.foreign.adapters import check_micro_batch_size, size_not_found
from samestep.foreign.feed import Cursor, Feed, Turn
from samestep.loader.base import BaseLoader, Batches
from samestep.loader.clock import Clock
from samestep.order.steps import MicroStep
from samestep.protocols import BatchLayout
from samestep.runtime.exchange import Exchange
from samestep.runtime.settings import Settings
from samestep.runtime.topology import Topology
from samestep.state.envelope import Count, Record, differences, require_same, seal, unseal

KIND = "prepare"


class _State(Record):
    settings: dict[str, Any]
    ranks: Count
    batch_size: Count | None
    position: Count
    epoch: Count
    batches_in_epoch: Count
    batches_in_step: Count
    pass_index: Count
    batches: Count
    samples: Count
    bookmark: tuple[str, ...]
    stream_workers: Annotated[int, Field(ge=1, le=1024, strict=True)] = 1
    reseeds_stream: bool = True
    data_digest: str | None = None
    step: Count | None = None
    """Format 1 did not count steps."""


class _NoCopy(ConfigError, TypeError):
    """A TypeError too, which is what code that tries to pickle expects."""


class Prepared(BaseLoader):
    """One rank's batches of a foreign loader.

    The order is one pass after another. An epoch is a pass, with its end moved to a whole step: back if the loader
    drops its last samples, else forward.
    """

    def __init__(
        self,
        make_feed: Callable[[Topology, Callable[[], Exchange]], Feed],
        origin: Any,
        settings: Settings,
        topology: Topology | None,
        grad_accum_steps: int,
        start: int = 0,
    ) -> None:
        super().__init__(settings, topology, grad_accum_steps)
        self._make_feed, self._origin = make_feed, origin
        self._feed = make_feed(self.topology, self._peers.exchange)
        finalize(self, self._feed.close)
        self._clock = Clock(place=Cursor())
        # Without workers it outlives a `for` loop: coming back into a foreign order may mean replaying it.
        self._order: Batches | None = None
        if start:
            self.seek(start)
            self._clock = self._clock._replace(epoch_batches=0)

    @property
    def drop_last(self) -> bool:
        return self._feed.drop_last

    def batch_layout(self) -> BatchLayout:
        return BatchLayout(self._batch_size("total_batch_size"), self.topology.size)

    def _length(self) -> int:
        clock = self._clock
        if self.ends_epoch:
            return clock.epoch_batches
        cursor, left = clock.place, clock.handed
        for pass_index in range(cursor.pass_index, self.epoch + 1):
            batches = self._feed.batches_left(cursor if pass_index == cursor.pass_index else Cursor(pass_index))
            if batches is None:
                raise TypeError(f"The number of batches from {type(self._origin).__name__} is not known.")
            left += batches
        return clock.epoch_batches - clock.handed + self._whole_steps(left)

    def state_dict(self) -> dict[str, Any]:
        return seal(KIND, self._state())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restore(unseal(state, KIND, _State))

    def seek(self, position: int) -> None:
        width = self._batch_size("seek()") * self.topology.size
        position = whole_number("position", position, 0)
        self._stop()
        if cursor := self._feed.locate(position):
            before = cursor.pass_index * (self._feed.batches_left(Cursor()) or 0)
            reached = not position or self._feed.locate(position - 1) != cursor
        else:
            cursor, before, reached = self._walk(position)
            self._feed.compare_again()
        if not reached:
            raise ConfigError(
                f"Cannot seek to position {position}, which is inside a micro-step of {width} samples. Seek to a "
                "position that this loader reaches, or use samestep.Loader, which can start anywhere."
            )
        in_epoch = max(before + cursor.batches - self._whole_steps(before), 0)
        step = -(-(before + cursor.batches) // self.grad_accum_steps)
        self._clock = Clock(position, step, position, epoch=cursor.pass_index, epoch_batches=in_epoch, place=cursor)
        self._settle()

    def _resize(self, micro_batch_size: int | None, grad_accum_steps: int, topology: Topology) -> None:
        if topology != self.topology:
            self._move(topology, micro_batch_size)
        self._peers.regroup(topology)
        check_micro_batch_size(micro_batch_size, self._feed.batch_size, self._origin)
        if grad_accum_steps != self.grad_accum_steps and self._clock.handed:
            self._clock = self._clock.after_step()
        self.grad_accum_steps = grad_accum_steps

    def keep_steps_whole(self) -> None:
        self._feed.keep_steps_whole()

    def close(self) -> None:
        self._stop()
        self._feed.close()
        super().close()

    def __getstate__(self) -> NoReturn:
        raise _NoCopy(
            "A prepared loader cannot be copied or pickled, because its sampler or stream is under way. Prepare a new "
            "DataLoader, and pass this loader's state_dict() to its load_state_dict()."
        )

    def _borrows_generators(self) -> bool:
        return self._feed.borrows_generators

    def _abandon(self) -> None:
        self._close_order()
        self._feed.abandon()

    def _batches(self) -> Batches:
        epoch = self._clock.epoch
        try:
            # An interrupt may have ended the order on some ranks only, and a new one begins with a collective.
            if self._feed.talks_within_a_pass and not all(self.exchange.all_gather(self._order is not None)):
                self._close_order()
            while not self.ends_epoch:
                # Taken out while it runs: after an error it is dead, and the next call starts again from the cursor.
                # It holds the loader weakly, so that the workers stop as soon as the loader is dropped.
                order, self._order = self._order or Prepared._passes(proxy(self)), None
                batch = next(order)
                self._order = order
                yield batch
        finally:
            if self._feed.loop_workers and self._clock.epoch == epoch and not self.ends_epoch:
                self._close_order()

    def _passes(self) -> Batches:
        while True:
            cursor = self._clock.place
            plan = _Plan(self._feed.turns(cursor))
            coming = plan.coming
            if not plan.extend(self.grad_accum_steps):
                self._leave_empty_pass()
                continue
            if not (cursor.samples or self.repeat) and self._feed.drop_last and len(coming) < self.grad_accum_steps:
                raise DataError(
                    f"A pass has {len(coming)} batches for each rank, fewer than one step of {self.grad_accum_steps}. "
                    "Use more data, a smaller step, or repeat=True."
                )
            batches = self._feed.load(plan.work())
            for batch in batches:
                if len(coming) <= self.grad_accum_steps:
                    plan.extend(self.grad_accum_steps + 1)
                clock = self._advanced(coming)
                if not coming:
                    break
                yield batch, clock
            else:
                raise DataError("The data set or the collate_fn raised StopIteration, which would cut the pass short.")
            del batches  # The workers stop now, as no further batch may ever be asked for.
            yield batch, clock

    def _advanced(self, coming: deque[Turn]) -> Clock:
        """The clock after the first of the `coming` turns, which is taken out."""
        _, samples, real, _ = coming.popleft()
        cursor = self._clock.place
        if coming:
            place = Cursor(cursor.pass_index, cursor.batches + 1, cursor.samples + samples, coming[0].bookmark)
        else:
            place = self._after(cursor)
        clock = self._clock.after_batch(MicroStep(samples, real), 1, self.grad_accum_steps)._replace(place=place)
        pass_is_spent = not coming or (self._feed.drop_last and len(coming) < self.grad_accum_steps)
        if clock.handed or (epoch := cursor.pass_index + pass_is_spent) <= clock.epoch:
            return clock
        return clock.in_epoch(epoch) if self.repeat else clock._replace(next_epoch=epoch)

    def _after(self, cursor: Cursor) -> Cursor:
        return Cursor(cursor.pass_index + 1, bookmark=self._feed.end_bookmark)

    def _leave_empty_pass(self) -> None:
        cursor = self._clock.place
        if not cursor.samples:
            raise DataError(
                f"Pass {cursor.pass_index} of {type(self._origin).__name__} does not give each of the "
                f"{self.topology.size} ranks a batch. Use more data or smaller batches, and a sampler or stream that "
                "can be iterated more than once."
            )
        self._clock = self._clock.in_epoch(cursor.pass_index + 1)._replace(place=self._after(cursor))

    def _settle(self) -> None:
        """After a jump: if the pass has no step left, the next epoch has begun."""
        cursor = self._clock.place
        if cursor.samples and self.epoch == cursor.pass_index:
            left = self._feed.batches_left(cursor)
            if left is not None and not self._whole_steps(left):
                self._clock = self._clock.in_epoch(self.epoch + 1)

    def _walk(self, position: int) -> tuple[Cursor, int, bool]:
        """Go through the order up to a position: the cursor, the batches in earlier passes, and whether it is exact."""
        cursor, before, left = Cursor(), 0, position
        while left > 0:
            for turn in self._feed.turns(cursor):
                if left <= 0:
                    return cursor._replace(bookmark=turn.bookmark), before, not left
                cursor = Cursor(cursor.pass_index, cursor.batches + 1, cursor.samples + turn.samples)
                left -= turn.samples
            if not cursor.samples:
                raise DataError(f"Cannot seek to position {position}: pass {cursor.pass_index} is empty.")
            cursor, before = self._after(cursor), before + cursor.batches
        return cursor, before, not left

    def _whole_steps(self, batches: int) -> int:
        steps = self.grad_accum_steps
        return batches - batches % steps if self._feed.drop_last else batches + -batches % steps

    def _state(self) -> _State:
        clock = self._clock.after_loop()
        return _State(
            settings=self._feed.settings,
            ranks=self.topology.size,
            batch_size=self._feed.batch_size,
            position=clock.position,
            step=clock.step,
            epoch=clock.epoch,
            batches_in_epoch=clock.epoch_batches,
            batches_in_step=clock.handed,
            stream_workers=self._feed.stream_workers,
            reseeds_stream=self._feed.reseeds_stream,
            data_digest=self._feed.data_digest,
            **clock.place._asdict(),
        )

    def _restore(self, state: _State) -> None:
        cursor = Cursor(state.pass_index, state.batches, state.samples, state.bookmark)
        saved = {"the rank count": state.ranks, "the batch size": state.batch_size}
        change = differences(saved, {"the rank count": self.topology.size, "the batch size": self._feed.batch_size})
        if change:
            other_order = differences(state.settings, self._feed.settings)
            adopted = self._feed.adopt(cursor)
            if isinstance(adopted, str) or other_order:
                reason = adopted if isinstance(adopted, str) else f"the order differs too: {other_order}"
                raise StateError(
                    f"Cannot resume: {change}, and {reason}. Resume as the state was saved, or train with "
                    "samestep.Loader, whose order is the same for any rank count and batch size."
                )
            cursor = adopted
        require_same("data or sampler settings", state.settings, self._feed.settings)
        if state.data_digest and self._feed.data_digest:
            name = "the digest of sample rows"
            require_same("data", {name: state.data_digest}, {name: self._feed.data_digest})
        self._stop()
        self._feed.stream_workers, self._feed.reseeds_stream = state.stream_workers, state.reseeds_stream
        steps = self.grad_accum_steps
        width = (self._feed.batch_size or 0) * self.topology.size * steps
        self._clock = Clock(
            state.position,
            step=state.step if state.step is not None else width and state.position // width,
            handed=0 if change else state.batches_in_step % steps,
            epoch=state.epoch,
            epoch_batches=cursor.batches - cursor.batches % steps if change else state.batches_in_epoch,
            place=cursor,
        )
        if change:
            self._settle()

    def _move(self, topology: Topology, micro_batch_size: int | None) -> None:
        state, old_topology, old_feed = self._state(), self.topology, self._feed
        self._stop()
        self._peers.regroup(topology)
        try:
            self._feed = self._make_feed(topology, self._peers.exchange)
            check_micro_batch_size(micro_batch_size, self._feed.batch_size, self._origin)
            if self.position:
                self._restore(state)
        except BaseException:
            self._peers.regroup(old_topology)
            self._feed = old_feed
            raise

    def _batch_size(self, needed_by: str) -> int:
        if self._feed.batch_size is None:
            raise size_not_found(self._origin, needed_by)
        return self._feed.batch_size

    def _stop(self) -> None:
        self._interrupt()
        self._close_order()
        self._feed.compare_again()

    def _close_order(self) -> None:
        order, self._order = self._order, None
        if order is not None:
            order.close()


class _Plan:
    """The turns that are known and not yet handed out. Fetching and the search for the epoch's end both look ahead."""

    def __init__(self, turns: Iterator[Turn]) -> None:
        self._turns = turns
        self.coming: deque[Turn] = deque()
        self._unsent: deque[Any] = deque()

    def extend(self, count: int) -> int:
        """Know `count` turns, if there are so many. The result is how many are known."""
        while len(self.coming) < count and (turn := next(self._turns, None)):
            self.coming.append(turn)
            self._unsent.append(turn.work)
        return len(self.coming)

    def work(self) -> Iterator[Any]:
        while self._unsent or (self.extend(len(self.coming) + 1) and self._unsent):
            yield self._unsent.popleft()
