"""The feed of streams, packed data and mixes."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any

from samestep.errors import Changed, ConfigError, SamestepError, StateError
from samestep.feeds.feed import SAME_LOADER, Feed, NextStep, Sample, SourcePlan
from samestep.feeds.stream.agreement import describe, require_same_data
from samestep.feeds.stream.batches import batches_of
from samestep.feeds.stream.counting import count_pass, expected_end
from samestep.feeds.stream.finishers import Finisher
from samestep.feeds.stream.held_runs import HeldRows
from samestep.feeds.stream.lineup import (
    caps_of,
    changed_caps,
    changed_weights,
    lined_up,
    new_revision,
    unread,
)
from samestep.feeds.stream.planner import Planner
from samestep.feeds.stream.reading import Reading
from samestep.feeds.stream.replaying import replay, replayed_samples, rewound
from samestep.feeds.stream.saving import in_use, snapshot, with_changed_data
from samestep.feeds.stream.weighting import Weighting
from samestep.order.keys import key
from samestep.order.mixing import active_at, phase_at, with_caps
from samestep.order.steps import MicroStep
from samestep.order.weights import Mix
from samestep.runtime.exchange import Exchange, LocalExchange, require_agreement
from samestep.runtime.settings import Settings
from samestep.sources import Source, Stream
from samestep.state.loader import LoaderState, Revision, SourceState


class StreamFeed(Feed):
    def __init__(self, mix: Mix, settings: Settings, connect: Callable[[], Exchange]) -> None:
        self._mix, self._settings, self._connect = mix, settings, connect
        self._weighting, self._removed = Weighting(mix, settings, {}), list[SourceState]()
        """The weights since the latest revision, and the sources that revisions have removed."""
        self._readings = [Reading(name, data, settings, len(mix.sources)) for name, data in mix.sources.items()]
        for source, reading in enumerate(self._readings):
            is_needed = all(phase.shares[source] for phase in self._weighting.phases) and not mix.max_passes[source]
            if is_needed and settings.revise_at is None:
                reading.open()  # Other sources may be out of use, and their files gone.
        self.only_pack = self._readings[0].pack if len(self._readings) == 1 else None
        self._planner = self._new_planner(None, 0, connect)
        self._planned_to = self._delivered_to = self._restored_at = 0
        self._batches: Generator[Any, None, None] | None = None
        self._ending: object = None
        self._finisher = Finisher()
        self._before_planning: Callable[[], list[SourceState]] | None = None
        """What `save` gives while the planner is changing."""

    def __getstate__(self) -> dict[str, Any]:
        planner = self._planner_at(self._settings.skips.position(self._planner.anchor))
        idle = {"_batches": None, "_before_planning": None, "_planned_to": 0, "_delivered_to": 0}
        return self.__dict__ | idle | {"_planner": planner}

    def borrows_generators(self, own_collate_fn: bool) -> bool:
        pure = all(each.stream.pure for each in self._readings if each.is_open)
        return not self._settings.num_workers and (own_collate_fn or not pure)

    def plan(self, size: int) -> list[SourcePlan]:
        self._measure(LocalExchange())
        planner, plans = self._planner_at(self._settings.skips.position(self._planner.anchor)), []
        for source in active_at(planner.phases, planner.anchor):
            reading, (start, courses, _) = self._readings[source], planner.prepare(source)
            readers = [planner.reader(source, lane, size) for lane in range(courses.plan.lanes)]
            rows = max(start.rows, len(readers))
            stored = courses.plan, reading.layout, reading.sizes
            plans.append(SourcePlan(reading.name, reading.stream, len(readers), rows, readers, *stored))
        return plans

    def shares(self, position: int) -> dict[str, float]:
        """Each source's share of the samples at the loader's position."""
        self._measure(LocalExchange())
        shares = phase_at(self._planner.phases, self._settings.skips.reached(position)).shares
        return dict(zip(self._mix.sources, shares, strict=True))

    def held_out(self) -> dict[str, Source]:
        found: dict[str, Source] = {}
        active = active_at(self._planner.phases, self._planner.anchor)
        for source, reading in enumerate(self._readings):
            if reading.holdout and (source in active or reading.can_open()):
                holdout = self._planner.holdout(source)
                runs = [run for run in holdout.runs if run.unit is not None] if holdout else []
                if rows := HeldRows(reading.stream, runs) if runs else reading.stream.held_out():
                    found[reading.name] = rows
        return found

    def open_streams(self) -> list[Stream]:
        return [reading.stream for reading in self._readings if reading.is_open]

    def start(self, agreement: dict[str, Any], position: int) -> None:
        self.stop()
        exchange, active = self._connect(), active_at(self._planner.phases, self._settings.skips.reached(position))
        planned = self._planned_to, self._planner.standing
        mine: Any = describe([self._readings[source] for source in active], exchange.size > 1)
        if not isinstance(mine, SamestepError):
            weights = key(str((self._mix.schedules, self._mix.temperature, self._mix.max_passes)))
            sources = {"sources": [reading.name for reading in self._readings], "weights": weights}
            mine = agreement | sources, mine, planned, self._weighting.sizes
        loaders, data, plans, sizes = map(list, zip(*exchange.all_gather(mine), strict=True))
        require_agreement(loaders, SAME_LOADER)
        require_same_data(data)
        self._measure(exchange, max(sizes, key=len))  # A rank may have estimated them alone already.
        # Ranks that were interrupted at different instants have planned different rounds.
        if any(theirs != planned for theirs in plans) or self._before_planning:
            self.abandon(position)

    def start_finishing(self, workers: int, settings: Settings) -> None:
        self._finisher.start(workers, self._planner.streams, settings)

    def pass_bounds(self, pass_index: int, start: int, stop: int) -> tuple[int, int] | None:
        if stop > self._planned_to and self._planner.rounds[0].next.pass_index <= pass_index:
            self._plan(start, stop, pass_index)
        if (rounds := self._planner.rounds[0]).next.pass_index <= pass_index:
            return None
        samples, end = rounds.finished_passes.get(pass_index, (rounds.next.previous_pass_samples, 0))
        return samples, self._settings.skips.position(end + self._planner.turns.removed)

    @property
    def counted(self) -> float | None:
        rounds = self._planner.rounds[0]
        return rounds.saved.count.cells / rounds.sample_cells if rounds.saved.count else None

    def count(self, agreement: dict[str, Any], position: int, latest: Revision | None) -> None:
        """Read the rest of the pass together with the other ranks, and stay at the position."""
        if len(self._readings) > 1 or self._readings[0].stream.endless:
            raise ConfigError(
                "A mix or a stream that repeats for ever has no end, so it cannot be counted. Train for a number of "
                "steps. Under Trainer, set max_steps."
            )
        self.start(agreement, position)
        planner, revised_at = self._planner_at(position), latest.samples[self._readings[0].name] if latest else 0
        try:
            count = count_pass(planner, revised_at, show_progress=self._connect().rank == 0)
        except Changed as error:
            raise error.at(self._restored_at) from None
        finally:
            planner.stop()
        saved = self.save(position)[0].model_copy(update={"count": count})
        self._use(self._new_planner([saved], self._settings.skips.reached(position), self._connect))

    def expected_end(self, passes: float, position: int) -> tuple[float, bool]:
        """By the count, the position at which so many passes are done, and whether the current pass's end is known."""
        skips, removed = self._settings.skips, self._planner.turns.removed
        end, is_known = expected_end(self._planner.rounds[0], skips.reached(position) - removed, passes)
        return skips.position(int(end) + removed) + end % 1, is_known

    def progress(self, position: int) -> dict[str, dict[str, float]]:
        counts = self._planner.turns.counts(self._settings.skips.reached(position))
        return {r.reading.name: r.progress(count) for r, count in zip(self._planner.rounds, counts, strict=True)}

    def begin_step(self, step: NextStep, settings: Settings) -> Iterator[tuple[MicroStep, Any]]:
        needed = step.end_of(self._finisher.steps_needed)
        if self._batches is None or needed > self._delivered_to or step.ending != self._ending:
            self._plan(step.start, needed)
            if step.end_of(1) > self._planned_to:
                raise self._planner.run_dry()
            self._finisher.add_sources(self._planner.streams, settings)
            # All whole steps that the rounds now cover are sent at once.
            end = step.end_of(max((self._planned_to - step.start) // step.sizes.step, 1))
            self._batches = batches_of(self._planner, self._connect(), step, end, settings, self._finisher.finish_all)
            self._delivered_to, self._ending = end, step.ending
        return self._batches

    def stop(self) -> None:
        self._planner.stop()
        self._drop_shelf()
        self._finisher.stop()

    def abandon(self, position: int) -> None:
        self._use(self._planner_at(position))

    def save(self, position: int) -> list[SourceState]:
        return [*(self._before_planning or self._snapshot(position))(), *self._removed]

    def differences(self, position: int, sources: list[SourceState], latest: Revision | None) -> list[str]:
        index, names = self._settings.skips.reached(position), [reading.name for reading in self._readings]
        saved = {source.name: source for source in sources if not source.is_removed}
        if list(saved) == names:
            present = list(saved.values())
            weighting = self._weighting_of(present, latest)
            found = changed_weights(present, weighting.phases, index)
            found += changed_caps(present, self._mix.max_passes, self._settings.sample_cells, latest)
            phases = with_caps(weighting.phases, caps_of(present))
        else:
            phases = Weighting(self._mix, self._settings, {}, latest).phases
            found = [f"sources: the list of sources was {list(saved)!r:.300} and is now {names!r:.300}"]
        used = [self._readings[source] for source in in_use(self._readings, phases, index)]
        return with_changed_data(found, saved, used)

    def restore(self, position: int, sources: list[SourceState], latest: Revision | None) -> None:
        present = [source for source in sources if not source.is_removed]
        removed = [source for source in sources if source.is_removed]
        self._go_on(position, present, removed, self._weighting_of(present, latest))

    def revise(self, saved: LoaderState) -> Revision:
        position, index = saved.position, self._settings.skips.reached(saved.position)
        revision = new_revision(saved, index)
        weighting = Weighting(self._mix, self._settings, {}, revision).measured(self._readings, LocalExchange())
        used = [self._readings[source] for source in in_use(self._readings, weighting.phases, index)]
        present, removed, notes = lined_up(saved, self._readings, used, weighting.phases[0].shares)
        revision = revision.model_copy(update={"samples": {each.name: each.samples for each in present}})
        notes += self._go_on(position, present, removed, replace(weighting, revision=revision))
        notes += [
            f"{reading.name!r} has made its max_passes, so it gives no more rows, not even of new files"
            for source, reading in enumerate(self._readings)
            if self._planner.is_used_up(source)
        ]
        return revision.model_copy(update={"changes": notes})

    def seek(self, position: int, current: int) -> None:
        if not position and self._weighting.revision:
            held = [(each.name, None if each.before else each.holdout) for each in self.save(current)]
            fresh = [unread(name).model_copy(update={"holdout": holdout}) for name, holdout in held]
            self._weighting, self._removed = Weighting(self._mix, self._settings, {}), []
            self._use(self._new_planner(fresh, 0, self._connect))
            return
        index = self._settings.skips.reached(position)
        planner = self._planner_before(index, current, self._connect)
        try:
            replay(planner, index, show_progress=bool(index) and self._connect().rank == 0)
        finally:
            planner.stop()
        self._use(planner)

    def samples(self, start: int, stop: int, position: int) -> list[Sample]:
        self._planner.stop()  # A plain iterable may not bear two trips at once. The lanes open again by themselves.
        self._measure(LocalExchange())
        return replayed_samples(self._planner_before(start, position, LocalExchange), start, stop, self._settings)

    def planner(self, index: int | None, position: int) -> Planner:
        """A planner of this process alone, at the loader's position or where it can reach an index."""
        self._measure(LocalExchange())
        if index is None or index == self._settings.skips.reached(position):
            return self._new_planner(self.save(position), self._settings.skips.reached(position), LocalExchange)
        return self._planner_before(index, position, LocalExchange)

    def _plan(self, start: int, stop: int, last_pass: int | None = None) -> None:
        skips = self._settings.skips
        self._drop_shelf()  # It would keep the last round in memory while the next is read.
        self._before_planning = self._snapshot(start)
        try:
            self._planner.plan(skips.reached(start), skips.kept(start, stop), last_pass)
        except Changed as error:
            raise error.at(self._restored_at) from None
        self._planned_to = skips.position(self._planner.covered(skips.reached(stop)))
        self._before_planning = None

    def _drop_shelf(self) -> None:
        batches, self._batches, self._delivered_to = self._batches, None, 0
        if batches is not None:
            batches.close()

    def _measure(self, exchange: Exchange, known: dict[str, float] | None = None) -> None:
        """Estimate the sizes that the weights need. That is put off until here, since a state would bring them."""
        if self._weighting.missing:
            self._weighting = replace(self._weighting, sizes=known or {}).measured(self._readings, exchange)
            self.abandon(0)

    def _weighting_of(self, present: list[SourceState], latest: Revision | None) -> Weighting:
        sizes = {source.name: source.size for source in present if source.size}
        weighting = Weighting(self._mix, self._settings, sizes, latest)
        has_begun = latest or any(source.samples for source in present)
        return weighting.measured(self._readings, LocalExchange()) if has_begun else weighting

    def _snapshot(self, position: int) -> Callable[[], list[SourceState]]:
        return snapshot(self._planner, self._settings.skips.reached(position))

    def _go_on(
        self, position: int, present: list[SourceState], removed: list[SourceState], weighting: Weighting
    ) -> list[str]:
        """Gives the notes of the sources that are carried over a revision."""
        index = self._settings.skips.reached(position)
        if sum(source.samples for source in present + removed) != index:
            raise StateError("The state is damaged: its sources do not fit its position. Use another checkpoint.")
        planner = Planner(self._readings, weighting, self._connect, present, index)
        used = in_use(self._readings, planner.phases, index)
        notes = [f"in {present[source].name!r}, {note}" for source in used for note in planner.open(source)]
        self._use(planner)
        self._weighting, self._removed, self._restored_at = weighting, removed, position
        return notes

    def _new_planner(self, saved: list[SourceState] | None, index: int, connect: Callable[[], Exchange]) -> Planner:
        saved = saved[: len(self._readings)] if saved else [unread(reading.name) for reading in self._readings]
        return Planner(self._readings, self._weighting, connect, saved, index)

    def _planner_at(self, position: int) -> Planner:
        saved = self.save(position)
        return self._new_planner(saved, sum(source.samples for source in saved), self._connect)

    def _planner_before(self, index: int, position: int, connect: Callable[[], Exchange]) -> Planner:
        """A new planner from which an index can be reached, when the loader is at a position."""
        reached, saved = self._settings.skips.reached(position), self.save(position)
        if 0 < reached <= index:
            return self._new_planner(saved, reached, connect)
        if self._weighting.revision:
            raise ConfigError(
                f"The data was revised, so it cannot be replayed from its beginning to get to sample {index} of the "
                "order. Use a checkpoint from before that sample, with the config that was in force at the sample."
            )
        return self._new_planner(list(map(rewound, saved)), 0, connect)

    def _use(self, planner: Planner) -> None:
        self.stop()
        self._planner, self._planned_to, self._before_planning = planner, 0, None
