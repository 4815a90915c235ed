"""What a worker does to read its share of a hand-written stream, whether it sends rows or whole batches."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self

from samestep.foreign.adapters import LoaderParts
from samestep.runtime.seeding import seeded_call
from samestep.runtime.torch_internals import WorkerInfo, set_worker_info
from samestep.sources.passes import History, LocalPass, Seeds


class Role(NamedTuple):
    """What a worker is told about itself. With 0 `workers` it is told that it is no worker."""

    number: int
    workers: int
    own_seed: bool = False
    """Workers draw equal numbers, so that a stream can shuffle and then take its share, unless this is set."""


class WorkerTurn(NamedTuple):
    """What a worker gives when it is its turn: the rows of a batch, or the batch itself."""

    value: Any
    digest: str
    role: Role


type Message = tuple[list[WorkerTurn] | None, set[str]]
"""Some turns, or None after the last, and what the stream has asked about its worker so far."""


class ShareReader(ABC):
    """Each worker process has a copy from `for_worker`. The original reads in the training process, if at all."""

    _worker_info: WorkerInfo
    _messages: Iterator[list[WorkerTurn]]

    def __init__(self, parts: LoaderParts, seeds: Seeds, *, rewinds: bool = False) -> None:
        self._stream, self._seeds, self._role = parts.dataset, seeds, Role(0, 1)
        self._history = History[LocalPass](parts.dataset, rewinds)
        self._persistent = self._keeps_history = parts.persistent_workers
        self._init_fn: Callable[[int], None] | None = None

    @abstractmethod
    def read(self, request: Any) -> Iterator[list[WorkerTurn]]:
        """The turns of a pass, one list per message. An empty list shows progress."""

    def for_worker(self, role: Role, init_fn: Callable[[int], None] | None) -> Self:
        worker = copy.copy(self)
        worker._role, worker._init_fn = role, init_fn if role.workers else None
        worker._seeds = replace(self._seeds, worker=role.number if role.own_seed else 0)
        worker._worker_info = WorkerInfo(role.number, role.workers, self._stream)
        return worker

    def answer(self, task: tuple[int, int, Any]) -> Message:
        """A worker's next message. Task number 0 starts a pass."""
        number, seed, request = task
        if not number:
            self._worker_info.seed = (seed >> 2) + self._role.number
            set_worker_info(self._worker_info if self._role.workers else None)
            self._messages = self.read(request)
        return next(self._messages, None), set(self._worker_info.asked)

    def _open(self, pass_index: int, row: int = 0) -> Generator[list[WorkerTurn], None, LocalPass]:
        """Read up to a row of a pass, and return the pass. Yields empty messages meanwhile."""
        if self._keeps_history:
            yield from ([] for _ in self._history.catch_up(pass_index, self._begin))
        current = self._history.open(pass_index, self._begin)
        yield from ([] for _ in current.skip_to(row))
        return current

    def _begin(self, pass_index: int) -> LocalPass:
        return self._new_pass(pass_index, self._init_worker)

    def _new_pass(self, pass_index: int, set_up: Callable[[], None], first_row: int = 0) -> LocalPass:
        if self._persistent and pass_index:
            seeded_call(self._seeds.at(0), self._init_worker)  # In an unbroken run, pass 0 would have done it.
        return LocalPass(self._stream, pass_index, self._seeds, set_up, first_row)

    def _init_worker(self) -> None:
        """Call the DataLoader's `worker_init_fn`, if this worker has not done so yet."""
        init_fn, self._init_fn = self._init_fn, None
        if init_fn:
            init_fn(self._role.number)
