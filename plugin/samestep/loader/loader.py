"""The loader that owns the order."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from samestep.checks import whole_number
from samestep.errors import ConfigError, DataError, StateError
from samestep.feeds.feed import BY_BYTES, ONLY_SOURCE, Feed, NextStep, Rest, Sample, SourcePlan
from samestep.feeds.indexed import IndexedFeed
from samestep.feeds.stream.feed import StreamFeed
from samestep.feeds.stream.planner import Planner
from samestep.feeds.stream.reading import Deferred
from samestep.loader.base import BaseLoader, Batches
from samestep.loader.clock import Clock
from samestep.loader.losses import Origins, SourceLosses
from samestep.loader.meter import Meter
from samestep.loader.resuming import resume
from samestep.loader.validation import by_source, own_validation, validation_settings
from samestep.order.steps import LastStep, Sizes, deal_in_order
from samestep.order.weights import Mix, mix
from samestep.protocols import BatchLayout
from samestep.rows.nested import reorder, require_entries
from samestep.runtime.faults import retry_limit
from samestep.runtime.settings import LoaderOptions, Settings
from samestep.runtime.topology import Topology
from samestep.runtime.validation import takes
from samestep.sources import Indexed, Stream
from samestep.sources.opening import open_data
from samestep.state.envelope import require_same, seal, unseal
from samestep.state.loader import LoaderState, Revision


class Loader(BaseLoader):
    """One rank's micro-batches of an order that depends only on the data and the order settings.

    `data` is a map-style data set, a `datasets.Dataset` or `IterableDataset`, any iterable, or a `mix`. The options are
    those of the config. The order settings are `seed`, `shuffle`, `lanes`, `shuffle_buffer`, `pack` and `skip`.
    `validation` is data to validate on, for a mix a dict by source.
    """

    joins_passes = collates_rows = True
    _name = ONLY_SOURCE
    """That of data which is no mix."""

    @takes(LoaderOptions)
    def __init__(
        self,
        data: Any,
        micro_batch_size: int,
        *,
        grad_accum_steps: int = 1,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        topology: Topology | None = None,
        validation: Any = None,
        **options: Any,
    ) -> None:
        given = LoaderOptions.from_code(options | {"pin_memory": bool(options.get("pin_memory"))})
        self.micro_batch_size = whole_number("micro_batch_size", micro_batch_size)
        with retry_limit(given.read_retries):
            self._data = data if isinstance(data, Mix) else open_data(data)
        derived = {
            "repeat": given.repeat or (isinstance(self._data, Stream) and self._data.endless),
            "pin_memory": given.pin_memory and torch.accelerator.is_available(),
        }
        super().__init__(Settings.of(dict(given) | derived | {"collate_fn": collate_fn}), topology, grad_accum_steps)
        holdout = by_source("holdout", given.holdout, self.source_names)
        self._validation = own_validation(validation, holdout, self.source_names)
        self._validators: tuple[object, dict[str, Loader]] = None, {}
        self._feed, self._finishing_workers = self._new_feed(self._settings), given.num_workers
        self.samples_per_pass = self._feed.samples_per_pass
        self._meter, self.source_losses = Meter(), SourceLosses(self.source_names)
        if isinstance(self._feed, StreamFeed) and self._feed.only_pack:  # The data may have chosen the method.
            self._settings = self._settings.model_copy(update={"pack": self._feed.only_pack})
        self._revisions: list[Revision] = []

    @property
    def fractional_epoch(self) -> float:
        """Passes so far; of a mix, the slowest source's. An uncounted stream has 0 until its end is in sight."""
        sources = self._feed.progress(self._clock.step_start).values()
        return min((source["passes"] for source in sources if source["samples"]), default=0.0)

    @property
    def loss_weight(self) -> float:
        """The factor on the latest batch's mean loss that makes a step's gradient that of the mean over all its labels.

        That holds if the losses are then averaged over ranks and micro-steps. For indexed data without `balance`, all
        ranks must read it together.
        """
        self.loss_weight_was_asked = True
        return self._meter.loss_weight(self._feed, self._trained, self._sizes, self.topology.rank)

    @property
    def source_names(self) -> list[str]:
        return list(self._data.sources) if isinstance(self._data, Mix) else [self._name]

    @property
    def sources(self) -> list[str | None]:
        """The source of each sample of this rank's latest batch, or None where the sample is padding."""
        latest, names, rank = self._trained.latest, self.source_names, self.topology.rank
        if latest.plan is None:
            raise ConfigError("`sources` belongs to the latest batch, and there is none yet. Read it in the loop.")
        positions = latest.plan.real_positions(latest.number, slice(rank, rank + 1))
        start, sources = latest.plan.sources or (0, None)
        found = [0] * len(positions) if sources is None else sources[positions - start].tolist()
        return [*(names[source] for source in found), *[None] * ((latest.own or 0) - len(found))]

    @property
    def origins(self) -> Origins:
        """For hooks: what `source_losses` needs to know of the latest batch, to record its losses later."""
        sources, latest, rank = self.sources, self._trained.latest, self.topology.rank
        if not (latest.plan and (work := latest.plan.work)):
            return Origins(sources, latest.labels)
        positions = latest.plan.real_positions(latest.number, slice(rank, rank + 1))
        return Origins(sources, latest.labels, work.labels[positions - work.start])

    def record_loss(self, values: torch.Tensor, *, targets: torch.Tensor | None = None) -> None:
        """Add the latest batch's losses to those of their sources. It waits neither for the device nor for a rank.

        `values` are a causal model's logits, the losses of `labels[:, 1:]`, or each sample's mean loss. Other logits or
        losses per token need `targets`: the label of each at its own place, as `cross_entropy` takes them.
        """
        self.source_losses.record(self.origins, values, targets)

    def losses(self) -> dict[str, float]:
        """Each source's mean over the labels that all ranks have recorded since the last call. Call it on all ranks."""
        return self.source_losses.take(self.exchange)

    @property
    def has_validation(self) -> bool:
        return bool(self._validation) or any(map(self._settings.holdout_of, self.source_names))

    def validation(self, micro_batch_size: int | None = None) -> dict[str, "Loader"]:
        """For each source with `holdout` rows or `validation` data, a loader that gives each of those rows once.

        Call it on all ranks, after any state is loaded. Each call puts the loaders back to their start.
        """
        size, settings = micro_batch_size or self.micro_batch_size, validation_settings(self._settings)
        if self._validators[0] != (made_for := (dict(settings), size, self.topology)):
            self._validators = made_for, {}
        loaders = self._validators[1]
        for name, data in sorted((self._validation | self._feed.held_out()).items()):
            if name not in loaders:
                options = {option: getattr(settings, option) for option in LoaderOptions.model_fields}
                data = self._at_same_commits(data) if isinstance(data, Deferred) else data
                loaders[name] = _Named(name, data, size, collate_fn=self.collate_fn, topology=self.topology, **options)
                loaders[name].change_settings(applies_masks=settings.applies_masks, repeat=False)
                loaders[name].suit_model(settings.hidden_size, settings.default_layout)
            loaders[name].device = self.device
            loaders[name].seek(0)
        return dict(loaders)

    def _at_same_commits(self, validation: Deferred) -> Any:
        """A config's validation data. If it lies in a repository that is trained on, it is read at that commit."""
        pins = {name: commit for stream in self._feed.open_streams() for name, commit in stream.pins().items()}
        with retry_limit(self._settings.read_retries):
            data = open_data(validation.make())
            return data.pinned(pins) if isinstance(data, Stream) else data

    @property
    def revisions(self) -> list[tuple[int, list[str]]]:
        """The position of each revision that the run has gone through, and what it changed."""
        return [(each.position, [*each.changes]) for each in self._revisions]

    @property
    def counted(self) -> float | None:
        """The samples in a whole pass, once `count` has read a stream. A packed pass may end within a sample."""
        return self._feed.counted

    def count(self) -> int:
        """The samples in a pass, over all ranks. From here on `len()` works, also after a resume.

        For a stream or packed data, all ranks must call it together. The first call reads to the end of the pass.
        """
        feed = self._feed
        if isinstance(feed, StreamFeed) and not feed.counted:
            self._interrupt()
            self.topology.check()
            agreement, latest = self._agreement() | {"count()": True}, self._revisions[-1] if self._revisions else None
            self._peers.together(partial(feed.count, agreement, self._clock.step_start, latest), self.position, None)
        return int(feed.counted or feed.samples_per_pass or 0)

    def samples_until(self, passes: float) -> tuple[float, bool]:
        """For hooks, after `count`: the samples until so many passes are done, and if this pass's end is known."""
        assert isinstance(self._feed, StreamFeed)
        end, is_known = self._feed.expected_end(passes, self._clock.step_start)
        return max(end - self._clock.step_start, 0.0), is_known

    def batch_layout(self) -> BatchLayout:
        return BatchLayout(self.micro_batch_size, self.topology.size)

    def state_dict(self) -> dict[str, Any]:
        clock = self._clock.after_loop()
        sources = self._feed.save(clock.step_start)
        # Not `self.epoch`: a signal handler may call this while the feed is planning.
        passes = min((source.passes for source in sources if source.samples), default=0.0)
        content = LoaderState(
            position=clock.position,
            epoch=max(clock.epoch, int(passes)) if self.repeat else clock.epoch,
            epoch_start=clock.epoch_start,
            step=clock.step,
            step_start=clock.step_start,
            handed=clock.handed,
            taken=f"{clock.taken:x}",
            steps=list(clock.runs),
            order=self._order(),
            skipped=self._settings.skips.behind(clock.reached),
            sources=sources,
            revisions=self._revisions,
        )
        return seal("Loader", content)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = unseal(state, "Loader", LoaderState)
        step = saved.position, saved.step, saved.step_start, saved.handed
        clock = Clock(*step, saved.epoch, saved.epoch_start, runs=tuple(saved.steps), taken=int(saved.taken, 16))
        behind = self._settings.skips.behind(clock.reached)
        require_same("skip ranges for the part already trained on", {"skip": saved.skipped}, {"skip": behind})
        self._revisions = resume(self._feed, saved, self._order(), self._settings.revise_at)
        self._interrupt()
        self._clock, self._validators = clock, (None, {})

    def seek(self, position: int) -> None:
        """Go on from a bare sample count. A stream is replayed up to it, by all ranks together."""
        position, size = whole_number("position", position, 0), self._sizes.step
        self._interrupt()
        if position:
            self._feed.start(self._agreement() | {"position": position}, self._clock.step_start)
        self._feed.seek(position, self._clock.step_start)
        if self._revisions and not position:
            self._revisions, self._validators = [], (None, {})
        self._clock = Clock(position, step=-(-position // size), step_start=position)
        epoch = int(self.fractional_epoch)
        before = self._feed.pass_bounds(epoch - 1, 0, 0) if epoch and self.samples_per_pass else None
        start = before[1] if before else 0
        self._clock = self._clock._replace(epoch=epoch, epoch_start=start)
        if position and not self.repeat:
            try:
                last = self._last_step(position)
            finally:
                self._feed.stop()
            if last and last.start < position:
                self._clock = self._clock.in_epoch(epoch + 1)
            elif self.drop_last:
                self._clock = self._clock._replace(epoch_start=max(start - (start - position) % size, 0))

    def gather(self, values: Any) -> Any:
        latest = self._clock.latest
        regrouped = latest.plan and latest.plan.taken
        if regrouped or not self.drop_last:
            require_entries(values, latest.own or self.micro_batch_size)
        gathered = super().gather(values)
        if latest.plan and regrouped:
            return reorder(gathered, latest.plan.real_positions(latest.number).argsort().tolist())
        return gathered

    def stats(self) -> dict[str, float]:
        """Adds "<source>/samples" and "<source>/passes", and "<source>/fill" when packing.

        For tokens it adds the latest step's "padding" and "imbalance", and what they would be with `balance` switched.
        """
        progress = self._feed.progress(self._clock.step_start)
        for each in progress.values():
            each["passes"] = each.pop(BY_BYTES, each["passes"])
        figures = {f"{name}/{k}": value for name, each in progress.items() for k, value in each.items()}
        return super().stats() | figures | self._meter.waste(self._feed, self._clock, self._sizes, self._settings)

    def plan(self) -> list[SourcePlan]:
        """Which rank reads which lane of each source. Empty for indexed data, where each rank fetches its own rows."""
        return self._feed.plan(self.topology.size)

    def shares(self) -> dict[str, float]:
        """Each source's share of the coming samples. For the weight "size", this may read a sample of the data."""
        return self._feed.shares(self._clock.step_start) if isinstance(self._feed, StreamFeed) else {ONLY_SOURCE: 1.0}

    def planner(self, index: int | None = None) -> Planner:
        """For the command line: see `StreamFeed.planner`."""
        if not isinstance(self._feed, StreamFeed):
            raise ConfigError(f"The data is read by index, and each pass has {self.samples_per_pass} samples.")
        return self._feed.planner(index, self._clock.step_start)

    def step_range(self, step: int) -> list[tuple[int, int]]:
        """The ranges of the order that a step, counted from 0, held or will hold at the current batch size."""
        if whole_number("step", step, 0) < self.step:
            return self._settings.skips.kept(*self._clock.positions_of(step))
        if not (self.repeat or self.drop_last):
            raise ConfigError("With drop_last=False a step's range is known only afterwards. Use a later checkpoint.")
        start = self._clock.step_start + (step - self.step) * self._sizes.step
        return self._settings.skips.kept(start, start + self._sizes.step)

    def samples(self, start: int, stop: int) -> list[Sample]:
        """The samples in a range of the order, and where they come from. It needs no other rank and moves nothing.

        A stream is replayed from the loader's position, or from its beginning if the range lies before that.
        """
        start = whole_number("start", start, 0)
        if self._clock.position < (revise_at := self._settings.revise_at or 0):
            raise ConfigError(
                f"These settings hold from position {revise_at} on, so they need a checkpoint from there on. For "
                "earlier samples, use the settings that were in force then."
            )
        return self._feed.samples(start, whole_number("stop", stop, start + 1), self._clock.step_start)

    def close(self) -> None:
        for loader in self._validators[1].values():
            loader.close()
        super().close()

    @property
    def _trained(self) -> Clock:
        """The clock after the batch that training has."""
        return self._clock_before if self.is_read_ahead else self._clock

    @property
    def _sizes(self) -> Sizes:
        return Sizes(self.topology.size, self.micro_batch_size, self.grad_accum_steps)

    def _new_feed(self, settings: Settings) -> Feed:
        data = self._data
        if isinstance(data, Mix) and not settings.repeat:
            raise ConfigError("A mix has no end, so it needs repeat=True, and training needs a number of steps.")
        if isinstance(data, Indexed) and settings.pack is None:
            return IndexedFeed(data, settings, self._peers.exchange)
        sources = data if isinstance(data, Mix) else mix({self._name: (data, 1)})
        return StreamFeed(sources, settings, self._peers.exchange)

    def _use(self, settings: Settings) -> None:
        if settings.repeat != self.repeat:  # That changes how the feed reads, where a collate_fn does not.
            feed, start = self._new_feed(settings), self._clock.step_start
            if self._clock.position or self.counted:
                feed.restore(start, self._feed.save(start), self._revisions[-1] if self._revisions else None)
            self._feed = feed
        self._settings = settings

    def _resize(self, micro_batch_size: int | None, grad_accum_steps: int, topology: Topology) -> None:
        size = micro_batch_size or self.micro_batch_size
        # Dealt in order, the micro-batches are the same for any accumulation, so the workers can go on.
        same_batches = grad_accum_steps == self.grad_accum_steps or (
            self._settings.deal is deal_in_order and not (self.balance or self._clock.handed)
        )
        if (size, topology) != (self.micro_batch_size, self.topology) or not same_batches:
            self._interrupt()
        self.micro_batch_size, self.grad_accum_steps = size, grad_accum_steps
        self._peers.regroup(topology)

    def _length(self) -> int:
        # Not counted here: list(), tqdm and frameworks ask for a length that they do not need, and on one rank alone.
        if self.samples_per_pass is None and not self.counted:
            raise TypeError(
                "This loader has no length yet: streamed or packed data must be read to be counted. Call "
                "loader.count() on all ranks first, or train for a number of steps."
            )
        clock, sizes = self._clock, self._sizes
        # After the epoch's last batch, which may have been padded, count from where that step began.
        start = clock.positions_of(clock.step - 1)[0] if self.ends_epoch else clock.step_start
        bounds = None
        if isinstance(self._feed, StreamFeed):
            bounds = self.count(), int(self._feed.expected_end(clock.epoch + 1, clock.step_start)[0])
        last = self._last_step(start, bounds=bounds)
        assert last is not None
        return -(-(max(last.start + sizes.step, start) - clock.epoch_start) // sizes.micro_step)

    def _abandon(self) -> None:
        self._feed.abandon(self._clock.step_start)

    def _borrows_generators(self) -> bool:
        return self._feed.borrows_generators(self._settings.has_own_collate_fn)

    def _channel(self) -> str | None:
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
            "balance": self.balance and (self._settings.layout, self._settings.model_width),
            "repeat": self.repeat,
            "drop_last": self.drop_last,
            "skip": self._settings.skips.behind(2**62),
            "holdout": self._settings.holdout,
            "position": self._clock.position,
        }

    def _last_step(self, start: int, size: int | None = None, bounds: tuple[int, int] | None = None) -> LastStep | None:
        """The epoch's last step, if steps have this size. For a stream it may be None while at least two are left."""
        size = size or self._sizes.step
        bounds = bounds or self._feed.pass_bounds(self._clock.epoch, start, start + 2 * size)
        if bounds is None:
            return None
        samples, end = bounds
        if samples < size and self.drop_last:
            sizes = self._sizes
            raise DataError(
                f"A pass over the data has {samples} samples, but one step takes {sizes.step} ({self.micro_batch_size} "
                f"x {sizes.ranks} ranks x {self.grad_accum_steps} accumulation steps). Use a smaller batch, "
                "drop_last=False to pad the step, or repeat=True."
            )
        return LastStep.of(start, size, end, self.drop_last)

    def _batches(self) -> Batches:
        clock, sizes = self._clock, self._sizes
        if clock.handed and not clock.taken:
            if clock.runs[-1][2] != sizes.step or clock.handed % sizes.micro_step:
                clock = clock.after_step()  # The rest of the step does not fit the new sizes, so a new one starts here.
            elif self.balance:
                clock = clock._replace(taken=(1 << clock.position - clock.step_start) - 1)
        self._clock = clock
        try:
            self._feed.start(self._agreement(), clock.step_start)
            self._feed.start_finishing(self._finishing_workers, self._settings)
            self._clock = clock._replace(epoch=max(clock.epoch, int(self.fractional_epoch)))
            last = known_for = None
            while not self.ends_epoch:
                clock, sizes = self._clock, self._sizes
                # A regrouped step has gaps, so it is finished at the size at which it began.
                size = clock.runs[-1][2] if clock.taken else sizes.step
                if not self.repeat and (last is None or size != known_for):
                    last, known_for = self._last_step(clock.step_start, size), size
                if last and last.start < clock.step_start:
                    self._clock = clock.in_epoch(clock.epoch + 1)
                    return
                step = NextStep(clock.step_start, clock.handed // sizes.micro_step, last, sizes, self.topology.rank)
                end = last.end if last and last.start == step.start else step.start + size
                if clock.taken:
                    clock = clock._replace(handed=min(clock.handed, size - (end - clock.position)))
                    step = step._replace(rest=Rest(clock.taken, end, -(-(size - clock.handed) // sizes.micro_step)))
                batches, clock = self._feed.begin_step(step, self._settings), clock.with_step_size(size)
                for _ in range(clock.handed, size, sizes.micro_step):
                    micro_step, batch = next(batches)
                    if isinstance(batch, Mapping) and "labels" in batch:
                        micro_step = micro_step._replace(labels=batch["labels"])
                    clock = clock.after_batch(micro_step, sizes.micro_step, size)
                    if not clock.handed and clock.position != end:
                        raise StateError(
                            "The state's position does not fit its step. If it was saved within an epoch's last step, "
                            "resume with the same repeat and drop_last. Otherwise use another checkpoint."
                        )
                    if last and last.start == step.start and not clock.handed:
                        clock = clock._replace(next_epoch=clock.epoch + 1)
                    yield batch, clock
        finally:
            self._feed.stop()


class _Named(Loader):
    """A loader of one source's validation data, whose errors name that source."""

    def __init__(self, name: str, *args: Any, **kwargs: Any) -> None:
        self._name = name
        super().__init__(*args, **kwargs)
