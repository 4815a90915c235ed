"""How ranks find each other through torch.distributed's store, to make a gloo group of their own."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from samestep.order.keys import key
from samestep.runtime.torch_internals import PrefixStore, ProcessGroupGloo, Store, default_store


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

    def group(self) -> Any:
        """The group, once all ranks have come. Unlike `new_group`, it needs no call from the ranks outside it."""
        self._store = PrefixStore(f"{self._number()}/gloo", self._store)
        return ProcessGroupGloo(self, self._rank, self._size, timedelta(seconds=self._timeout))

    def call_off(self) -> None:
        """Make `group` give up. Any thread may call this."""
        self._deadline = 0.0

    def set(self, name: str, value: Any) -> None:
        self._store.set(name, value)

    def get(self, name: str) -> bytes:
        self.wait([name])
        return self._store.get(name)

    def wait(self, names: list[str], timeout: timedelta | None = None) -> None:
        self._until(lambda: self._store.check(names))

    def _number(self) -> int:
        """A number that the ranks agree on and that no earlier group had, since torchrun's store outlives a restart."""
        store, number = self._store, 0
        if self._rank == 0:
            number = store.add("meetings", 1)
            self.wait([f"{number}/here/{other}" for other in range(1, self._size)])
            store.set(f"{number}/open", "1")
            return number
        is_new: dict[int, bool] = {}

        def admitted() -> bool:
            nonlocal number
            number = store.add("meetings", 0)
            if number not in is_new:
                is_new[number] = store.add(f"{number}/here/{self._rank}", 1) == 1
            return is_new[number] and store.check([f"{number}/open"])

        self._until(admitted)
        return number

    def _until(self, happened: Callable[[], bool]) -> None:
        started = time.monotonic()
        while not happened():
            if (now := time.monotonic()) > self._deadline:
                raise RuntimeError("Not all ranks have arrived.")
            time.sleep(min(0.002 + self._size / 10_000 + (now - started) / 50, 0.5))
