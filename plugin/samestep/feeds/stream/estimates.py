"""The size of a whole pass over a source, from a sample of it.

The stored bytes lie on a line, which is cut into equal strata. A spot in each tells the rows and tokens per byte there
(spots.py). While the spots disagree too much, there is another try with four times as many. Nothing depends on the
seed, the ranks or the clock.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from samestep.errors import ConfigError, DataError, SamestepError
from samestep.feeds.stream.held_runs import only_held
from samestep.feeds.stream.holdout import held_runs
from samestep.feeds.stream.reading import Reading
from samestep.feeds.stream.spots import MOST_WORK, Spot, Spots
from samestep.feeds.stream.tallies import Tallier, Tally
from samestep.order import packing
from samestep.order.arrays import offsets_of
from samestep.order.keys import key, permutation
from samestep.runtime.exchange import Exchange
from samestep.runtime.faults import read_error, retrying
from samestep.runtime.progress import Stalled, Watchdog, listening, stall_error
from samestep.runtime.seeding import borrowing_call
from samestep.runtime.workers import in_one_worker, in_workers
from samestep.sources import Visit

_FIGURES = "rows", "tokens", "truncated", "left_out"
_LEAST_POINTS, _FIRST_POINTS, _FIRST_LINE_POINTS, _MOST_POINTS = 8, 64, 256, 4096
_WANTED_MARGIN, _LEAST_MARGIN, _SMALL_HOLDOUT = 0.02, 0.01, 0.001
_TOKENIZED_BYTES, _WORK_FOR_MORE, _OPENED_BYTES = 2 << 20, 160 << 20, 4 << 30
_SMALL_STORED_BYTES, _SMALL_TEXT_WORK, _SMALL_WORK = 256 << 10, 4 << 20, 64 << 20
_WINDOW_BYTES, _MOST_WINDOW_BYTES, _EXTENT_BYTES = 32 << 10, 2 << 20, 16 << 20
_ROUNDS = 8

_Task = tuple[int, Callable[[], Any]]
"""A unit, and what to read of it."""
_Run = Callable[[Reading, list[_Task]], list[Any]]


class Size(NamedTuple):
    """One whole pass, after filters, transforms, truncation and packing."""

    samples: float
    tokens: float | None
    """None if the rows hold no token ids."""
    rows: float
    truncated: float = 0
    left_out: float = 0
    """The examples that packing shortens, and those that it leaves out. `rows` is without the latter."""
    margin: float = 0
    """Two standard errors of `samples` and `tokens`, as a share of them. 0 if everything was counted."""
    unseen: float = 0
    """The share of the bytes that no sample can reach, far into files that are read from the front.

    They are taken to be like the starts of those files, and `margin` does not cover that.
    """


def estimate(readings: list[Reading], exchange: Exchange, share: float | None = None) -> list[Size]:
    """Each source's size. All ranks call it together, share the reading, and get the same numbers or error.

    best_fit pads more in the smaller rounds of a source with a small `share` of the mix. By default all have the same.
    """

    def size_of(reading: Reading) -> Size:
        sizer = _Sizer(reading, partial(_among_ranks, exchange), exchange, share)
        return sizer.without_holdout(_estimate(sizer))

    # At a revision each rank is here on its own.
    return [size_of(each) if exchange.size > 1 else each.once("the size", partial(size_of, each)) for each in readings]


def count(readings: list[Reading], processes: int, share: float | None = None) -> list[Size]:
    """Each source's size, from all its rows."""
    sizers = (_Sizer(reading, partial(_in_processes, processes), None, share) for reading in readings)
    return [sizer.without_holdout(sizer.counted(math.inf)) for sizer in sizers]


def _estimate(sizer: "_Sizer") -> Size:
    layout, total = sizer.reading.layout, int(sizer.sizes.sum())
    has_bytes = any(file.size for file in layout.files or ())
    if not sizer.is_indexed and (total <= _SMALL_STORED_BYTES if has_bytes else len(sizer.sizes) <= _FIRST_POINTS):
        return sizer.counted(MOST_WORK)
    points, window, quota = sizer.first_points, _WINDOW_BYTES, _TOKENIZED_BYTES
    while True:
        spots = sizer.spots(points, window, quota / points)
        size = _from_spots(sizer, spots, total)
        if sizer.is_indexed and size.tokens is None and size.margin <= _LEAST_MARGIN and size.rows == _short(total):
            return Size(total, None, total)
        work = total * math.fsum(spot.tally.work / spot.span for spot in spots) / points
        if work <= (_SMALL_TEXT_WORK if sizer.tokenizes else _SMALL_WORK):
            return sizer.counted(math.inf)
        spent = sum({id(spot.tally): spot.tally.work for spot in spots}.values())
        hits = sum(spot.tally.stored > 0 or not spot.is_traced for spot in spots)
        if 2 * hits < points and window < _MOST_WINDOW_BYTES:  # The rows are longer than the windows.
            window = min(2 * window * points // max(hits, 1), _MOST_WINDOW_BYTES)
            continue
        if size.margin <= _WANTED_MARGIN or spent > _WORK_FOR_MORE or points >= _MOST_POINTS:
            return size
        points, quota = 4 * points, 2 * quota


class _Sizer:
    def __init__(self, reading: Reading, run: _Run, exchange: Exchange | None, share: float | None) -> None:
        self._run, self.share = run, share or 1 / reading.source_count
        settings = reading.settings.model_copy(update={"seed": 0, "shuffle": True})
        opening = [(0, partial(self._open, reading.under(reading.name, settings, reading.source_count)))]
        error = _attempt(reading, opening, exchange.still_working if exchange else lambda: None)
        if exchange:
            exchange.all_gather(error)
        elif isinstance(error, SamestepError):
            raise error

    def _open(self, reading: Reading) -> None:
        if reading.stream.endless:
            raise ConfigError(
                f"{reading.name!r} repeats for ever, so it has no size. Leave the repeating to samestep, or give the "
                "source a number as its weight."
            )
        tallier, view, layout = Tallier(reading), reading.stream.view(), reading.layout
        self.reading, self.tokenizes, self.is_indexed = reading, bool(tallier.tokenizer), bool(view and "legs" in view)
        self._spots, self.sizes = Spots(tallier, self.is_indexed), reading.sizes
        if view and self.is_indexed:
            self.sizes = np.diff(np.arange(reading.stream.units + 1) * view["legs"][0][1] // reading.stream.units)
        has_lines = layout.is_divisible(0) and isinstance(layout.borders(0), range)
        affordable = max(_OPENED_BYTES // max(layout.open_bytes(), 1), _LEAST_POINTS)
        self.first_points = min(_FIRST_LINE_POINTS if has_lines else _FIRST_POINTS, affordable)

    def spots(self, count: int, window: int, quota: float) -> list[Spot]:
        """One from each of so many strata, in their order."""
        offsets, by_unit = offsets_of(self.sizes), defaultdict[int, list[int]](list)
        for stratum in range(count):
            # A place of its own in each stratum, because files are often sorted alike.
            point = ((stratum << 64) + key(count, stratum)) * int(offsets[-1]) // count >> 64
            unit = int(offsets.searchsorted(point, side="right")) - 1
            by_unit[unit].append(point - int(offsets[unit]))
        tasks: list[_Task] = [
            (unit, partial(self._spots.around, unit, int(self.sizes[unit]), points, window, quota))
            for unit, points in by_unit.items()
        ]
        return [spot for spots in self._run(self.reading, tasks) for spot in spots]

    def counted(self, most_work: float) -> Size:
        tasks: list[_Task] = []
        for unit, size in enumerate(self.sizes.tolist()):
            is_cut = size > _EXTENT_BYTES and self.reading.layout.is_divisible(unit)
            for start, stop in pairwise([*(range(0, size, _EXTENT_BYTES) if is_cut else [0]), None]):
                tasks.append((unit, partial(self._spots.whole, Visit(unit, start or 0, stop), math.inf, most_work)))
        tallies: list[Tally] = self._run(self.reading, tasks)
        figures = [math.fsum(getattr(tally, name) for tally in tallies) for name in _FIGURES]
        return _size(self, figures, [(tally, 1) for tally in tallies])

    def without_holdout(self, size: Size) -> Size:
        reading = self.reading
        if not (reading.holdout and size.samples) or reading.stream.held_out():  # Indexed data comes without it.
            return size
        if size.margin and reading.holdout < _SMALL_HOLDOUT * size.rows:
            return size
        (held,) = self._run(reading, [(0, partial(_held_out, reading))])
        rows, tokens, *fitted = (_short(max((getattr(size, name) or 0) - getattr(held, name), 0)) for name in _FIGURES)
        samples = size.samples * tokens / size.tokens if reading.pack and size.tokens else rows
        return Size(samples, size.tokens and tokens, rows, *fitted)._replace(margin=size.margin, unseen=size.unseen)


def _held_out(reading: Reading) -> Tally:
    # This may be a worker already, which cannot start another.
    here = reading.under(reading.name, reading.settings.model_copy(update={"num_workers": 0}), reading.source_count)
    tallier = Tallier(here)
    return tallier.tally((piece for run in held_runs(here) for piece in only_held(tallier.stream, run)), math.inf, 0)


def _from_spots(sizer: _Sizer, spots: list[Spot], total: int) -> Size:
    weights = np.array([total / len(spots) / spot.span for spot in spots])
    # Windows of equal size hold rows of more or fewer bytes. The total of those is known, which corrects the others.
    stored = weights * [spot.tally.stored for spot in spots] - total / len(spots)
    stored *= np.array([spot.is_traced for spot in spots])
    spread = _covariance(stored, stored)
    is_usable = spread > 0 and _sum(stored) ** 2 < 25 * spread
    figures, margins = [], []
    for name in _FIGURES:
        values = weights * [getattr(spot.tally, name) for spot in spots]
        if is_usable:
            values -= stored * (_covariance(values, stored) / spread)
        figures.append(_short(max(_sum(values), 0)))
        margins.append(2 * math.sqrt(_covariance(values, values)) / figures[-1] if figures[-1] else 0)
    size = _size(sizer, figures, list(zip((spot.tally for spot in spots), weights.tolist(), strict=True)))
    margin = max(margins[1] if sizer.reading.pack else max(margins[:2]), _LEAST_MARGIN) if size.rows else 1.0
    unseen = math.fsum(spot.unseen for spot in spots) / len(spots)
    return size._replace(samples=_short(size.samples), margin=round(margin, 4), unseen=round(unseen, 4))


def _covariance(first: np.ndarray, second: np.ndarray) -> float:
    """That of two sums over the strata, from the differences between neighbours."""
    return _sum(np.diff(first) * np.diff(second)) / 2 * len(first) / (len(first) - 1)


def _sum(values: np.ndarray) -> float:
    """Unlike NumPy's sum, it is the same on every processor."""
    return math.fsum(values.tolist())


def _short(value: float) -> float:
    return float(f"{value:.12g}")


def _size(sizer: _Sizer, figures: list[float], weighted: list[tuple[Tally, float]]) -> Size:
    (rows, tokens, *fitted), pack = figures, sizer.reading.pack
    if pack is None:
        return Size(rows, tokens or None, rows, *fitted)
    samples = tokens / pack.seq_length
    if pack.method == "best_fit" and tokens:
        # How full the samples get shows in a few rounds of such lengths.
        lengths = np.concatenate([tally.lengths for tally, _ in weighted])
        shares = [[w * (t.rows + t.left_out) / len(t.lengths)] * len(t.lengths) for t, w in weighted if len(t.lengths)]
        ends = np.concatenate(shares).cumsum()
        count = max(min(round(ends[-1]), sizer.reading.allowance(sizer.share)[1]), 1)
        chosen = lengths[ends.searchsorted((np.arange(_ROUNDS * count) + 0.5) * ends[-1] / (_ROUNDS * count))]
        rounds = chosen[permutation(len(chosen), 0)].reshape(_ROUNDS, count)
        samples *= sum(packing.plan(pack, each, 0)[1] for each in rounds) / int(chosen.sum()) if chosen.any() else 1
    return Size(samples, tokens, rows, *fitted)


def _among_ranks(exchange: Exchange, reading: Reading, tasks: list[_Task]) -> list[Any]:
    mine, settings = tasks[exchange.rank :: exchange.size], reading.settings
    found: Sequence[Any] | SamestepError
    # User code that opens a file at first use must not run here and then share that file with forked workers.
    if settings.num_workers and not reading.stream.pure:
        try:
            found = in_one_worker(partial(_attempt, reading, mine, lambda: None), settings.timeout)
        except SamestepError as error:
            found = error
    else:
        found = _attempt(reading, mine, exchange.still_working)
    everyone = exchange.all_gather(found)
    return [everyone[number % exchange.size][number // exchange.size] for number in range(len(tasks))]


def _in_processes(processes: int, reading: Reading, tasks: list[_Task]) -> list[Any]:
    attempt, found = partial(_attempt_one, reading, tasks), []
    results = in_workers(attempt, range(len(tasks)), min(processes, len(tasks)), pin_memory=False, timeout=0)
    with closing(results):
        for result in tqdm(results, f"samestep: counting {reading.name}", len(tasks), leave=False, disable=None):
            if isinstance(result, SamestepError):
                raise result
            found += result
    return found


def _attempt_one(reading: Reading, tasks: list[_Task], number: int) -> list[Any] | SamestepError:
    return _attempt(reading, tasks[number : number + 1], lambda: None)


def _attempt(reading: Reading, tasks: Iterable[_Task], tick: Callable[[], None]) -> list[Any] | SamestepError:
    """An error is returned, for the caller to share with all ranks."""
    settings, found = reading.settings, []
    with closing(Watchdog(settings.timeout)) as watchdog:
        for unit, read in tasks:
            try:
                attempt = partial(borrowing_call, retrying, read, settings.read_retries)
                found.append(listening(tick, partial(watchdog.call, attempt)))
            except Stalled:
                return stall_error("The loader", settings.timeout, reading.stream.unit_name(unit))
            except DataError as error:
                return DataError(f"In {reading.stream.unit_name(unit)}: {error}")
            except SamestepError as error:
                return error
            except Exception as error:
                return read_error(reading.stream.unit_name(unit), error, "Remove the cause.")
    return found
