"""The feed of indexed data: the order is arithmetic, so each rank fetches its own rows."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from samestep.errors import DataError, SamestepError
from samestep.feeds.feed import ONLY_SOURCE, Feed, Origin, Sample
from samestep.order.arrays import Ints
from samestep.order.dealing import Dealer, LastStep
from samestep.order.keys import indexed_order, key
from samestep.rows import Rows
from samestep.rows.collate import AfterCollate, collate
from samestep.rows.nested import pin
from samestep.runtime.faults import read_error, retrying
from samestep.runtime.progress import Stalled, Watchdog, tick
from samestep.runtime.seeding import borrowed_generators, seed_generators, seeded_call
from samestep.runtime.settings import Settings
from samestep.runtime.workers import in_workers
from samestep.sources import Indexed
from samestep.sources.fingerprint import Recogniser
from samestep.state.envelope import require_same
from samestep.state.loader import SourceState

_FIRST_CHUNK_SAMPLES, _CHUNK_SAMPLES = 256, 8192


class IndexedFeed(Feed):
    samples_per_pass: int

    def __init__(self, source: Indexed, settings: Settings) -> None:
        self._source, self._settings = source, settings
        self.samples_per_pass = len(source)
        self._recogniser = Recogniser(source, ONLY_SOURCE, settings)
        self._running: Generator[Any, None, None] | None = None
        self._last: LastStep | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_running": None}

    @property
    def borrows_generators(self) -> bool:
        return not self._settings.num_workers and (self._settings.has_own_collate_fn or not self._source.pure)

    def pass_bounds(self, pass_index: int, start: int, stop: int) -> tuple[int, int]:
        return self.samples_per_pass, self._settings.skips.position((pass_index + 1) * self.samples_per_pass)

    def progress(self, position: int) -> dict[str, dict[str, float]]:
        index = self._settings.skips.reached(position)
        return {ONLY_SOURCE: {"samples": index, "passes": index / self.samples_per_pass}}

    def begin_step(self, dealer: Dealer, start: int, first: int, stop: int, last: LastStep | None) -> Iterator[Any]:
        if self._running is None or last != self._last:
            self.stop()
            self._running, self._last = self._batches(self._tasks(dealer, first, last)), last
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

    def _tasks(self, dealer: Dealer, first: int, last: LastStep | None) -> Iterator[tuple[Ints, Ints]]:
        """Each batch's indices in the order, and its rows in the data set."""
        samples = _FIRST_CHUNK_SAMPLES
        while last is None or first < last.stop:
            stop = first + max(1, samples // dealer.micro_batch_size) * dealer.total
            stop = min(stop, last.stop) if last else stop
            indices = self._settings.skips.indices(dealer.positions(first, stop, last, np.array([dealer.rank]))[:, 0])
            yield from zip(indices, self._rows_at(indices.ravel()).reshape(indices.shape), strict=True)
            first, samples = stop, _CHUNK_SAMPLES

    def _batches(self, tasks: Iterator[tuple[Ints, Ints]]) -> Generator[Any, None, None]:
        settings, fetcher = self._settings, _Fetcher(self._source, self._settings)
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
                    raise DataError(
                        f"The loader has read nothing for {settings.timeout:g} s, in the rows "
                        f"{task[1].tolist()!s:.200}. Check the storage and the transforms, or raise `timeout`."
                    ) from None
                yield pin(batch) if settings.pin_memory else batch


class _Fetcher:
    """The part of the feed that runs in workers. It seeds the global generators wherever user code may draw."""

    def __init__(self, source: Indexed, settings: Settings) -> None:
        self._source, self._settings = source, settings

    def batch(self, task: tuple[Ints, Ints]) -> Any:
        (indices, rows), collate_fn = task, self._settings.collate_fn
        if collate_fn is None or isinstance(collate_fn, AfterCollate):
            batch = self._read(self._source.batch, rows, None) if self._source.pure else collate(self.fetch(*task))
            batch = self._settings.labelled(batch)
            return batch if collate_fn is None else collate_fn.finish(batch)
        fetched = self.fetch(indices, rows)
        seed = key(self._settings.seed, "collate", int(indices[0]))
        return seeded_call(seed, partial(self._settings.collate, collate_fn), _as_list(self._source, fetched))

    def fetch(self, indices: Ints, rows: Ints) -> Rows:
        source = self._source
        if source.pure:
            return self._read(source.fetch, rows, None)
        with borrowed_generators():
            if source.fetch_one is None:
                return self._read(source.fetch, rows, int(indices[0]))
            pairs = zip(rows.tolist(), indices.tolist(), strict=True)
            return [self._read(source.fetch_one, row, index) for row, index in pairs]

    def _read(self, read: Callable[[Any], Any], rows: Any, index: int | None) -> Any:
        """`read(rows)`, seeded for an index of the order if one is given."""

        def attempt() -> Any:
            tick()
            if index is not None:
                seed_generators(key(self._settings.seed, "sample", index))
            return read(rows)

        try:
            return retrying(attempt, self._settings.read_retries)
        except SamestepError:
            raise
        except Exception as error:
            place = f"row {rows}" if isinstance(rows, int) else f"the rows {rows.tolist()!s:.200}"
            remedy = "Repair the data set; the last checkpoint still resumes."
            raise read_error(f"{place} of the data set", error, remedy) from None


def _as_list(source: Indexed, rows: Rows) -> list[Any]:
    return source.to_rows(rows) if isinstance(rows, pa.Table) else rows
