"""Decodes and collates a stream's batches in worker processes, ahead of training."""

import pickle
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from typing import Any

from samestep.errors import DataError
from samestep.feeds.finishing import finish_here, finish_slots
from samestep.feeds.stream.shelves import PackedShelf, RowShelf
from samestep.order.arrays import Ints
from samestep.rows.wire import dumps
from samestep.runtime.settings import Settings
from samestep.runtime.workers import in_workers
from samestep.sources import Source

_Shelf = RowShelf | PackedShelf


class Finisher:
    """Finishes a stream's batches: in workers if there are any and the work is worth it, and otherwise here."""

    def __init__(self) -> None:
        self._sources, self._count = set[int](), 0
        self._workers: _Workers | None = None
        self.steps_needed = 1
        """How many steps must be on the shelf when one begins."""

    def start(self, workers: int, streams: Mapping[int, Source], settings: Settings) -> None:
        """Call it before any reading: forked workers would keep the rows in memory, and the locks of threads."""
        self.stop()
        is_slow = settings.has_own_collate_fn or (not settings.pack and any(each.decodes for each in streams.values()))
        self._sources, self._count = set(streams), workers
        # The workers need the next step's rows. Reading does not depend on them, so that states and errors do not.
        self.steps_needed = 2 if is_slow else 1
        self._workers = _Workers(workers, streams, settings) if is_slow and workers else None

    def add_sources(self, streams: Mapping[int, Source], settings: Settings) -> None:
        """Workers know only the sources that were open when they started."""
        if streams.keys() - self._sources:
            self.start(self._count, streams, settings)

    def finish_all(
        self, shelf: _Shelf, batches: list[slice], indices: Ints, settings: Settings
    ) -> Generator[Any, None, None]:
        if self._workers:
            return self._workers.finish_all(shelf, batches, indices)
        return finish_here(shelf, batches, indices, settings)

    def stop(self) -> None:
        workers, self._workers = self._workers, None
        if workers:
            workers.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_workers": None}


class _Workers:
    """They last for a loop. A new shelf begins with the last step of the old one, whose batches are not made again.

    torch's workers get a new task for each result, and end when there is none. So between two shelves they get None.
    """

    def __init__(self, count: int, streams: Mapping[int, Source], settings: Settings) -> None:
        self._unsent: Iterator[tuple[Ints, Any]] = iter(())
        self._sent: deque[Ints | None] = deque()
        """For each result to come, the indices of its samples in the order. None if nobody wants it."""
        function, pin_memory = partial(_answer, streams, settings), settings.pin_memory
        self._results = in_workers(function, self._tasks(), count, pin_memory=pin_memory, timeout=settings.timeout)
        self._receive()  # This starts the processes.

    def finish_all(self, shelf: _Shelf, batches: list[slice], indices: Ints) -> Generator[Any, None, None]:
        begun = self._keep([indices[each] for each in batches[: len(self._sent)]])
        self._unsent = ((indices[each], _attempt(_task, shelf, each, indices)) for each in batches[begun:])
        try:
            for _ in batches:
                yield self._next_batch()
        finally:
            self._unsent = iter(())  # It holds the shelf.

    def close(self) -> None:
        self._results.close()

    def _keep(self, coming: list[Ints]) -> int:
        """Give up the begun batches that are not the first of the `coming` ones. The result is how many are kept."""
        kept = 0
        for number, indices in enumerate(list(self._sent)):
            if indices is not None and kept < len(coming) and indices.tolist() == coming[kept].tolist():
                kept += 1
            else:
                self._sent[number] = None
        return kept

    def _next_batch(self) -> Any:
        while self._sent[0] is None:
            self._receive()
        batch = self._receive()
        if isinstance(batch, _Failure):
            raise batch.error
        while self._sent[0] is None and self._sent[-1] is not None:
            self._receive()  # That sends another task, on which a worker can start during this step.
        return batch

    def _receive(self) -> Any:
        result = next(self._results)
        self._sent.popleft()
        return result

    def _tasks(self) -> Iterator[Any]:
        while True:
            indices, task = next(self._unsent, (None, None))
            self._sent.append(indices)
            yield task


class _Failure:
    """An error that waits for its batch's turn. torch would change its text, and perhaps its type."""

    def __init__(self, error: Exception) -> None:
        try:
            self.error: Exception = pickle.loads(dumps(error))
        except Exception:
            self.error = DataError(f"{type(error).__name__}: {error}")
        self.error.add_note("".join(["\nIt was first raised here:\n", *traceback.format_exception(error)]))


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return _Failure(error)


def _task(shelf: _Shelf, slots: slice, indices: Ints) -> bytes:
    """As bytes, because torch would spend a file descriptor on every tensor."""
    return dumps((int(indices[slots.start]), slots.stop - slots.start, shelf.parcels(slots.start, slots.stop)))


def _answer(streams: Mapping[int, Source], settings: Settings, task: bytes | _Failure | None) -> Any:
    return _attempt(_finished, streams, settings, task) if isinstance(task, bytes) else task


def _finished(streams: Mapping[int, Source], settings: Settings, task: bytes) -> Any:
    index, count, parcels = pickle.loads(task)
    return finish_slots(RowShelf(parcels, streams), 0, count, index, settings)
