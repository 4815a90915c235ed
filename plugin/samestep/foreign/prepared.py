"""The loader that `prepare` returns: epochs, steps and state on top of a foreign order."""

from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn
from weakref import finalize, proxy

from samestep.checks import whole_number
from samestep.errors import ConfigError, DataError
from samestep.foreign.adapters import check_micro_batch_size, size_not_found
from samestep.foreign.order import ForeignOrder, Lookahead, OrderPlace, PlannedBatch
from samestep.loader.base import BaseLoader, Batches
from samestep.loader.clock import Clock
from samestep.protocols import BatchLayout
from samestep.runtime.exchange import Exchange
from samestep.runtime.settings import Settings
from samestep.runtime.topology import Topology
from samestep.state.envelope import seal, unseal
from samestep.state.prepared import KIND, PreparedState


class _NoCopy(ConfigError, TypeError):
    """A TypeError too, which is what code that tries to pickle expects."""


class Prepared(BaseLoader):
    """One rank's batches of a foreign loader.

    The order is one pass after another. An epoch is a pass, with its end moved to a whole step: back if the loader
    drops its last samples, else forward.
    """

    def __init__(
        self,
        make_order: Callable[[Topology, Callable[[], Exchange]], ForeignOrder],
        origin: Any,
        settings: Settings,
        topology: Topology | None,
        grad_accum_steps: int,
        start: int = 0,
    ) -> None:
        super().__init__(settings, topology, grad_accum_steps)
        self._make_order, self._origin = make_order, origin
        self._order = make_order(self.topology, self._peers.exchange)
        finalize(self, self._order.close)
        self._clock = Clock(place=OrderPlace())
        # Kept from one `for` loop to the next unless it has workers, because a new one may have to replay the pass.
        self._under_way: Batches | None = None
        if start:
            self.seek(start)
            self._clock = self._clock._replace(epoch_batches=0)

    @property
    def drop_last(self) -> bool:
        return self._order.drop_last

    def batch_layout(self) -> BatchLayout:
        return BatchLayout(self._batch_size("total_batch_size"), self.topology.size)

    def _length(self) -> int:
        clock = self._clock
        if self.ends_epoch:
            return clock.epoch_batches
        place, left = clock.place, clock.handed
        for pass_index in range(place.pass_index, self.epoch + 1):
            batches = self._order.batches_left(place if pass_index == place.pass_index else OrderPlace(pass_index))
            if batches is None:
                raise TypeError(f"The number of batches from {type(self._origin).__name__} is not known.")
            left += batches
        return clock.epoch_batches - clock.handed + self._whole_steps(left)

    def state_dict(self) -> dict[str, Any]:
        return seal(KIND, self._state())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restore(unseal(state, KIND, PreparedState))

    def seek(self, position: int) -> None:
        width = self._batch_size("seek()") * self.topology.size
        position = whole_number("position", position, 0)
        self._stop()
        place, before, reached = self._order.find(position)
        self._order.compare_again()
        if not reached:
            raise ConfigError(
                f"Cannot seek to position {position}, which is inside a micro-step of {width} samples. Seek to a "
                "position that this loader reaches, or use samestep.Loader, which can start anywhere."
            )
        in_epoch = max(before + place.batches - self._whole_steps(before), 0)
        step = -(-(before + place.batches) // self.grad_accum_steps)
        self._clock = Clock(position, step, position, epoch=place.pass_index, epoch_batches=in_epoch, place=place)
        self._settle()

    def _resize(self, micro_batch_size: int | None, grad_accum_steps: int, topology: Topology) -> None:
        if topology != self.topology:
            self._move(topology, micro_batch_size)
        self._peers.regroup(topology)
        check_micro_batch_size(micro_batch_size, self._order.batch_size, self._origin)
        if grad_accum_steps != self.grad_accum_steps and self._clock.handed:
            self._clock = self._clock.after_step()
        self.grad_accum_steps = grad_accum_steps

    def keep_steps_whole(self) -> None:
        self._order.keep_steps_whole()

    def close(self) -> None:
        self._stop()
        self._order.close()
        super().close()

    def __getstate__(self) -> NoReturn:
        raise _NoCopy(
            "A prepared loader cannot be copied or pickled, because its sampler or stream is under way. Prepare a new "
            "DataLoader, and pass this loader's state_dict() to its load_state_dict()."
        )

    def _borrows_generators(self) -> bool:
        return self._order.borrows_generators

    def _abandon(self) -> None:
        self._close_under_way()
        self._order.abandon()

    def _batches(self) -> Batches:
        epoch = self._clock.epoch
        try:
            # An interrupt may have ended the order on some ranks only, and a new one begins with a collective.
            if self._order.needs_ranks_to_go_on and not all(self.exchange.all_gather(self._under_way is not None)):
                self._close_under_way()
            while not self.ends_epoch:
                # The generator is taken out while it runs, so that after an error the next call makes a new one.
                # It holds the loader weakly, so that the workers stop as soon as the loader is dropped.
                passes, self._under_way = self._under_way or Prepared._passes(proxy(self)), None
                batch = next(passes)
                self._under_way = passes
                yield batch
        finally:
            if self._order.workers_end_with_loop and self._clock.epoch == epoch and not self.ends_epoch:
                self._close_under_way()

    def _passes(self) -> Batches:
        while True:
            place = self._clock.place
            ahead = Lookahead(self._order.plan(place))
            coming = ahead.coming
            if not ahead.extend(self.grad_accum_steps):
                self._leave_empty_pass()
                continue
            if not (place.samples or self.repeat) and self._order.drop_last and len(coming) < self.grad_accum_steps:
                raise DataError(
                    f"A pass has {len(coming)} batches for each rank, fewer than one step of {self.grad_accum_steps}. "
                    "Use more data, a smaller step, or repeat=True."
                )
            batches = self._order.load(ahead.work())
            for batch in batches:
                if len(coming) <= self.grad_accum_steps:
                    ahead.extend(self.grad_accum_steps + 1)
                clock = self._advanced(coming)
                if not coming:
                    break
                yield batch, clock
            else:
                raise DataError("The data set or the collate_fn raised StopIteration, which would cut the pass short.")
            del batches  # The workers stop now, as no further batch may ever be asked for.
            yield batch, clock

    def _advanced(self, coming: deque[PlannedBatch]) -> Clock:
        """The clock after the first of the `coming` batches, which is taken out."""
        micro_step, place = coming.popleft().micro_step, self._clock.place
        after = place.after_batch(micro_step, coming[0].bookmark) if coming else self._order.after_pass(place)
        clock = self._clock.after_batch(micro_step, 1, self.grad_accum_steps)._replace(place=after)
        pass_is_spent = not coming or (self._order.drop_last and len(coming) < self.grad_accum_steps)
        if clock.handed or (epoch := place.pass_index + pass_is_spent) <= clock.epoch:
            return clock
        return clock.in_epoch(epoch) if self.repeat else clock._replace(next_epoch=epoch)

    def _leave_empty_pass(self) -> None:
        place = self._clock.place
        if not place.samples:
            raise DataError(
                f"Pass {place.pass_index} of {type(self._origin).__name__} does not give each of the "
                f"{self.topology.size} ranks a batch. Use more data or smaller batches, and a sampler or stream that "
                "can be iterated more than once."
            )
        self._clock = self._clock.in_epoch(place.pass_index + 1)._replace(place=self._order.after_pass(place))

    def _settle(self) -> None:
        """After a jump: if the pass has no step left, the next epoch has begun."""
        place = self._clock.place
        if place.samples and self.epoch == place.pass_index:
            left = self._order.batches_left(place)
            if left is not None and not self._whole_steps(left):
                self._clock = self._clock.in_epoch(self.epoch + 1)

    def _whole_steps(self, batches: int) -> int:
        steps = self.grad_accum_steps
        return batches - batches % steps if self._order.drop_last else batches + -batches % steps

    def _state(self) -> PreparedState:
        clock = self._clock.after_loop()
        return PreparedState(
            settings=self._order.settings,
            ranks=self.topology.size,
            batch_size=self._order.batch_size,
            position=clock.position,
            step=clock.step,
            epoch=clock.epoch,
            batches_in_epoch=clock.epoch_batches,
            batches_in_step=clock.handed,
            stream_workers=self._order.stream_workers,
            reseeds_stream=self._order.reseeds_stream,
            data_digest=self._order.data_digest,
            repeats=self._order.repeats,
            **clock.place._asdict(),
        )

    def _restore(self, state: PreparedState) -> None:
        place, resized = self._order.resumed(state, self.topology.size)
        self._stop()
        self._order.stream_workers, self._order.reseeds_stream = state.stream_workers, state.reseeds_stream
        steps, step = self.grad_accum_steps, state.step
        if step is None:  # Format 1. If the length of a pass is unknown, only the current pass's steps count.
            step = (self._order.batches_before(place) + place.batches) // steps
        self._clock = Clock(
            state.position * self._order.repeats // state.repeats if resized else state.position,
            step=step,
            handed=0 if resized else state.batches_in_step % steps,
            epoch=state.epoch,
            epoch_batches=place.batches - place.batches % steps if resized else state.batches_in_epoch,
            place=place,
        )
        if resized:
            self._settle()

    def _move(self, topology: Topology, micro_batch_size: int | None) -> None:
        state, old_topology, old_order = self._state(), self.topology, self._order
        self._stop()
        self._peers.regroup(topology)
        try:
            self._order = self._make_order(topology, self._peers.exchange)
            check_micro_batch_size(micro_batch_size, self._order.batch_size, self._origin)
            if self.position:
                self._restore(state)
        except BaseException:
            self._peers.regroup(old_topology)
            self._order = old_order
            raise

    def _batch_size(self, needed_by: str) -> int:
        if self._order.batch_size is None:
            raise size_not_found(self._origin, needed_by)
        return self._order.batch_size

    def _stop(self) -> None:
        self._interrupt()
        self._close_under_way()
        self._order.compare_again()

    def _close_under_way(self) -> None:
        passes, self._under_way = self._under_way, None
        if passes is not None:
            passes.close()
