"""The source for a DataLoader's hand-written stream, which runs in that DataLoader's workers."""

import copy
import pickle
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from itertools import count, islice
from typing import Any

from samestep.errors import StateError
from samestep.foreign.adapters import LoaderParts
from samestep.foreign.shares import Item, Workers, Workplace
from samestep.rows.digest import digest
from samestep.rows.wire import dumps
from samestep.sources.iterables import OpenPass, Reiterable
from samestep.sources.trips import LocalTrip, Seeds, Trip, snapshot

_MESSAGES_AHEAD, _ROWS_PER_MESSAGE = 8, 1024
_WORKERS, _TURN = "workers", "rows per turn"


class WorkerStream(Reiterable):
    """The order of a stream that splits itself by worker depends on their count and on the batch size.

    So the identity of such a stream holds both, and a resume goes on with the saved ones.
    """

    def __init__(self, parts: LoaderParts, rows_per_turn: int) -> None:
        self._parts, self._layout = parts, (parts.num_workers, rows_per_turn)
        super().__init__(parts.dataset)

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        if identity and self._layout[0] and (self._workers.asked or self._workers.has_init_fn):
            identity |= zip((_WORKERS, _TURN), self._layout, strict=True)
        return identity

    def matches(self, identity: dict[str, Any]) -> bool:
        layout = identity.get(_WORKERS, 0), identity.get(_TURN, self._layout[1])
        if not all(type(number) is int for number in layout) or not (0 <= layout[0] <= 1024 and layout[1] > 0):
            raise StateError(f"The state is damaged: it has {layout[0]!r:.40} workers. Use another checkpoint.")
        if layout == self._layout or not identity:
            return super().matches(identity)
        other = copy.copy(self)
        other._layout = layout
        other._forget()
        other._workers.asked |= self._workers.asked
        if found := other.matches(identity):
            self.__dict__, other.__dict__ = other.__dict__, self.__dict__
            # The other workers' rows follow the first one's, in what may be the saved round.
            self.values_changed_since_format_1 = not layout[0] and self._workers.asked == {"id"}
        other.stop_workers()
        return found

    def stop_workers(self) -> None:
        if self._in_workers:
            self.close()
            self._workers.close()

    @property
    def _in_workers(self) -> bool:
        return bool(self._layout[0] or self._parts.num_workers)

    def _forget(self) -> None:
        super()._forget()
        read = partial(_read_share, self._data, self._seeds, self._layout[1])
        self._workers = Workers(replace(self._parts, pin_memory=False), read, prefetch_factor=_MESSAGES_AHEAD)

    def _look(self) -> Any:
        # Forked workers share the offsets of open files with this process, and move them as they read ahead.
        return snapshot(self._data) if self._in_workers else super()._look()

    def _keeps_history(self) -> bool:
        return not self._in_workers or self._workers.persistent

    def _open_at(self, pass_index: int, taken: int) -> OpenPass:
        if self._in_workers and not self._workers.running:
            self._due = 0  # New workers have new copies of the stream.
        return super()._open_at(pass_index, taken)

    def _trip(self, pass_index: int) -> Trip:
        if not self._in_workers:
            return super()._trip(pass_index)
        return _WorkerTrip(self._workers.items(self._layout[0], self._seeds.at(pass_index), lambda _: pass_index))


class _WorkerTrip:
    def __init__(self, items: Generator[Item, None, None]) -> None:
        self._items, self._rows = items, iter(list[Any]())
        self.draws = self.changes = False

    def fill(self, rows: list[Any], count: int) -> None:
        wanted = len(rows) + count
        rows.extend(islice(self._rows, count))
        while len(rows) < wanted and (item := next(self._items, None)):
            turn, draws, changes = pickle.loads(item.value)
            self._rows, self.draws, self.changes = iter(turn), self.draws or draws, self.changes or changes
            rows.extend(islice(self._rows, wanted - len(rows)))

    def close(self) -> None:
        self._items.close()


def _read_share(data: Any, seeds: Seeds, size: int, place: Workplace, pass_index: int) -> Iterator[list[Item]]:
    """A worker's rows in turns of `size`. Messages start small, since only one rank reads beyond the first rows."""
    role = place.role
    trip = LocalTrip(data, seeds, pass_index, role.number * role.own_seed, place.set_up, place.is_one_of_many)
    most = max(_ROWS_PER_MESSAGE // (size * max(role.workers, 1)), 1)
    for number in count():
        turns = min(2 ** min(max(number - _MESSAGES_AHEAD, 0), 10), most)
        rows: list[Any] = []
        try:
            trip.fill(rows, turns * size)
        finally:
            # The rows before an error are sent first. As bytes, because torch spends a descriptor on every tensor.
            first, asked = "" if number else digest(rows), place.asked
            parts = (rows[start : start + size] for start in range(0, len(rows), size))
            if rows:
                yield [Item(dumps((part, trip.draws, trip.changes)), first, asked, role) for part in parts]
        if len(rows) < turns * size:
            yield [Item(dumps(([], trip.draws, trip.changes)), f"the end of {role.number}", place.asked, role)]
            return
