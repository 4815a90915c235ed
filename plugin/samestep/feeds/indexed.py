"""The feed of indexed data: the order is arithmetic, so each rank fetches its own rows."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from samestep.errors import DataError, SamestepError
from samestep.feeds.feed import ONLY_SOURCE, SAME_LOADER, Feed, NextStep, Origin, Sample
from samestep.feeds.finishing import finish
from samestep.feeds.indexed_passes import checked, first_pass, pass_at, revised_pass, rows_at
from samestep.feeds.regrouping import Share, plain_batches, regrouped, work_of
from samestep.order.arrays import Ints, offsets_of
from samestep.order.keys import key
from samestep.order.steps import MicroStep, Work
from samestep.rows import Rows
from samestep.rows.collate import collate
from samestep.rows.nested import pin
from samestep.rows.tables import concat
from samestep.rows.tokens import measure
from samestep.runtime.exchange import Exchange, LocalExchange, require_agreement
from samestep.runtime.faults import read_error, retrying
from samestep.runtime.progress import Stalled, Watchdog, stall_error, tick
from samestep.runtime.seeding import borrowing_call, seed_generators
from samestep.runtime.settings import Settings
from samestep.runtime.workers import in_one_worker, in_workers
from samestep.sources import Indexed, Source
from samestep.sources.fingerprint import Recogniser
from samestep.sources.held_rows import holding_out
from samestep.state.loader import IndexedPass, LoaderState, Revision, SourceState

_PLANNED_SAMPLES = 8192
"""About how many samples are planned at once, over all ranks."""


class IndexedFeed(Feed):
    samples_per_pass: int

    def __init__(self, source: Indexed, settings: Settings, connect: Callable[[], Exchange]) -> None:
        source = holding_out(source, settings.holdout_of(ONLY_SOURCE))
        self._source, self._settings, self._connect = source, settings, connect
        self.samples_per_pass = len(source)
        self._recogniser = Recogniser(source, ONLY_SOURCE, settings)
        self._seed = settings.seed if settings.shuffle else None
        self._revised: IndexedPass | None = None
        self._running: Generator[Any, None, None] | None = None
        self._ending: object = None
        self._agreement: dict[str, Any] = {}
        self._measures = False
        """True once the ranks have asked for a step's work. It is then measured as the rows are fetched."""

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_running": None}

    def borrows_generators(self, own_collate_fn: bool) -> bool:
        if self._settings.num_workers:
            return own_collate_fn and (self._measures or bool(self._settings.balance))
        return own_collate_fn or not self._source.pure

    def held_out(self) -> dict[str, Source]:
        return {} if (rows := self._source.held_out()) is None else {ONLY_SOURCE: rows}

    def start(self, agreement: dict[str, Any], position: int) -> None:
        self._agreement = agreement | {"rows": self.samples_per_pass}

    def pass_bounds(self, pass_index: int, start: int, stop: int) -> tuple[int, int]:
        first, count = self._first_pass, self.samples_per_pass
        return count, self._settings.skips.position(first.end + (pass_index - first.pass_index) * count)

    def progress(self, position: int) -> dict[str, dict[str, float]]:
        index = self._settings.skips.reached(position)
        return {ONLY_SOURCE: {"samples": index, "passes": self._passes(index)}}

    def begin_step(self, step: NextStep, settings: Settings) -> Iterator[tuple[MicroStep, Any]]:
        whole_steps = settings.balance or step.rest or self._measures
        ending = (step.ending, step.sizes) if whole_steps else step.ending
        if self._running is None or ending != self._ending:
            self.stop()
            self._running = self._steps(step, settings) if whole_steps else self._batches(step, settings)
            self._ending = ending
        running: Iterator[Any] = self._running
        return next(running) if whole_steps else running

    def measure(self, step: NextStep, together: bool) -> Work | None:
        source, settings = self._source, self._settings
        exchange = self._connect() if together else LocalExchange()
        fetch = _Fetcher(source, settings).share
        if not together:
            # One rank reads the whole step here, so it must be cheap, and a first row tells whether it is of use.
            if not source.pure or not self._holds_tokens:
                return None
            task = self._task([np.arange(step.start, step.end_of(1))])
            return work_of(fetch(task), step, exchange, required=False)
        task = self._task(plain_batches(step, exchange.size == 1))
        in_worker = settings.num_workers and not source.pure
        share = in_one_worker(partial(fetch, task), settings.timeout) if in_worker else fetch(task)
        work, self._measures = work_of(share, step, exchange, required=False), True
        return work

    def stop(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.close()

    def save(self, position: int) -> list[SourceState]:
        index = self._settings.skips.reached(position)
        data, passes = self._recogniser.fingerprint, self._passes(index)
        return [SourceState(name=ONLY_SOURCE, data=data, samples=index, passes=passes, indexed=self._revised)]

    def differences(self, position: int, sources: list[SourceState], latest: Revision | None) -> list[str]:
        if (names := [source.name for source in sources]) != [ONLY_SOURCE] or sources[0].data is None:
            return [f"sources: the list of sources was {names!r:.300} and is now {[ONLY_SOURCE]}"]
        return self._recogniser.differences(sources[0].data)

    def restore(self, position: int, sources: list[SourceState], latest: Revision | None) -> None:
        self._revised = checked(sources[0], self.samples_per_pass)

    def revise(self, saved: LoaderState) -> Revision:
        self._revised, notes = revised_pass(saved, self._recogniser, self.samples_per_pass, self._seed)
        return Revision(position=saved.position, samples={ONLY_SOURCE: saved.sources[0].samples}, changes=notes)

    def seek(self, position: int, current: int) -> None:
        if position:
            self._rows_at(np.array([self._settings.skips.reached(position)]))
        else:
            self._revised = None

    def samples(self, start: int, stop: int, position: int) -> list[Sample]:
        indices = np.arange(start, stop)
        rows = self._rows_at(indices)
        values = _as_list(self._source, _Fetcher(self._source, self._settings).fetch(indices, rows))
        return [
            Sample(index, value, [Origin(ONLY_SOURCE, "", row)])
            for index, row, value in zip(indices.tolist(), self._source.stored_rows(rows).tolist(), values, strict=True)
        ]

    def _rows_at(self, indices: Ints) -> Ints:
        return rows_at(indices, self._first_pass)

    @property
    def _first_pass(self) -> IndexedPass:
        """The earliest pass that is known."""
        return self._revised or first_pass(self.samples_per_pass, self._seed)

    def _passes(self, index: int) -> float:
        if self._revised is None:
            return index / self.samples_per_pass
        current = pass_at(self._revised, index)
        return current.pass_index + (index - current.start) / (current.end - current.start)

    @cached_property
    def _holds_tokens(self) -> bool:
        share = _Fetcher(self._source, self._settings).share(
            self._task([np.array([self._settings.skips.position(self._first_pass.start)])])
        )
        return isinstance(share, Share) and not isinstance(share.measures, DataError)

    def _task(self, batches: list[Ints]) -> "_ShareTask":
        positions = np.concatenate([np.zeros(0, np.int64), *batches])
        indices = self._settings.skips.indices(positions)
        return _ShareTask(indices, self._rows_at(indices), positions, list(map(len, batches)))

    def _steps(self, step: NextStep, settings: Settings) -> Generator[Iterator[tuple[MicroStep, Any]], None, None]:
        """The batches of each step, up to the end of the epoch. The workers fetch whole steps ahead."""
        exchange = self._connect()
        require_agreement(exchange.all_gather(self._agreement), SAME_LOADER)
        tasks = (self._task(plain_batches(each, exchange.size == 1)) for each in _from(step))
        fetch = _Fetcher(self._source, settings).share
        with closing(_fetched(fetch, tasks, settings, pin_memory=False)) as shares:
            for each, share in zip(_from(step), shares, strict=False):
                yield regrouped(share, each, self._source, exchange, settings)

    def _batches(self, step: NextStep, settings: Settings) -> Generator[tuple[MicroStep, Any], None, None]:
        micro_steps: deque[MicroStep] = deque()  # Those that the workers are ahead by.
        fetch, tasks = _Fetcher(self._source, settings).batch, self._tasks(step, settings, micro_steps)
        with closing(_fetched(fetch, tasks, settings, settings.pin_memory)) as batches:
            for batch in batches:
                yield micro_steps.popleft(), batch

    def _tasks(self, step: NextStep, settings: Settings, micro_steps: deque[MicroStep]) -> Iterator[tuple[Ints, Ints]]:
        """Each batch's indices in the order and its rows in the data set, up to the end of the epoch."""
        while step.start < (end := step.end_of(max(_PLANNED_SAMPLES // step.sizes.step, 1))):
            plan = settings.deal(step.start, end, step.sizes).after(step.done)
            indices = settings.skips.indices(plan.of_ranks(slice(step.rank, step.rank + 1)))
            rows = self._rows_at(indices)
            micro_steps += plan.micro_steps(step.rank)
            yield from ((indices[batch], rows[batch]) for batch in plan.batches(step.rank))
            step = step._replace(start=end, done=0)


class _ShareTask(NamedTuple):
    indices: Ints
    rows: Ints
    positions: Ints
    batch_sizes: list[int]


def _from(step: NextStep) -> Iterator[NextStep]:
    """This step and those after it in the epoch. The rest of a step stands alone."""
    while step.start < (end := step.end_of(1)):
        yield step
        step = step._replace(start=end, done=0)


def _fetched(
    fetch: Callable[[Any], Any], tasks: Iterator[Any], settings: Settings, pin_memory: bool
) -> Generator[Any, None, None]:
    """`map(fetch, tasks)`. A task's second field holds its rows in the data set."""
    if settings.num_workers:
        yield from in_workers(fetch, tasks, settings.num_workers, pin_memory=pin_memory, timeout=settings.timeout)
        return
    with closing(Watchdog(settings.timeout)) as watchdog:
        for task in tasks:
            try:
                batch = watchdog.call(partial(fetch, task))
            except Stalled:
                raise stall_error("The loader", settings.timeout, f"the rows {task[1].tolist()!s:.200}") from None
            yield pin(batch) if pin_memory else batch


class _Fetcher:
    """The part of the feed that runs in workers. It seeds the global generators wherever user code may draw."""

    def __init__(self, source: Indexed, settings: Settings) -> None:
        self._source, self.settings = source, settings

    def batch(self, task: tuple[Ints, Ints]) -> Any:
        source, (indices, rows) = self._source, task
        return finish(
            self.settings,
            int(indices[0]),
            lambda: self._read(source.batch, rows, None) if source.pure else collate(self.fetch(indices, rows)),
            lambda: _as_list(source, self.fetch(indices, rows)),
        )

    def share(self, task: _ShareTask) -> Share | SamestepError:
        """Errors are returned, so that all ranks can raise them."""
        borders = offsets_of(task.batch_sizes).tolist()
        try:
            rows = concat([self.fetch(task.indices[a:b], task.rows[a:b]) for a, b in pairwise(borders)])
        except SamestepError as error:
            return error
        try:
            measures = measure(rows, np.arange(len(rows))) if len(rows) else np.zeros((0, 4), np.int64)
        except DataError as error:
            return Share(task.positions, rows, error)
        return Share(task.positions, rows, measures)

    def fetch(self, indices: Ints, rows: Ints) -> Rows:
        source = self._source
        if source.pure:
            return self._read(source.fetch, rows, None)
        if source.fetch_one is None:
            return borrowing_call(self._read, source.fetch, rows, int(indices[0]))
        fetch_one, pairs = source.fetch_one, zip(rows.tolist(), indices.tolist(), strict=True)
        return borrowing_call(lambda: [self._read(fetch_one, row, index) for row, index in pairs])

    def _read(self, read: Callable[[Any], Any], rows: Any, index: int | None) -> Any:
        """`read(rows)`, seeded for an index of the order if one is given."""

        def attempt() -> Any:
            tick()
            if index is not None:
                seed_generators(key(self.settings.seed, "sample", index))
            return read(rows)

        try:
            return retrying(attempt, self.settings.read_retries)
        except SamestepError:
            raise
        except Exception as error:
            place = f"row {rows}" if isinstance(rows, int) else f"the rows {rows.tolist()!s:.200}"
            remedy = "Repair the data set; the last checkpoint still resumes."
            raise read_error(f"{place} of the data set", error, remedy) from None


def _as_list(source: Indexed, rows: Rows) -> list[Any]:
    return source.to_rows(rows) if isinstance(rows, pa.Table) else rows
