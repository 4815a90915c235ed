"""Runs a hand-written stream in workers, as its DataLoader would, and takes their shares in turn."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import count, repeat
from typing import Any

from samestep.foreign.adapters import LoaderParts
from samestep.foreign.fetching import worker_pool
from samestep.foreign.share_reader import Message, Role, ShareReader, WorkerTurn
from samestep.runtime.progress import tick
from samestep.runtime.workers import WorkerPool


class _Share:
    """One worker's turns in one pass."""

    def __init__(self, messages: Iterator[Message], asked_by_all: set[str]) -> None:
        self._messages, self._asked_by_all = messages, asked_by_all
        self._waiting: deque[WorkerTurn] = deque()
        self._has_ended = self.has_asked = False

    def peek(self) -> WorkerTurn | None:
        while not (self._waiting or self._has_ended):
            turns, asked = next(self._messages)
            tick()
            self._waiting.extend(turns or ())
            self._has_ended, self.has_asked = turns is None, bool(asked)
            self._asked_by_all |= asked
        return self._waiting[0] if self._waiting else None

    def take(self) -> WorkerTurn | None:
        return self._waiting.popleft() if self.peek() else None


type _Start = Callable[..., _Share]


class StreamWorkers:
    """The workers of one DataLoader. Unless they are persistent, each pass has new ones."""

    def __init__(self, parts: LoaderParts, reader: ShareReader, **options: Any) -> None:
        self._parts, self._reader = parts, reader
        self._options = {"num_workers": 1, "persistent_workers": True, "worker_init_fn": None, **options}
        self.init_fn = parts.worker_options.get("worker_init_fn")
        self.asked: set[str] = set()
        """What the stream has asked about its worker in any pass."""
        self.roles: list[Role] = []
        """The workers that take turns in the latest pass."""
        self._running: dict[Role, WorkerPool] = {}
        self._unfinished: object = None

    def turns(
        self, workers: int, seed: int, request: Callable[[Role], Any], roles: Sequence[Role] = (), begun: bool = False
    ) -> Generator[WorkerTurn, None, None]:
        """The turns of one pass, in the order of a DataLoader with so many `workers`.

        `request` gives the argument for a worker's `read`. To go on inside a pass, say that it has `begun`, and
        give the `roles` if several workers took turns.
        """

        def start(role: Role, at_place_of: Role | None = None) -> _Share:
            if role not in self._running:
                worker = self._reader.for_worker(role, self.init_fn)
                self._running[role] = worker_pool(self._parts, worker.answer, **self._options)
            tasks = zip(count(), repeat(seed), repeat(request(at_place_of or role)))
            return _Share(self._running[role].map(tasks), self.asked)

        if self._unfinished:
            self.close()
        self.roles, self._unfinished = list(roles) or [Role(0, workers)], (this_pass := object())
        try:
            waiting = deque(map(start, self.roles))
            if not roles:
                waiting = deque((yield from self._first_alone(waiting[0], start, begun)))
            while waiting:
                if turn := (share := waiting.popleft()).take():
                    yield turn
                    waiting.append(share)
            if self._parts.persistent_workers:
                self._unfinished = None
        finally:
            if self._unfinished is this_pass:
                self.close()

    def close(self) -> None:
        self._unfinished = None
        while self._running:
            self._running.popitem()[1].close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_running": {}, "_unfinished": None}

    def _first_alone(self, first: _Share, start: _Start, begun: bool) -> Generator[WorkerTurn, None, list[_Share]]:
        """The first worker's turns, until the stream shows that it splits itself by worker. Returns who goes on.

        A stream that does not split itself would come once from each worker, so only the first one's rows count.
        """
        workers = self.roles[0].workers
        others = [Role(number, workers) for number in range(1, workers)]
        turn = first.take()
        # worker_init_fn may have split the stream. To find out, the other workers' rows are compared with these.
        place = self.roles[0] if begun else None
        readers_along = [start(role, place) for role in others if self.init_fn and not first.has_asked]
        while not (others and first.has_asked) and all(_are_equal(turn, each.peek()) for each in readers_along):
            if not turn:
                # Format 1 ran one worker. If the stream picks its rows by the id alone, the other shares come now.
                is_partial = not others and self.asked == {"id"}
                count = self._parts.num_workers if is_partial else 0
                return [self._join(Role(number, count), start) for number in range(1, count)]
            yield turn
            for each in readers_along:
                each.take()
            turn, begun = first.take(), True
        if readers_along and not begun:
            shares, self.roles = readers_along, self.roles + others
        else:
            for role in others if readers_along else ():
                self._running.pop(role).close()  # It has passed over rows that were its own, so it starts again.
            shares = [self._join(role, start, None if begun else turn) for role in others]
        if turn:
            yield turn
        return [*shares, first]

    def _join(self, role: Role, start: _Start, opening: WorkerTurn | None = None) -> _Share:
        """Let a worker take turns. If it begins with the first worker's `opening`, it gets a seed of its own."""
        seeded = role._replace(own_seed=True)
        share = start(role := seeded if seeded in self._running else role)
        if opening and role != seeded and _are_equal(opening, share.peek()):
            self._running.pop(role).close()
            share = start(role := seeded)
        self.roles.append(role)
        return share


def _are_equal(one: WorkerTurn | None, other: WorkerTurn | None) -> bool:
    return (one and one.digest) == (other and other.digest)
