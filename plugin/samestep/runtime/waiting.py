"""Lets ranks that hold no loader wait through a long resume, where NCCL's watchdog does not see them."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from samestep.errors import TopologyError
from samestep.runtime.meeting import Meeting
from samestep.runtime.topology import default_timeout


@contextmanager
def all_ranks_waiting() -> Iterator[None]:
    """All ranks of the job enter this block. They leave it together, however long some of them take."""
    barrier, done = _Barrier(), threading.Event()
    threading.Thread(target=barrier.report_until, args=(done,), daemon=True).start()
    try:
        yield
    finally:
        done.set()
    try:
        barrier.agree("")
    except RuntimeError as error:
        raise TopologyError(
            f"A rank has died or failed while the data was being resumed. Look for its error. Cause: {error}"
        ) from error


class _Barrier(Meeting):
    """It gives up only when no rank has been inside the block for the whole timeout."""

    def __init__(self) -> None:
        super().__init__(tuple(range(dist.get_world_size())), dist.get_rank(), "all ranks", default_timeout())
        self._reports = 0

    def report_until(self, done: threading.Event) -> None:
        while not done.wait(min(self._timeout / 4, 10.0)):
            self._store.add("busy", 1)

    def _is_late(self) -> bool:
        if super()._is_late() and (reports := self._store.add("busy", 0)) != self._reports:
            self._reports, self._deadline = reports, time.monotonic() + self._timeout
        return super()._is_late()
