"""Runs the rounds of all sources, together with the other ranks, until the wanted part of the order is planned."""

import math
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from samestep.errors import DataError, SamestepError
from samestep.feeds.stream.agreement import describe, require_same_data
from samestep.feeds.stream.lineup import caps_of
from samestep.feeds.stream.readers import Readers
from samestep.feeds.stream.reading import Reading
from samestep.feeds.stream.requests import Report, Request
from samestep.feeds.stream.resuming import resumed
from samestep.feeds.stream.revising import revised
from samestep.feeds.stream.rounds import Prepared, Rounds
from samestep.feeds.stream.weighting import Weighting
from samestep.order.mixing import Cap, Turns, active_at, phase_at, share_at, with_caps
from samestep.rows import Rows
from samestep.rows.tables import concat
from samestep.runtime.exchange import Exchange
from samestep.runtime.faults import read_error, retrying
from samestep.runtime.progress import Stalled, Watchdog, stall_error
from samestep.runtime.sharing import same_reads
from samestep.sources import Stream
from samestep.state.loader import Holdout, SourceState

_MIX_HORIZON = 4096


class Planner:
    """Works in indices of the order, and moves forward only."""

    def __init__(
        self,
        readings: list[Reading],
        weighting: Weighting,
        connect: Callable[[], Exchange],
        saved: list[SourceState],
        index: int,
    ) -> None:
        self._readings, self._settings, self._connect = readings, weighting.settings, connect
        self.weighting = weighting
        self._written, self._max_passes, self.caps = weighting.phases, weighting.mix.max_passes, caps_of(saved)
        self.phases = phases = with_caps(self._written, self.caps)
        self.rounds = list(map(Rounds, readings, saved))
        self.anchor = index
        """The earliest index that can still be asked for."""
        self.turns = Turns(phases, index, [source.samples for source in saved])
        lanes = (reading.lanes(share) for reading, share in zip(readings, phases[0].shares, strict=True))
        self._first_lanes = [0, *accumulate(lanes)]
        self._agreed = set(active_at(phases, index))
        """The sources that the ranks have compared. The feed does that for those with a weight at the start."""
        self._opened: set[int] = set()
        self._readers: Readers | None = None

    @property
    def standing(self) -> object:
        """Equal on all ranks as long as they plan together."""
        return [(each.next.cells, each.next.number) for each in self.rounds], sorted(self._agreed), self.phases

    @property
    def streams(self) -> dict[int, Stream]:
        """Those of the sources that have had a weight so far."""
        return {source: self._readings[source].stream for source in self._agreed}

    def plan(self, anchor: int, wanted: list[tuple[int, int]], last_pass: int | None = None) -> None:
        """Plan the `wanted` ranges, but nothing after `last_pass`. What lies before `anchor` is dropped."""
        if any(most and source not in self.caps for source, most in enumerate(self._max_passes)):
            self._plan_in_turn(anchor, wanted)
        if wanted[0][0] >= self.turns.end:
            raise self.run_dry()
        wanted = [(start, min(stop, self.turns.end)) for start, stop in wanted if start < self.turns.end]
        self.turns.forget(anchor)
        self.anchor, used = anchor, self.turns.counts(anchor)
        counts = [(self.turns.counts(start), self.turns.counts(stop)) for start, stop in wanted]
        ends = [stop + self._spare if stop > first else 0 for first, stop in zip(used, counts[-1][1], strict=True)]
        counts[-1] = counts[-1][0], ends
        self._rest_sources(used, ends)
        while True:
            needy = {}
            for source, rounds in enumerate(self.rounds):
                rounds.release(used[source])
                within = last_pass is None or rounds.next.pass_index <= last_pass
                if within and rounds.complete < ends[source] and not self._is_spent(source):
                    rounds.shrink(used[source])
                    needy[source] = [(first[source], stop[source]) for first, stop in counts]
            if not needy:
                return
            self._run_round(needy)

    def skim_round(self, source: int) -> None:
        """Plan one source's next round, and keep none of its rows."""
        self._run_round({source: []})

    def covered(self, stop: int) -> int:
        """The first index that is not planned, given that those before `stop` are."""
        return self.turns.covered(self._available(), stop, stop + _MIX_HORIZON)

    def run_dry(self) -> DataError:
        position = self._settings.skips.position(self.turns.end)
        return DataError(
            f"The data ends at position {position}: by then every source with a weight has made its max_passes. Train "
            "for fewer steps. Or raise a max_passes and resume, which prints the `revise_at` line if one is needed."
        )

    def reader(self, source: int, lane: int, size: int) -> int:
        """The rank that reads a lane. The lanes of all sources are dealt out in turn."""
        return (self._first_lanes[source] + lane) % size

    def open(self, source: int) -> list[str]:
        """Open a source and check its saved state, or carry that over a revision. Gives the revision's notes."""
        notes: list[str] = []
        if source not in self._opened:
            saved, reading = self.rounds[source].saved, self._readings[source]
            saved, notes = (
                revised(saved, reading, self._share(source)) if saved.before else (resumed(saved, reading), [])
            )
            self.stop()  # Worker processes have only the sources that were open when they started.
            self.rounds[source] = Rounds(reading, saved)
            self._opened.add(source)
        return notes

    def holdout(self, source: int) -> Holdout | None:
        """A source that a revision still waits for stays unopened, since its new plan depends on when that is made."""
        if (saved := self.rounds[source].saved).before:
            return revised(saved, self._readings[source], 1.0)[0].holdout
        self.open(source)
        return self.rounds[source].saved.holdout

    def is_used_up(self, source: int) -> bool:
        """Whether a source has given all that its `max_passes` allow, before the anchor."""
        return self._is_spent(source) and self.rounds[source].complete <= self.turns.counts(self.anchor)[source]

    def prepare(self, source: int) -> Prepared:
        """A source's next round. A new pass plan may read a little of some files."""

        def attempt() -> Prepared:
            with same_reads():
                self.open(source)
                return self.rounds[source].prepare(self._share(source))

        name, timeout = repr(self._readings[source].name), self._settings.timeout
        prepare = partial(retrying, attempt, self._settings.read_retries)
        try:
            rounds = self.rounds[source]
            if source in self._opened and (rounds.is_prepared or (rounds.next.plan and len(self.phases) == 1)):
                return prepare()
            with closing(Watchdog(timeout)) as watchdog:
                return watchdog.call(prepare)
        except Stalled:
            raise stall_error("The loader", timeout, f"the start of the files of {name}") from None
        except SamestepError:
            raise
        except Exception as error:
            raise read_error(name, error, "Remove the cause, and resume.") from None

    def stop(self) -> None:
        readers, self._readers = self._readers, None
        if readers:
            readers.close()

    @property
    def _spare(self) -> int:
        """One sample more is planned than is needed, so that a state saved at a round's border has digests too.

        Without `repeat` the search for the epoch's end looks ahead anyway, and the next pass must not be begun.
        """
        return int(self._settings.repeat)

    def _share(self, source: int) -> float:
        return share_at(self.phases, source, self.rounds[source].complete)

    def _is_spent(self, source: int) -> bool:
        return self.rounds[source].next.pass_index >= (self._max_passes[source] or math.inf)

    def _available(self) -> list[int]:
        """How many samples of each source can be taken before it must be read again."""
        return [each.complete - self._spare * (not self._is_spent(source)) for source, each in enumerate(self.rounds)]

    def _plan_in_turn(self, anchor: int, wanted: list[tuple[int, int]]) -> None:
        """Read one source at a time, as the order needs them.

        Only reading shows where a source's last pass ends, and all later turns and rounds depend on that. Going by the
        order, each is found at the same point, however far ahead this rank's batches are planned.
        """
        index, stop = self.anchor, wanted[-1][1]
        while index < min(stop, self.turns.end):
            horizon = min(stop, index + _MIX_HORIZON)
            index = self.turns.covered(self._available(), index, horizon)
            if index >= min(horizon, self.turns.end):
                continue
            source = int(self.turns.at(np.array([index]))[0][0])
            if self.rounds[source].saved.before:
                self.open(source)
            elif self._is_spent(source):
                self._cap(source, index)
            else:
                self._make_room(source, min(index, anchor), [(a, min(b, index)) for (_, a), (b, _) in pairwise(wanted)])
                self._run_round({source: [(0, 2**62)]})

    def _make_room(self, source: int, anchor: int, skipped: list[tuple[int, int]]) -> None:
        rounds, used = self.rounds[source], self.turns.counts(anchor)[source]
        rounds.release(used)
        rounds.shrink(used)
        for start, stop in skipped:
            if start < stop:
                rounds.drop_rows(self.turns.counts(start)[source], self.turns.counts(stop)[source])

    def _cap(self, source: int, index: int) -> None:
        self.caps = self.caps | {source: Cap(index, self.turns.counts(index))}
        self.phases = with_caps(self._written, self.caps)
        self.turns = self.turns.changed(self.phases, index)
        self.stop()  # What was read ahead had the old shares of the lanes and the buffer.
        for rounds in self.rounds:
            rounds.is_prepared = False

    def _rest_sources(self, used: list[int], ends: list[int]) -> None:
        """A source whose weight has become 0 gives up its rows and its open files."""
        for source, share in enumerate(phase_at(self.phases, self.anchor).shares):
            if not (share or ends[source]) and (rounds := self.rounds[source]).planned:
                self.stop()
                self.rounds[source] = Rounds(rounds.reading, rounds.snapshot(used[source])())

    def _run_round(self, needy: dict[int, list[tuple[int, int]]]) -> None:
        exchange = self._connect()
        if joining := sorted(needy.keys() - self._agreed):
            mine = describe([self._readings[source] for source in joining], exchange.size > 1)
            require_same_data(exchange.all_gather(mine))
            self._agreed.update(joining)
        held = self._read(list(needy), exchange)
        reports = held if isinstance(held, SamestepError) else {source: each for source, (each, _) in held.items()}
        everyone = exchange.all_gather(reports)
        assert not isinstance(held, SamestepError)
        for source, wanted in needy.items():
            rounds = self.rounds[source]
            by_lane = {lane: report for each in everyone for lane, report in each[source].items()}
            rounds.add(by_lane, list(held[source][0]), held[source][1], wanted)
            goes_on = (self._settings.repeat or rounds.next.number) and not self._is_spent(source)
            is_remote = self._readings[source].layout.is_remote  # Its requests begin early even where its lanes cannot.
            if self._readers and (self._readers.reads_ahead(source) or is_remote) and goes_on:
                with suppress(SamestepError):  # The round itself meets the error again, and tells the other ranks.
                    self._read_ahead(source, exchange)

    def _read_ahead(self, source: int, exchange: Exchange) -> list[Request]:
        """Start on this rank's blocks of a source's next round."""
        self.prepare(source)
        settings, rank = self._settings, exchange.rank
        if self._readers is None:
            self._readers = Readers(self._readings, settings.num_workers, settings.timeout, exchange.still_working)
        rounds = self.rounds[source]
        mine = rounds.requests(
            source, self._share(source), lambda lane: self.reader(source, lane, exchange.size) == rank
        )
        self._readers.read_ahead(mine)
        return mine

    def _read(
        self, sources: list[int], exchange: Exchange
    ) -> dict[int, tuple[dict[int, Report], Rows]] | SamestepError:
        try:
            for source in sources:
                self.prepare(source)
            requests = {source: self._read_ahead(source, exchange) for source in sources}
        except SamestepError as error:
            return error
        assert self._readers is not None
        held = {}
        for source, mine in requests.items():
            blocks = {}
            for request in mine:
                block = self._readers.read(request)
                if isinstance(block, SamestepError):
                    return block
                blocks[request.lane] = block
            try:
                rows = concat([block.rows for block in blocks.values()])
            except DataError as error:
                return DataError(f"In {self._readings[source].name!r}: {error}")
            held[source] = {lane: block.report for lane, block in blocks.items()}, rows
        return held
