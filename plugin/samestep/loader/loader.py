"""The loader that owns the order."""

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple
from weakref import ref

import torch

from samestep.checks import whole_number
from samestep.errors import ConfigError, DataError, StateError
from samestep.feeds.feed import ONLY_SOURCE, Feed, Sample, SourcePlan
from samestep.feeds.indexed import IndexedFeed
from samestep.feeds.stream.feed import StreamFeed
from samestep.loader.base import DEFAULT_TIMEOUT, BaseLoader
from samestep.order.dealing import Dealer, LastStep, StepLog
from samestep.order.mixing import Mix, mix
from samestep.order.packing import Pack
from samestep.order.skips import Skips
from samestep.protocols import BatchLayout
from samestep.rows.nested import require_entries
from samestep.runtime.exchange import Exchange
from samestep.runtime.settings import Settings
from samestep.runtime.topology import Topology, checked_topology
from samestep.sources import Indexed, Stream
from samestep.sources.opening import open_data
from samestep.state.envelope import require_same, seal, unseal
from samestep.state.loader import LoaderState


class _Counters(NamedTuple):
    position: int
    epoch: int
    epoch_start: int
    ends_epoch: bool
    step: int
    step_start: int
    handed: int
    steps: list[tuple[int, int, int]]
    real_samples: int | None


class Loader(BaseLoader):
    """One rank's micro-batches of an order that depends only on the data and the order settings.

    `data` is a map-style data set, a `datasets.Dataset` or `IterableDataset`, any re-iterable, or a `mix`. The order
    settings are `seed`, `shuffle`, `lanes`, `shuffle_buffer`, `pack` and `skip`.
    """

    def __init__(
        self,
        data: Any,
        micro_batch_size: int,
        *,
        grad_accum_steps: int = 1,
        seed: int = 0,
        shuffle: bool = True,
        repeat: bool = False,
        drop_last: bool = True,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        lanes: int = 64,
        shuffle_buffer: int = 8192,
        pack: Pack | None = None,
        topology: Topology | None = None,
        skip: Iterable[Sequence[int]] = (),
        skip_bad_units: bool = False,
        read_retries: int = 5,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        super().__init__(topology, grad_accum_steps, timeout)
        self.micro_batch_size = whole_number("micro_batch_size", micro_batch_size)
        self._settings = Settings(
            seed=seed,
            shuffle=shuffle,
            repeat=repeat,
            drop_last=drop_last,
            collate_fn=collate_fn,
            num_workers=num_workers,
            pin_memory=pin_memory and torch.accelerator.is_available(),
            lanes=lanes,
            shuffle_buffer=shuffle_buffer,
            pack=pack,
            skips=Skips(skip),
            skip_bad_units=skip_bad_units,
            read_retries=read_retries,
            timeout=timeout,
        )
        self._is_mix = isinstance(data, Mix)
        self.repeat = repeat
        self._feed = self._open(data)
        self.pack = pack
        self.samples_per_pass = self._feed.samples_per_pass
        """None unless the data is indexed."""
        self.step = 0
        """Whole optimizer steps handed out so far."""
        self._epoch = self._epoch_start = self._step_start = 0
        self._handed = 0  # The samples of the current step that were handed out, padding included.
        self._log = StepLog([])

    @property
    def repeat(self) -> bool:
        return self._settings.repeat

    @repeat.setter
    def repeat(self, value: bool) -> None:
        if self._is_mix and not value:
            raise ConfigError("A mix has no end, so it needs repeat=True, and training needs a number of steps.")
        self._interrupt()
        self._settings.repeat = value

    @property
    def drop_last(self) -> bool:
        return self._settings.drop_last

    @property
    def collate_fn(self) -> Callable[[list[Any]], Any] | None:
        return self._settings.collate_fn

    @collate_fn.setter
    def collate_fn(self, value: Callable[[list[Any]], Any] | None) -> None:
        self._interrupt()
        self._settings.collate_fn = value

    @property
    def epoch(self) -> int:
        """The current epoch. With `repeat`, the number of whole passes."""
        return max(self._epoch, int(self.fractional_epoch)) if self.repeat else self._epoch

    @epoch.setter
    def epoch(self, value: int) -> None:
        raise ConfigError("A loader counts its epochs itself. To move it, use load_state_dict() or seek().")

    @property
    def fractional_epoch(self) -> float:
        """Passes so far; of a mix, the slowest source's. In a stream's first pass 0, until its end is in sight."""
        sources = self._feed.progress(self._step_start).values()
        return min((source["passes"] for source in sources if source["samples"]), default=0.0)

    def batch_layout(self) -> BatchLayout:
        return BatchLayout(self.micro_batch_size, self.topology.size)

    def __len__(self) -> int:
        if self.repeat or self.samples_per_pass is None:
            why = "it repeats for ever" if self.repeat else "streamed or packed data has no known length"
            raise TypeError(f"This loader has no length: {why}. Train for a number of steps instead.")
        self.length_was_asked = True
        # After the epoch's last batch, which may have been padded, count from where that step began.
        start = self._log.positions(self.step - 1, self.position)[0] if self.ends_epoch else self._step_start
        last = self._last_step(start, self.global_batch_size)
        assert last is not None
        return -(-(max(last.stop, start) - self._epoch_start) // self.total_batch_size)

    def state_dict(self) -> dict[str, Any]:
        at = self._before or self._counters()
        sources = self._feed.save(at.step_start)
        passes = min((source.passes for source in sources if source.samples), default=0.0)
        content = LoaderState(
            position=at.position,
            # After an epoch's last batch the state opens the next epoch, so that no loop after a resume is empty.
            epoch=(max(at.epoch, int(passes)) if self.repeat else at.epoch) + at.ends_epoch,
            epoch_start=at.position if at.ends_epoch else at.epoch_start,
            step=at.step,
            step_start=at.step_start,
            handed=at.handed,
            steps=at.steps,
            order=self._order(),
            skipped=self._settings.skips.behind(at.position),
            sources=sources,
        )
        return seal("Loader", content)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = unseal(state, "Loader", LoaderState)
        if not saved.step_start <= saved.position <= saved.step_start + saved.handed:
            raise StateError("The state is damaged: its position lies outside its step. Use another checkpoint.")
        require_same("order settings", saved.order, self._order())
        behind = self._settings.skips.behind(saved.position)
        require_same("skip ranges for the part already trained on", {"skip": saved.skipped}, {"skip": behind})
        self._feed.restore(saved.step_start, saved.sources)
        self._interrupt()
        self.position, self._epoch, self._epoch_start = saved.position, saved.epoch, saved.epoch_start
        self.step, self._step_start, self._handed = saved.step, saved.step_start, saved.handed
        self._log = StepLog(saved.steps)

    def seek(self, position: int) -> None:
        """Go on from a bare sample count. A stream is replayed up to it, by all ranks together."""
        position = whole_number("position", position, 0)
        self._interrupt()
        if position:
            self._feed.start(self._agreement() | {"position": position}, self._step_start)
        self._feed.seek(position, self._step_start)
        size = self.global_batch_size
        self.position = self._step_start = position
        self.step, self._handed = -(-position // size), 0
        self._log = StepLog([])
        self._epoch = int(self.fractional_epoch)
        self._epoch_start = self._settings.skips.position(self._epoch * (self.samples_per_pass or 0))
        if position and not self.repeat:
            try:
                last = self._last_step(position, size)
            finally:
                self._feed.stop()
            if last and last.start < position:
                self._next_epoch()
            elif self.drop_last:
                self._epoch_start = max(self._epoch_start - (self._epoch_start - position) % size, 0)

    def configure(
        self,
        *,
        micro_batch_size: int | None = None,
        grad_accum_steps: int | None = None,
        topology: Topology | None = None,
    ) -> None:
        size = self.micro_batch_size if micro_batch_size is None else whole_number("micro_batch_size", micro_batch_size)
        steps = (
            self.grad_accum_steps if grad_accum_steps is None else whole_number("grad_accum_steps", grad_accum_steps)
        )
        regrouped = topology is not None and checked_topology(topology) != self.topology
        redealt = regrouped or size != self.micro_batch_size or (self._handed and steps != self.grad_accum_steps)
        if redealt:
            self._interrupt()
        self.micro_batch_size, self.grad_accum_steps = size, steps
        if topology is not None:
            self.topology, self._exchange = topology, None if regrouped else self._exchange

    def gather(self, values: Any) -> Any:
        if not self.drop_last:
            require_entries(values, self.micro_batch_size)
        return super().gather(values)

    def stats(self) -> dict[str, float]:
        """Adds "<source>/samples" and "<source>/passes", and "<source>/fill" when packing."""
        progress = self._feed.progress(self._step_start)
        return super().stats() | {f"{name}/{k}": value for name, each in progress.items() for k, value in each.items()}

    def plan(self) -> list[SourcePlan]:
        """Which rank reads which lane of each source. Empty for indexed data, where each rank fetches its own rows."""
        return self._feed.plan(self.topology.size)

    def step_range(self, step: int) -> list[tuple[int, int]]:
        """The ranges of the order that a step, counted from 0, held or will hold at the current batch size."""
        if whole_number("step", step, 0) < self.step:
            return self._settings.skips.kept(*self._log.positions(step, self._step_start))
        if not (self.repeat or self.drop_last):
            raise ConfigError("With drop_last=False a step's range is known only afterwards. Use a later checkpoint.")
        start = self._step_start + (step - self.step) * self.global_batch_size
        return self._settings.skips.kept(start, start + self.global_batch_size)

    def samples(self, start: int, stop: int) -> list[Sample]:
        """The samples in a range of the order, and where they come from. It needs no other rank and moves nothing.

        A stream is replayed from the loader's position, or from its beginning if the range lies before that.
        """
        start = whole_number("start", start, 0)
        return self._feed.samples(start, whole_number("stop", stop, start + 1), self._step_start)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self.ends_epoch:
            self._next_epoch()

    def _open(self, data: Any) -> Feed:
        if not isinstance(data, Mix):
            source = open_data(data)
            if isinstance(source, Indexed) and self._settings.pack is None:
                return IndexedFeed(source, self._settings)
            self._settings.repeat |= isinstance(source, Stream) and source.endless
            data = mix({ONLY_SOURCE: (source, 1)})
        return StreamFeed(data, self._settings, _Connector(self))

    def _counters(self) -> _Counters:
        epoch, step = (self._epoch, self._epoch_start, self.ends_epoch), (self.step, self._step_start, self._handed)
        return _Counters(self.position, *epoch, *step, self._log.runs, self.real_samples)

    def _roll_back(self, at: _Counters) -> None:
        self._feed.abandon(at.step_start)
        self.position, self._epoch, self._epoch_start, self.ends_epoch = at[:4]
        self.step, self._step_start, self._handed, self._log.runs, self.real_samples = at[4:]
        if self.ends_epoch:
            self._next_epoch()

    @property
    def _borrows_generators(self) -> bool:
        return self._feed.borrows_generators

    @property
    def _lookout_channel(self) -> str | None:
        if self.pack and not self._settings.has_own_collate_fn:
            return None  # Reading is watched by the stream's own collectives, and cutting packed rows cannot fail.
        return str((self._order(), self.samples_per_pass, self.drop_last))

    def _order(self) -> dict[str, Any]:
        return self._settings.order(streamed=self.samples_per_pass is None)

    def _agreement(self) -> dict[str, Any]:
        """What must be the same on all ranks."""
        return self._order() | {
            "micro_batch_size": self.micro_batch_size,
            "grad_accum_steps": self.grad_accum_steps,
            "repeat": self.repeat,
            "drop_last": self.drop_last,
            "skip": self._settings.skips.behind(2**62),
            "position": self.position,
        }

    def _last_step(self, start: int, size: int) -> LastStep | None:
        """The epoch's last step. For a stream it may be None while at least two steps are left."""
        bounds = self._feed.pass_bounds(self._epoch, start, start + 2 * size)
        if bounds is None:
            return None
        samples, end = bounds
        if samples < size and self.drop_last:
            raise DataError(
                f"A pass over the data has {samples} samples, but one step takes {size} ({self.micro_batch_size} x "
                f"{self.topology.size} ranks x {self.grad_accum_steps} accumulation steps). Use a smaller batch, "
                "drop_last=False to pad the step, or repeat=True."
            )
        return LastStep.of(start, size, end, self.drop_last)

    def _batches(self) -> Generator[Any, None, None]:
        dealer = Dealer(self.topology.rank, self.topology.size, self.micro_batch_size)
        total = dealer.total
        if self._handed and (self._log.latest_size != total * self.grad_accum_steps or self._handed % total):
            self._finish_step()  # The rest of the step does not fit the new sizes, so a new step starts here.
        return self._steps(dealer)

    def _steps(self, dealer: Dealer) -> Generator[Any, None, None]:
        total = dealer.total
        try:
            self._feed.start(self._agreement(), self._step_start)
            self._epoch = max(self._epoch, int(self.fractional_epoch))
            while not self.ends_epoch:
                start, size = self._step_start, total * self.grad_accum_steps
                last = None if self.repeat else self._last_step(start, size)
                if last and last.start < start:
                    self.ends_epoch = True
                    return
                is_last, stop = last is not None and last.start == start, start + size
                end = last.end if last and is_last else stop
                batches = self._feed.begin_step(dealer, start, start + self._handed, stop, last)
                self._log.record(self.step, start, size)
                for reached in range(start + self._handed + total, stop + 1, total):
                    batch = next(batches)
                    before, self.position, self._handed = self.position, min(reached, end), reached - start
                    self.real_samples = None if reached <= end else self.position - before
                    if reached == stop:
                        self._finish_step()
                        self.ends_epoch = is_last
                    yield batch
        finally:
            if self.ends_epoch:
                self._next_epoch()
            self._feed.stop()

    def _finish_step(self) -> None:
        self.step, self._step_start, self._handed = self.step + 1, self.position, 0

    def _next_epoch(self) -> None:
        self._epoch, self._epoch_start, self.ends_epoch = self._epoch + 1, self.position, False


class _Connector:
    """Gives a feed its loader's exchange. The reference is weak, so that a dropped loader stops its workers at once."""

    def __init__(self, loader: BaseLoader) -> None:
        self._loader = ref(loader)

    def __call__(self) -> Exchange:
        loader = self._loader()
        assert loader is not None
        return loader.exchange

    def __reduce__(self) -> tuple[Any, ...]:
        return _Connector, (self._loader(),)
