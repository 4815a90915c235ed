"""The feed of streams, packed data and mixes."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from samestep.errors import SamestepError, StateError
from samestep.feeds.feed import Feed, NextStep, Sample, SourcePlan
from samestep.feeds.stream.batches import batches_of, rows_at
from samestep.feeds.stream.documents import packing_of
from samestep.feeds.stream.finishers import Finisher
from samestep.feeds.stream.lanes import Reading
from samestep.feeds.stream.planner import Planner
from samestep.feeds.stream.rounds import Rounds
from samestep.order.keys import key
from samestep.order.mixing import Mix
from samestep.order.steps import MicroStep
from samestep.runtime.exchange import Exchange, LocalExchange, require_agreement
from samestep.runtime.settings import Settings
from samestep.sources.fingerprint import Recogniser
from samestep.sources.opening import open_stream
from samestep.state.envelope import require_same
from samestep.state.loader import SourceState, Weights

_REPLAY_STRIDE = 8192
_LISTED_WEIGHTS = 8
_SAME_LOADER = "Build the loader alike on all ranks, and load the same state on each."
_SAME_DATA = (
    "samestep splits the data itself, so give every rank all of it, and not a share picked by rank. For a stream that "
    "has to split itself, use samestep.prepare(DataLoader(...), already_sharded=True)."
)


class StreamFeed(Feed):
    def __init__(self, mix: Mix, settings: Settings, connect: Callable[[], Exchange]) -> None:
        self._phases, self._settings, self._connect = mix.phases, settings, connect
        self._readings = [_reading(name, data, settings, len(mix.sources)) for name, data in mix.sources.items()]
        self.only_pack = self._readings[0].pack if len(self._readings) == 1 else None
        self._recognisers = [Recogniser(r.stream, r.name, settings) for r in self._readings]
        self._planner = Planner(self._readings, self._phases, settings, connect)
        self._planned_to = self._delivered_to = 0
        self._batches: Generator[Any, None, None] | None = None
        self._ending: object = None
        self._finisher = Finisher([reading.stream for reading in self._readings])
        self._before_planning: list[SourceState] | None = None
        """What `save` gives while the planner is changing."""

    def __getstate__(self) -> dict[str, Any]:
        planner = self._planner_at(self._settings.skips.position(self._planner.anchor))
        return self.__dict__ | {"_planner": planner, "_batches": None, "_planned_to": 0, "_delivered_to": 0}

    def borrows_generators(self, own_collate_fn: bool) -> bool:
        return not self._settings.num_workers and (own_collate_fn or not all(r.stream.pure for r in self._readings))

    def plan(self, size: int) -> list[SourcePlan]:
        return [
            SourcePlan(
                r.name, r.stream, r.lanes, r.round_rows, [self._planner.reader(i, n, size) for n in range(r.lanes)]
            )
            for i, r in enumerate(self._readings)
        ]

    def start(self, agreement: dict[str, Any], position: int) -> None:
        self.stop()
        exchange = self._connect()
        planned = self._planned_to, [(each.next.cells, each.next.number) for each in self._planner.rounds]
        mine: Any
        try:
            mine = agreement | {"weights": key(str(self._phases))}, *self._describe(exchange.size > 1), planned
        except SamestepError as error:
            mine = error
        loaders, data, first_rows, plans = map(list, zip(*exchange.all_gather(mine), strict=True))
        require_agreement(loaders, _SAME_LOADER)
        require_agreement(data, _SAME_DATA)
        # A rank that cannot read a source's first rows says nothing about them: its lane will report the error.
        known = [name for name in first_rows[0] if all(each[name] is not None for each in first_rows)]
        require_agreement([{name: each[name] for name in known} for each in first_rows], _SAME_DATA)
        # Ranks that were interrupted at different instants have planned different rounds.
        if any(theirs != planned for theirs in plans) or self._before_planning:
            self.abandon(position)

    def start_finishing(self, workers: int, settings: Settings) -> None:
        self._finisher.start(workers, settings)

    def pass_bounds(self, pass_index: int, start: int, stop: int) -> tuple[int, int] | None:
        rounds = self._planner.rounds[0]
        if stop > self._planned_to and rounds.next.pass_index <= pass_index:
            self._plan(start, stop, pass_index)
        if rounds.next.pass_index <= pass_index:
            return None
        samples, end = rounds.finished_passes.get(pass_index, (rounds.next.previous_pass_samples, 0))
        return samples, self._settings.skips.position(end)

    def progress(self, position: int) -> dict[str, dict[str, float]]:
        counts = self._planner.turns.counts(self._settings.skips.reached(position))
        return {r.reading.name: r.progress(count) for r, count in zip(self._planner.rounds, counts, strict=True)}

    def begin_step(self, step: NextStep, settings: Settings) -> Iterator[tuple[MicroStep, Any]]:
        needed = step.end_of(self._finisher.steps_needed)
        if self._batches is None or needed > self._delivered_to or step.ending != self._ending:
            self._plan(step.start, needed)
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
        if self._before_planning:
            return self._before_planning
        index = self._settings.skips.reached(position)
        states = []
        for source, samples in enumerate(self._planner.turns.counts(index)):
            rounds = self._planner.rounds[source]
            start, digests = rounds.resume_point(samples)
            state = SourceState(
                name=rounds.reading.name,
                data=self._recognisers[source].fingerprint,
                samples=samples,
                passes=rounds.passes(samples),
                weights=self._weights(source, index),
                round=start,
                digests=digests,
                bad_units=rounds.bad_units,
            )
            states.append(state)
        return states

    def restore(self, position: int, sources: list[SourceState]) -> None:
        names = [reading.name for reading in self._readings]
        require_same("data", {"the list of sources": [s.name for s in sources]}, {"the list of sources": names})
        index = self._settings.skips.reached(position)
        for source, reading, recogniser in zip(sources, self._readings, self._recognisers, strict=True):
            recogniser.require(source.data)
            cursors, name = source.round.cursors if source.round else [], "the number of open lanes"
            require_same("data", {name: len(cursors)}, {name: reading.lanes})
            if any(
                at and lane + at.units_done * reading.lanes >= reading.stream.units for lane, at in enumerate(cursors)
            ):
                raise StateError("The state is damaged: a lane stands past its last unit. Use another checkpoint.")
        self._require_weights(sources, index)
        cells = self._planner.rounds[0].sample_cells
        overrun = any(source.round and source.round.cells > source.samples * cells for source in sources)
        if overrun or sum(source.samples for source in sources) != index:
            raise StateError("The state is damaged: its sources do not fit its position. Use another checkpoint.")
        self._use(Planner(self._readings, self._phases, self._settings, self._connect, sources))

    def seek(self, position: int, current: int) -> None:
        index = self._settings.skips.reached(position)
        planner = self._planner_before(index, current, self._connect)
        try:
            _replay(planner, index, show_progress=bool(index) and self._connect().rank == 0)
        finally:
            planner.stop()
        self._use(planner)

    def samples(self, start: int, stop: int, position: int) -> list[Sample]:
        self._planner.stop()  # A plain iterable may not bear two trips at once. The lanes open again by themselves.
        planner = self._planner_before(start, position, LocalExchange)
        try:
            _replay(planner, start, show_progress=True)
            planner.plan(start, [(start, stop)])
            indices = np.arange(start, stop)
            rows = rows_at(planner, indices, self._settings)
        finally:
            planner.stop()
        found = list(map(Rounds.origins, planner.rounds, planner.turns.counts(start), planner.turns.counts(stop)))
        places = zip(*(each.tolist() for each in planner.turns.at(indices)), strict=True)
        origins = [found[source][sample] for source, sample in places]
        return list(map(Sample, range(start, stop), rows, origins))

    def _plan(self, start: int, stop: int, last_pass: int | None = None) -> None:
        skips = self._settings.skips
        self._drop_shelf()  # It would keep the last round in memory while the next is read.
        self._before_planning = self.save(start)
        self._planner.plan(skips.reached(start), skips.kept(start, stop), last_pass)
        self._planned_to = skips.position(self._planner.covered(skips.reached(stop)))
        self._before_planning = None

    def _drop_shelf(self) -> None:
        batches, self._batches, self._delivered_to = self._batches, None, 0
        if batches is not None:
            batches.close()

    def _describe(self, with_first_rows: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """What each source is and how it begins, for the ranks to compare."""
        data, first_rows = {}, {}
        for reading, recogniser in zip(self._readings, self._recognisers, strict=True):
            found = recogniser.fingerprint
            data[f"data {reading.name!r}"] = found.identity, found.transforms, found.files, key(found.file_digests)
            first_rows[f"first rows of {reading.name!r}"] = recogniser.first_rows if with_first_rows else None
        return data, first_rows

    def _weights(self, source: int, index: int) -> Weights:
        history = [(phase.start, phase.shares[source]) for phase in self._phases if phase.start < index]
        return Weights(history[-_LISTED_WEIGHTS:], f"{key(*map(str, history[:-_LISTED_WEIGHTS])):x}")

    def _require_weights(self, sources: list[SourceState], index: int) -> None:
        pairs = {s.name: (s.weights or Weights([], ""), self._weights(i, index)) for i, s in enumerate(sources)}
        # One changed weight changes every source's share, so all of them are listed.
        changed = [
            f"{name!r} had {_shares(saved)} and now has {_shares(now)}"
            for name, (saved, now) in pairs.items()
            if saved != now
        ]
        if changed:
            raise StateError(
                f"The weights of the mix differ for the part already trained on: {'; '.join(changed)}. Resuming would "
                f"train on other samples. To change a weight from here on, give it as a schedule: "
                f"{{0: old weight, {index}: new weight}}."
            )

    def _planner_at(self, position: int) -> Planner:
        return Planner(self._readings, self._phases, self._settings, self._connect, self.save(position))

    def _planner_before(self, index: int, position: int, connect: Callable[[], Exchange]) -> Planner:
        """A new planner from which an index can be reached, when the loader is at a position."""
        ahead = 0 < self._settings.skips.reached(position) <= index
        planner = Planner(self._readings, self._phases, self._settings, connect, self.save(position) if ahead else None)
        for rounds, current in zip(planner.rounds, self._planner.rounds, strict=True):
            rounds.bad_units = [*current.bad_units]
        return planner

    def _use(self, planner: Planner) -> None:
        self.stop()
        self._planner, self._planned_to, self._before_planning = planner, 0, None


def _reading(name: str, data: Any, settings: Settings, source_count: int) -> Reading:
    """A mix divides its lanes and its buffer evenly, because the weights may change."""
    stream = open_stream(data)
    lanes = min(max(settings.lanes // source_count, 1), stream.units)
    round_rows = max(settings.shuffle_buffer // source_count, lanes)
    stream = stream.for_loader(settings, name, round_rows)
    return Reading(
        stream,
        name,
        settings.seed,
        settings.shuffle,
        lanes,
        round_rows=round_rows,
        read_retries=settings.read_retries,
        skip_bad_units=settings.skip_bad_units,
        pack=packing_of(stream, settings.pack),
    )


def _shares(weights: Weights) -> str:
    listed = (f"{100 * share:.6g}%" + f" from position {start}" * bool(start) for start, share in weights.latest)
    return ", then ".join(listed) or "no share"


def _replay(planner: Planner, index: int, show_progress: bool) -> None:
    """Read up to an index and keep nothing before it."""
    start = planner.anchor
    with tqdm(
        desc="samestep: replaying", total=index - start, unit=" samples", delay=2, disable=not show_progress
    ) as bar:
        while planner.anchor < index:
            target = min(planner.anchor + _REPLAY_STRIDE, index)
            bar.update(target - planner.anchor)
            planner.plan(target, [(target, target + 1)])
