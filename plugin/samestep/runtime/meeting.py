"""How ranks find each other through torch.distributed's store, to make a gloo group of their own."""

import math
import os
import resource
import secrets
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from samestep.errors import TopologyError
from samestep.order.keys import key
from samestep.runtime.torch_internals import PrefixStore, ProcessGroupGloo, Store, default_store

_SPARE_DESCRIPTORS = 1024
"""Left free beside a group's connections, for the script's files, the workers and NCCL."""
_TROUBLE, _LEFT = "trouble", "left"


class CannotConnect(TopologyError):
    """All ranks have come, but they cannot reach each other."""


class Connection(NamedTuple):
    """A gloo group, under a name that is the same on all its ranks and that no other group has."""

    name: str
    group: Any
    meeting: "Meeting"
    """gloo holds this store, but does not keep its Python part alive."""


class Meeting(Store):
    """One rank's attempt to join the others. It is also the store through which gloo then passes its addresses.

    It waits by asking again and again. The store's own `wait` cannot be called off, and would keep this process's
    other threads from using the store.
    """

    def __init__(self, members: tuple[int, ...], rank: int, channel: str, timeout: float) -> None:
        super().__init__()
        self._rank, self._size, self._timeout = rank, len(members), timeout
        self._deadline = time.monotonic() + timeout
        prefix = f"samestep/{key(channel, *members):x}"  # A store's keys are too short to list the members.
        self._store = PrefixStore(prefix, default_store())

    def connect(self, spare: Connection | None) -> Connection:
        """A group, once all ranks have come: the spare one if they all have it, or else a new one.

        Unlike `new_group`, this needs no call from the ranks outside the group.
        """
        name = self.agree(spare.name if spare else "")
        if spare and spare.name == name:
            return spare
        self._store = PrefixStore(name, self._store)
        try:
            _make_room(self._size)
            group = ProcessGroupGloo(self, self._rank, self._size, timedelta(seconds=self._timeout))
        except RuntimeError as error:
            # The first rank to fail is the cause. The others fail because of it.
            trouble = self._report(f"Data-parallel rank {self._rank} on {socket.gethostname()} reports: {error}")
            if trouble == _LEFT:
                raise
            raise CannotConnect(
                "The ranks have all arrived, but cannot connect to each other. samestep talks over gloo, also in an "
                "NCCL job, and gloo uses the address that each host's name leads to. Set GLOO_SOCKET_IFNAME to the "
                f"network interface that joins the hosts, usually the one in NCCL_SOCKET_IFNAME. {trouble}"
            ) from error
        return Connection(name, group, self)

    def call_off(self) -> None:
        """Make `connect` give up. Any thread may call this."""
        self._deadline = 0.0

    def set(self, name: str, value: Any) -> None:
        self._store.set(name, value)

    def get(self, name: str) -> bytes:
        self.wait([name])
        return self._store.get(name)

    def wait(self, names: list[str], timeout: timedelta | None = None) -> None:
        try:
            self._until(lambda: self._store.check(names) or self._raise_trouble())
        except RuntimeError:
            self._report(_LEFT)
            raise

    def _raise_trouble(self) -> bool:
        if self._store.check([_TROUBLE]):
            raise RuntimeError("Another rank has given up connecting.")
        return False

    def _report(self, trouble: str) -> str:
        return self._store.compare_set(_TROUBLE, "", trouble).decode()

    def agree(self, spare: str) -> str:
        """Wait for all ranks, and return the group's name.

        Meetings are numbered, since torchrun's store outlives a restart.
        """
        store, number = self._store, 0
        if self._rank == 0:
            number = store.add("meetings", 1)
            others = [f"{number}/here/{other}" for other in range(1, self._size)]
            self._until(lambda: store.check(others))
            shared = spare and store.add(f"{number}/has/{spare}", 0) == len(others)
            store.set(f"{number}/open", name := spare if shared else secrets.token_hex(8))
            return name
        is_new: dict[int, bool] = {}

        def admitted() -> bool:
            nonlocal number
            number = store.add("meetings", 0)
            if number not in is_new:
                if spare:
                    store.add(f"{number}/has/{spare}", 1)
                is_new[number] = store.add(f"{number}/here/{self._rank}", 1) == 1
            return is_new[number] and store.check([f"{number}/open"])

        self._until(admitted)
        return store.get(f"{number}/open").decode()

    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def _until(self, happened: Callable[[], bool]) -> None:
        started = time.monotonic()
        while not happened():
            if self._is_late():
                raise RuntimeError("Not all ranks have arrived.")
            time.sleep(min(0.002 + self._size / 10_000 + (time.monotonic() - started) / 50, 0.5))


def _make_room(ranks: int) -> None:
    """Raise the soft limit on descriptors, if a connection to each rank would bring the process close to it."""
    soft, hard = (math.inf if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(resource.RLIMIT_NOFILE))
    needed = len(os.listdir("/dev/fd")) + ranks + 3  # noqa: PTH208
    if needed > hard:
        raise CannotConnect(
            f"Connecting {ranks} ranks takes this process to {needed} open files, but its hard limit is {hard}. "
            "Raise `ulimit -Hn`, under SLURM or systemd also in their settings."
        )
    if (wanted := min(needed + _SPARE_DESCRIPTORS, hard)) > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (int(wanted), resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
