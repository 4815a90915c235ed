"""Every use of torch's private names."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore as PrefixStore
from torch._C._distributed_c10d import ProcessGroupGloo as ProcessGroupGloo
from torch._C._distributed_c10d import Store as Store
from torch.distributed.distributed_c10d import _get_default_store, _world
from torch.utils.data._utils import worker


class NotReady(Exception):
    """The workers have not given their next result yet."""


@dataclass
class WorkerInfo:
    """Stands in for torch's worker info, and notes whether a stream asks which worker it is in, or of how many."""

    number: int
    count: int
    dataset: Any
    seed: int = 0
    asked: set[str] = field(default_factory=set)
    rng = None
    worker_method = "multiprocessing"

    @property
    def id(self) -> int:
        self.asked.add("id")
        return self.number

    @property
    def num_workers(self) -> int:
        self.asked.add("num_workers")
        return self.count


def set_worker_info(info: WorkerInfo | None) -> None:
    """Set what `get_worker_info()` returns in this process."""
    worker._worker_info = info  # type: ignore[assignment]


def default_store() -> Store:
    """The store of the default process group."""
    return _get_default_store()


def collectives_so_far() -> int:
    """How many collectives this rank has begun on the default process group. 0 if its backend does not count them."""
    world: Any = dist.group.WORLD
    try:
        return int(world._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def collective_timeout() -> float:
    """The seconds after which the default process group gives up a collective, on the most impatient backend."""
    world: Any = dist.group.WORLD
    options: list[Any] = [getattr(world._get_backend(device), "options", None) for device in world._device_types]
    return min((each._timeout.total_seconds() for each in options if hasattr(each, "_timeout")), default=math.inf)


def group_of(members: tuple[int, ...], device: torch.device) -> Any:
    """The oldest process group that has exactly these ranks and a backend for the device, if any."""
    group: Any
    for group, ranks in _world.pg_group_ranks.items():
        if tuple(ranks) == members and any(each.type == device.type for each in group._device_types):
            return group
    return None


def shared_bytes(count: int) -> torch.Tensor:
    """A tensor that is made in shared memory. `share_memory_()` would copy it there."""
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(count))


def processes_of(iterator: Any) -> list[BaseProcess]:
    """The workers of a DataLoader's iterator."""
    return list(iterator._workers)


def next_within(iterator: Any, seconds: float, default: Any) -> Any:
    """`next(iterator, default)`, or `NotReady` after so many seconds. The iterator can then be asked again."""
    own, iterator._timeout = iterator._timeout, seconds
    try:
        return next(iterator, default)
    except RuntimeError as error:
        if str(error).startswith("DataLoader timed out"):
            raise NotReady from None
        raise
    finally:
        iterator._timeout = own


def stop_workers(iterator: Any) -> None:
    iterator._shutdown_workers()


@contextmanager
def deaths_raised_here(iterator: Any) -> Iterator[None]:
    """torch raises a worker's death from a signal handler, wherever the program is. This confines that to the block."""
    if not iterator._worker_pids_set:
        torch._C._set_worker_pids(id(iterator), tuple(process.pid for process in iterator._workers))
        iterator._worker_pids_set = True
    try:
        yield
    finally:
        if iterator._worker_pids_set:
            torch._C._remove_worker_pids(id(iterator))
            iterator._worker_pids_set = False
