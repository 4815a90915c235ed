"""Runs the rounds of all sources, together with the other ranks, until the wanted part of the order is planned."""

from collections.abc import Callable
from itertools import accumulate

from samestep.errors import DataError, SamestepError
from samestep.feeds.stream.lanes import Reading, Report, Request
from samestep.feeds.stream.readers import Readers
from samestep.feeds.stream.rounds import Rounds
from samestep.order.mixing import Phase, Turns
from samestep.rows import Rows
from samestep.rows.tables import concat
from samestep.runtime.exchange import Exchange
from samestep.runtime.settings import Settings
from samestep.state.loader import SourceState

_MIX_HORIZON = 4096


class Planner:
    """Works in indices of the order, and moves forward only."""

    def __init__(
        self,
        readings: list[Reading],
        phases: list[Phase],
        settings: Settings,
        connect: Callable[[], Exchange],
        saved: list[SourceState] | None = None,
    ) -> None:
        self._readings, self._settings, self._connect = readings, settings, connect
        self.rounds = [Rounds(reading, settings, saved[i] if saved else None) for i, reading in enumerate(readings)]
        counts = [source.samples for source in saved] if saved else [0] * len(readings)
        self.anchor = sum(counts)
        """The earliest index that can still be asked for."""
        self.turns = Turns(phases, self.anchor, counts)
        self._first_lanes = [0, *accumulate(reading.lanes for reading in readings)]
        self._readers: Readers | None = None

    def plan(self, anchor: int, wanted: list[tuple[int, int]], last_pass: int | None = None) -> None:
        """Plan the `wanted` ranges, but nothing after `last_pass`. What lies before `anchor` is dropped."""
        self.turns.forget(anchor)
        self.anchor, used = anchor, self.turns.counts(anchor)
        counts = [(self.turns.counts(start), self.turns.counts(stop)) for start, stop in wanted]
        counts[-1] = counts[-1][0], [count and count + self._spare for count in counts[-1][1]]
        while True:
            needy = {}
            for source, rounds in enumerate(self.rounds):
                rounds.release(used[source])
                within = last_pass is None or rounds.next.pass_index <= last_pass
                if within and rounds.complete < counts[-1][1][source]:
                    rounds.shrink(used[source])
                    needy[source] = [(first[source], stop[source]) for first, stop in counts]
            if not needy:
                return
            self._run_round(needy)

    def covered(self, stop: int) -> int:
        """The first index that is not planned, given that those before `stop` are."""
        return self.turns.covered([max(each.complete - self._spare, 0) for each in self.rounds], stop + _MIX_HORIZON)

    def reader(self, source: int, lane: int, size: int) -> int:
        """The rank that reads a lane. The lanes of all sources are dealt out in turn."""
        return (self._first_lanes[source] + lane) % size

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

    def _run_round(self, needy: dict[int, list[tuple[int, int]]]) -> None:
        exchange, settings = self._connect(), self._settings
        if self._readers is None:
            self._readers = Readers(self._readings, settings.num_workers, settings.timeout, exchange.still_working)
        requests = {source: self._read_ahead(source, exchange) for source in needy}
        held = self._read(requests)
        mine = held if isinstance(held, SamestepError) else {source: reports for source, (reports, _) in held.items()}
        everyone = exchange.all_gather(mine)
        assert not isinstance(held, SamestepError)
        for source, wanted in needy.items():
            rounds = self.rounds[source]
            reports = {lane: report for each in everyone for lane, report in each[source].items()}
            rounds.add(reports, list(held[source][0]), held[source][1], wanted)
            if settings.repeat or rounds.next.number:
                self._read_ahead(source, exchange)

    def _read_ahead(self, source: int, exchange: Exchange) -> list[Request]:
        """Start on this rank's blocks of a source's next round."""
        assert self._readers is not None
        requests = self.rounds[source].requests(source)
        mine = [each for each in requests if self.reader(source, each.lane, exchange.size) == exchange.rank]
        for request in mine:
            self._readers.read_ahead(request)
        return mine

    def _read(self, requests: dict[int, list[Request]]) -> dict[int, tuple[dict[int, Report], Rows]] | SamestepError:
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
