"""The feed of indexed data: the order is arithmetic, so each rank fetches its own rows."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from samestep.errors import SamestepError
from samestep.feeds.feed import ONLY_SOURCE, Feed, NextStep, Origin, Sample
from samestep.feeds.finishing import finish
from samestep.order.arrays import Ints
from samestep.order.keys import indexed_order, key
from samestep.order.steps import MicroStep
from samestep.rows import Rows
from samestep.rows.collate import collate
from samestep.rows.nested import pin
from samestep.runtime.faults import read_error, retrying
from samestep.runtime.progress import Stalled, Watchdog, stall_error, tick
from samestep.runtime.seeding import borrowing_call, seed_generators
from samestep.runtime.settings import Settings
from samestep.runtime.workers import in_workers
from samestep.sources import Indexed
from samestep.sources.fingerprint import Recogniser
from samestep.state.envelope import require_same
from samestep.state.loader import SourceState

_PLANNED_SAMPLES = 8192
"""About how many samples are planned at once, over all ranks."""


class IndexedFeed(Feed):
    samples_per_pass: int

    def __init__(self, source: Indexed, settings: Settings) -> None:
        self._source, self._settings = source, settings
        self.samples_per_pass = len(source)
        self._recogniser = Recogniser(source, ONLY_SOURCE, settings)
        self._running: Generator[Any, None, None] | None = None
        self._ending: object = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_running": None}

    def borrows_generators(self, own_collate_fn: bool) -> bool:
        return not self._settings.num_workers and (own_collate_fn or not self._source.pure)

    def pass_bounds(self, pass_index: int, start: int, stop: int) -> tuple[int, int]:
        return self.samples_per_pass, self._settings.skips.position((pass_index + 1) * self.samples_per_pass)

    def progress(self, position: int) -> dict[str, dict[str, float]]:
        index = self._settings.skips.reached(position)
        return {ONLY_SOURCE: {"samples": index, "passes": index / self.samples_per_pass}}

    def begin_step(self, step: NextStep, settings: Settings) -> Iterator[tuple[MicroStep, Any]]:
        if self._running is None or step.ending != self._ending:
            self.stop()
            self._running, self._ending = self._batches(step, settings), step.ending
        return self._running

    def stop(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.close()

    def save(self, position: int) -> list[SourceState]:
        index = self._settings.skips.reached(position)
        passes = index / self.samples_per_pass
        return [SourceState(name=ONLY_SOURCE, data=self._recogniser.fingerprint, samples=index, passes=passes)]

    def restore(self, position: int, sources: list[SourceState]) -> None:
        require_same("data", {"the list of sources": [s.name for s in sources]}, {"the list of sources": [ONLY_SOURCE]})
        self._recogniser.require(sources[0].data)

    def samples(self, start: int, stop: int, position: int) -> list[Sample]:
        indices = np.arange(start, stop)
        rows = self._rows_at(indices)
        values = _as_list(self._source, _Fetcher(self._source, self._settings).fetch(indices, rows))
        return [
            Sample(index, value, [Origin(ONLY_SOURCE, "", row)])
            for index, row, value in zip(indices.tolist(), rows.tolist(), values, strict=True)
        ]

    def _rows_at(self, indices: Ints) -> Ints:
        return indexed_order(indices, self.samples_per_pass, self._settings.seed if self._settings.shuffle else None)

    def _batches(self, step: NextStep, settings: Settings) -> Generator[tuple[MicroStep, Any], None, None]:
        micro_steps: deque[MicroStep] = deque()  # Those that the workers are ahead by.
        with closing(_fetched(_Fetcher(self._source, settings), self._tasks(step, settings, micro_steps))) as batches:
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


def _fetched(fetcher: "_Fetcher", tasks: Iterator[tuple[Ints, Ints]]) -> Generator[Any, None, None]:
    settings = fetcher.settings
    if settings.num_workers:
        yield from in_workers(
            fetcher.batch, tasks, settings.num_workers, pin_memory=settings.pin_memory, timeout=settings.timeout
        )
        return
    with closing(Watchdog(settings.timeout)) as watchdog:
        for task in tasks:
            try:
                batch = watchdog.call(partial(fetcher.batch, task))
            except Stalled:
                raise stall_error("The loader", settings.timeout, f"the rows {task[1].tolist()!s:.200}") from None
            yield pin(batch) if settings.pin_memory else batch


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
