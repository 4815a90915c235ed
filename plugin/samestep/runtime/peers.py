"""A loader's connections to the other ranks of its data-parallel group."""

from collections.abc import Callable
from typing import Any

from samestep.runtime.exchange import Exchange
from samestep.runtime.lookout import Lookout
from samestep.runtime.topology import Topology


class Peers:
    """A loader shares this with its feed. Connections are made at their first use."""

    def __init__(self, topology: Topology, timeout: float) -> None:
        self.topology, self._timeout = topology, timeout
        self._exchange: Exchange | None = None
        self._lookout: Lookout | None = None
        self._finished = False
        """True from the end of an epoch until the next batch is asked for. No rank then waits for another."""

    def exchange(self) -> Exchange:
        if self._exchange is None:
            self._exchange = self.topology.connect(self._timeout)
        return self._exchange

    def together[T](self, make: Callable[[], T], position: int, channel: str | None) -> T:
        """`make()`, which makes the batch at a position. If it fails on one rank, all ranks raise.

        The ranks' loaders find each other by `channel`. It is None if `make` cannot fail on one rank alone.
        """

        def attempt() -> T:
            return self._or_hang_up(make)

        self._finished = False
        if channel is None or len(self.topology.members) < 2:
            return attempt()
        if self._lookout is None:
            self._lookout = Lookout(self.topology.connect(self._timeout, channel), channel)
        lookout = self._lookout
        return self._or_hang_up(lambda: lookout.watch(position, attempt))

    def regroup(self, topology: Topology) -> None:
        if topology != self.topology:
            self.close()
        self.topology = topology

    def leave_loop(self, ends_epoch: bool = False) -> None:
        """Frameworks that know an epoch's length take its last batch, and never ask for the one after it."""
        self._finished |= ends_epoch
        lookout, self._lookout = self._lookout, None
        if lookout:
            lookout.close(self._finished)

    def close(self) -> None:
        self.leave_loop()
        if self._exchange and self._finished:
            self._exchange.release()
        self._exchange = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_exchange": None, "_lookout": None}

    def _or_hang_up[T](self, function: Callable[[], T]) -> T:
        try:
            return function()
        except StopIteration:
            self._finished = True
            raise
        except Exception:
            if self._exchange is not None:
                self._exchange.close()  # The other ranks may be waiting for this one in a collective.
            raise
