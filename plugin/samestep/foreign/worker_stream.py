"""The source for a DataLoader's hand-written stream, which runs in that DataLoader's workers."""

import pickle
from collections.abc import Generator, Iterator
from itertools import count, islice
from typing import Any, Self

from samestep.errors import StateError
from samestep.foreign.adapters import LoaderParts
from samestep.foreign.share_reader import ShareReader, WorkerTurn
from samestep.foreign.shares import StreamWorkers
from samestep.rows.digest import digest
from samestep.rows.wire import dumps
from samestep.sources.iterables import IterableStream
from samestep.sources.passes import OpenPass, Seeds
from samestep.sources.snapshots import snapshot
from samestep.state.prepared import MAX_WORKERS

_MESSAGES_AHEAD, _ROWS_PER_MESSAGE = 8, 1024
_WORKERS, _TURN = "workers", "rows per turn"


class WorkerStream(IterableStream):
    """The order of a stream that splits itself by worker depends on their count and on the batch size.

    So the identity of such a stream holds both, and a resume goes on with the saved ones.
    """

    def __init__(self, parts: LoaderParts, rows_per_turn: int) -> None:
        self._parts, self._layout = parts, (parts.num_workers, rows_per_turn)
        super().__init__(parts.dataset)

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        if identity and self._layout[0] and (self._workers.asked or self._workers.init_fn):
            identity |= zip((_WORKERS, _TURN), self._layout, strict=True)
        return identity

    def matches(self, identity: dict[str, Any]) -> bool:
        found = super().matches(identity)
        # Format 1 read only the first worker's share. The other shares follow it, perhaps within the saved round.
        self.values_changed_since_format_1 = not self._layout[0] and self._workers.asked == {"id"}
        return found

    def close(self) -> None:
        super().close()
        self._workers.close()

    def stop_workers(self) -> None:
        """A pass that runs in this process stays open, since its stream may be readable only once."""
        if self._in_workers:
            self.close()

    @property
    def _in_workers(self) -> bool:
        return bool(self._layout[0] or self._parts.num_workers)

    def _read_as(self, identity: dict[str, Any]) -> Self:
        layout = identity.get(_WORKERS, 0), identity.get(_TURN, self._layout[1])
        if not all(type(number) is int for number in layout) or not (0 <= layout[0] <= MAX_WORKERS and layout[1] > 0):
            raise StateError(f"The state is damaged: it has {layout[0]!r:.40} workers. Use another checkpoint.")
        other = super()._read_as(identity)
        if layout != self._layout:
            other = other._with(_layout=layout)
            other._workers.asked |= self._workers.asked
        return other

    def _forget(self) -> None:
        super()._forget()
        reader = _RowReader(self._parts, self._seeds, self._layout[1])
        self._workers = StreamWorkers(self._parts, reader, pin_memory=False, prefetch_factor=_MESSAGES_AHEAD)

    def _look(self) -> Any:
        # Forked workers share the offsets of open files with this process, and move them as they read ahead.
        return snapshot(self._data) if self._in_workers else super()._look()

    def _open(self, pass_index: int) -> OpenPass:
        # Workers catch up on earlier passes themselves.
        return self._history.open(pass_index, self._begin_in_workers) if self._in_workers else super()._open(pass_index)

    def _begin_in_workers(self, index: int) -> OpenPass:
        return _PassInWorkers(index, self._workers.turns(self._layout[0], self._seeds.at(index), lambda _: index))


class _PassInWorkers(OpenPass):
    def __init__(self, index: int, turns: Generator[WorkerTurn, None, None]) -> None:
        super().__init__(index)
        self._turns, self._rows = turns, iter(list[Any]())

    def close(self) -> None:
        super().close()
        self._turns.close()

    def _read(self, rows: list[Any], count: int) -> None:
        wanted = len(rows) + count
        rows.extend(islice(self._rows, count))
        while len(rows) < wanted and (turn := next(self._turns, None)):
            more, draws = pickle.loads(turn.value)
            self._rows, self.draws = iter(more), self.draws or draws
            rows.extend(islice(self._rows, wanted - len(rows)))


class _RowReader(ShareReader):
    """Reads one worker's rows, in turns of `size`."""

    def __init__(self, parts: LoaderParts, seeds: Seeds, size: int) -> None:
        super().__init__(parts, seeds)
        self._size = size

    def read(self, pass_index: int) -> Iterator[list[WorkerTurn]]:
        size, current = self._size, (yield from self._open(pass_index))
        most_turns = max(_ROWS_PER_MESSAGE // (size * max(self._role.workers, 1)), 1)
        for number in count():
            # Messages start small and then double, since only one rank reads beyond the first rows.
            turns = min(2 ** min(max(number - _MESSAGES_AHEAD, 0), 10), most_turns)
            if not (rows := current.take(turns * size)):
                return
            # As bytes, because torch would spend a file descriptor on every tensor.
            parts = (rows[start : start + size] for start in range(0, len(rows), size))
            yield [WorkerTurn(dumps((part, current.draws)), digest(part), self._role) for part in parts]
