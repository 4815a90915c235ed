"""Runs a hand-written stream in workers, as its DataLoader would, and takes their shares in turn."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from torch.utils.data import Dataset

from samestep.errors import DataError
from samestep.foreign.adapters import LoaderParts
from samestep.foreign.fetching import from_one_worker
from samestep.runtime.progress import tick
from samestep.sources.trips import WorkerInfo, pose_as


class Role(NamedTuple):
    """What a worker is told about itself. With 0 `workers` it is told that it is no worker."""

    number: int
    workers: int
    own_seed: bool = False
    """Workers draw equal numbers, so that a stream can shuffle and then take its share, unless this is set."""


class Item(NamedTuple):
    """One turn of a worker: the rows of a batch, or the batch itself."""

    value: Any
    digest: str
    asked: frozenset[str]
    """What the stream had asked about its worker by then."""
    role: Role


@dataclass
class Workplace:
    """What the function that reads a share knows about the worker that it runs in."""

    role: Role
    info: WorkerInfo
    init_fn: Callable[[int], None] | None = None

    def set_up(self) -> None:
        """Call the DataLoader's `worker_init_fn`, if this worker has not done so yet."""
        init_fn, self.init_fn = self.init_fn, None
        if init_fn:
            init_fn(self.role.number)

    @property
    def asked(self) -> frozenset[str]:
        return frozenset(self.info.asked)

    def is_one_of_many(self) -> bool:
        return self.role.workers > 1 and bool(self.info.asked)


Read: TypeAlias = Callable[[Workplace, Any], Iterator[list[Item]]]
"""A worker's items for a request, several at a time. Each list is one message."""


class _Share:
    """One worker's items in one pass."""

    def __init__(self, messages: Iterator[list[Item]], asked: set[str]) -> None:
        self._messages, self._asked_by_all = messages, asked
        self._waiting: deque[Item] = deque()
        self.asked: frozenset[str] = frozenset()

    def peek(self) -> Item | None:
        while not self._waiting or self._waiting[0].value is None:
            if self._waiting:
                self._note(self._waiting.popleft())
            elif message := next(self._messages, None):
                tick()
                self._waiting.extend(message)
            else:
                return None
        return self._waiting[0]

    def take(self) -> Item | None:
        return self._note(self._waiting.popleft()) if self.peek() else None

    def _note(self, item: Item) -> Item:
        self.asked = item.asked
        self._asked_by_all |= item.asked
        return item


class Workers:
    """The workers of one DataLoader. Unless they are persistent, each pass has new ones."""

    def __init__(self, parts: LoaderParts, read: Read, **options: Any) -> None:
        self._parts, self._read, self._options = parts, read, options
        self.persistent = bool(parts.worker_options.get("persistent_workers"))
        self.has_init_fn = parts.worker_options.get("worker_init_fn") is not None
        self.asked: set[str] = set()
        """What the stream has asked about its worker in any pass."""
        self.roles: list[Role] = []
        """The workers that take turns in the latest pass."""
        self.running: dict[Role, _Worker] = {}
        self._init_fn_may_split = self.has_init_fn
        self._unfinished: object = None

    def items(
        self, count: int, seed: int, request: Callable[[Role], Any], roles: Sequence[Role] = (), begun: bool = False
    ) -> Generator[Item, None, None]:
        """The items of one pass, in the order of a DataLoader with `count` workers.

        `request` gives the argument for a worker's `read`. To go on inside a pass, say that it has `begun`, and
        give the `roles` if several workers took turns.
        """

        def start(role: Role) -> _Share:
            if role not in self.running:
                self.running[role] = _Worker(self._parts, _Server(self._parts, self._read, role), self._options)
            return _Share(self.running[role].messages(seed, request(role)), self.asked)

        if self._unfinished:
            self.close()
        self.roles, self._unfinished = list(roles) or [Role(0, count)], (this_pass := object())
        try:
            shares = list(map(start, self.roles))
            if not roles:
                shares = yield from self._alone(shares[0], count, start, begun)
            yield from _in_turns(shares)
            if self.persistent:
                self._unfinished = None
        finally:
            if self._unfinished is this_pass:
                self.close()

    def close(self) -> None:
        self._unfinished = None
        while self.running:
            self.running.popitem()[1].close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"running": {}, "_unfinished": None}

    def _alone(
        self, first: _Share, count: int, start: Callable[[Role], _Share], begun: bool
    ) -> Generator[Item, None, list[_Share]]:
        """The first worker's items until the stream turns out to split itself by worker. Returns who goes on.

        A stream that does not would come once from each worker, so only the first reads it.
        """
        while True:
            if item := first.take():
                yield item
            may_split = first.asked or (self._init_fn_may_split and not begun)
            if count > 1 and may_split and (others := self._others(count, None if begun else item, first, start)):
                return [*others, first]
            if not item:
                # A state may have been saved with one reader. A stream that goes by the id alone gave it one share.
                is_partial = count < 2 and self.asked == {"id"}
                return self._others(self._parts.num_workers, None, first, start) if is_partial else []
            begun = True

    def _others(self, count: int, opening: Item | None, first: _Share, start: Callable[[Role], _Share]) -> list[_Share]:
        """All workers but the first, whose `opening` item shows whether they only repeat it."""
        others: list[_Share] = []
        for number in range(1, count):
            share = start(role := Role(number, count))
            if opening and (head := share.peek()) and head.digest == opening.digest:
                self.running.pop(role).close()
                if not (first.asked or others):
                    self._init_fn_may_split = False
                    break
                share = start(role := Role(number, count, own_seed=True))
            self.roles.append(role)
            others.append(share)
        return others


def _in_turns(shares: list[_Share]) -> Iterator[Item]:
    waiting = deque(shares)
    while waiting:
        share = waiting.popleft()
        if item := share.take():
            yield item
            waiting.append(share)


class _Worker:
    """One process, which serves one pass after another."""

    def __init__(self, parts: LoaderParts, server: "_Server", options: dict[str, Any]) -> None:
        self._task: list[Any] = [(0, 0, None)]
        tasks = _repeated(self._task)
        self._results = from_one_worker(parts, server, 0, sampler=tasks, worker_init_fn=None, **options)

    def messages(self, seed: int, request: Any) -> Iterator[list[Item]]:
        serial = self._task[0][0] + 1
        self._task[0] = serial, seed, request
        for answered, message, is_last in self._results:
            if answered == serial:  # The others answer tasks that were sent ahead in the pass before.
                yield message
                if is_last:
                    return
        raise DataError("The stream's workers were stopped during a pass. Iterate the loader again.")

    def close(self) -> None:
        self._results.close()


def _repeated(latest: list[Any]) -> Iterator[Any]:
    while True:
        yield latest[0]


class _Server(Dataset[Any]):
    """A worker's side. A task with a new serial number starts a pass, and each task gets its next message."""

    def __init__(self, parts: LoaderParts, read: Read, role: Role) -> None:
        init_fn = parts.worker_options.get("worker_init_fn") if role.workers else None
        self._place = Workplace(role, WorkerInfo(role.number, role.workers, 0, parts.dataset), init_fn)
        self._read, self._serial = read, 0
        self._messages: Iterator[list[Item]] = iter(())

    def __getitem__(self, task: tuple[int, int, Any]) -> tuple[int, list[Item], bool]:
        (serial, seed, request), place = task, self._place
        if serial != self._serial:
            place.info.seed = (seed >> 2) + place.role.number
            pose_as(place.info if place.role.workers else None)
            self._serial, self._messages = serial, self._read(place, request)
        message = next(self._messages, None)
        return serial, message or [Item(None, "", place.asked, place.role)], message is None
