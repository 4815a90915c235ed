"""What `Loader` and the result of `prepare` have in common. Framework hooks rely on this interface."""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from functools import cached_property, partial
from typing import Any, ClassVar, Self
from weakref import WeakSet, finalize

import torch
from torch.utils.data import get_worker_info

from samestep.checks import whole_number
from samestep.errors import ConfigError, SamestepError, TopologyError
from samestep.lightning.read_ahead import follow_read_ahead
from samestep.protocols import BatchLayout
from samestep.rows.nested import join, move
from samestep.runtime.exchange import Exchange
from samestep.runtime.lookout import Lookout
from samestep.runtime.topology import Topology, checked_topology

DEFAULT_TIMEOUT = 1800.0


_iterated: "WeakSet[BaseLoader]" = WeakSet()


def _stop_all() -> None:
    for loader in list(_iterated):
        loader.close()


# An ordinary atexit handler would run only after the executors had finished all their reading ahead.
threading._register_atexit(_stop_all)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_iterated.clear)


class _NoDataset(ConfigError, AttributeError):
    """An AttributeError, so that hasattr() still answers."""


class BaseLoader(ABC):
    """One rank's batches, with a position that can be saved."""

    position = 0
    """Samples handed to training so far, over all ranks."""
    epoch = 0
    repeat = False
    ends_epoch = False
    """True while the latest batch is the last of its epoch."""
    real_samples: int | None = None
    """How many samples of the latest batch, over all ranks, are not padding. None if all are real."""
    device: torch.device | None = None
    """Where batches are put. None leaves them on the CPU."""
    around: Callable[["BaseLoader", Iterator[Any]], Iterator[Any]] | None = None
    """A framework hook's wrapper for each iterator over this loader."""
    length_was_asked = False
    """True once `len()` has been taken. A learning-rate schedule may have been sized from it."""
    any_built: ClassVar[bool] = False
    """True once this process has built a loader."""

    def __init__(self, topology: Topology | None, grad_accum_steps: int, timeout: float) -> None:
        if not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
            raise ConfigError(f"timeout must be a positive number of seconds below 1e9, but is {timeout!r}.")
        self.topology = Topology.of() if topology is None else checked_topology(topology)
        self.grad_accum_steps = whole_number("grad_accum_steps", grad_accum_steps)
        self.timeout = timeout
        self._exchange: Exchange | None = None
        self._running: Generator[Any, None, None] | None = None
        self._lookout: tuple[Topology, Lookout] | None = None
        self._waited = 0.0
        BaseLoader.any_built = True
        self._builder = threading.get_ident()
        self._before: Any = None
        """While a batch is being made, the `_counters()` from before it. `state_dict()` must save these."""

    @abstractmethod
    def batch_layout(self) -> BatchLayout:
        """The micro-batch size, split over the topology's size. Raises `BatchSizeNotFoundError` where unknown."""

    @abstractmethod
    def __len__(self) -> int:
        """This rank's batches in the current epoch. Raises `TypeError` where unknown."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Plain JSON from which training goes on with the next sample. It needs no other rank."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved state, or raise `StateError` and change nothing. It needs no other rank."""

    @abstractmethod
    def seek(self, position: int) -> None:
        """Go on as if `position` samples had been handed to training."""

    @abstractmethod
    def configure(
        self,
        *,
        micro_batch_size: int | None = None,
        grad_accum_steps: int | None = None,
        topology: Topology | None = None,
    ) -> None:
        """Change how the coming samples are dealt out. Call it between steps, on all ranks.

        A change of `grad_accum_steps` alone is cheap, and running iterators follow any change.
        """

    @abstractmethod
    def _batches(self) -> Generator[Any, None, None]:
        """The batches from the position to the end of the epoch. Counters move before a batch is yielded."""

    def _counters(self) -> Any:  # noqa: B027
        """A cheap copy of all that a batch moves, for `_roll_back`."""

    def _roll_back(self, counters: Any) -> None:  # noqa: B027
        """Undo a batch that an error or an interrupt stopped at any instant. The running `_batches()` has ended."""

    @property
    def _borrows_generators(self) -> bool:
        """Whether making a batch seeds the global random generators in this process."""
        return True

    @property
    def _lookout_channel(self) -> str | None:
        """A name by which the ranks' copies of this loader find each other. None if no rank can fail alone."""
        return type(self).__name__

    @property
    def drop_last(self) -> bool:
        """False if an epoch's last step is padded."""
        return True

    @property
    def total_batch_size(self) -> int:
        """Samples per micro-step over all ranks."""
        layout = self.batch_layout()
        return layout.batch_size * layout.sharded_over

    @property
    def global_batch_size(self) -> int:
        """Samples per optimizer step."""
        return self.total_batch_size * self.grad_accum_steps

    @cached_property
    def dataset(self) -> Any:
        """Only the DeepSpeed hook sets it. It is the first thing that Accelerate's DataLoader helpers ask for."""
        raise _NoDataset(
            "A samestep loader has no `dataset`. If the script calls skip_first_batches(), remove that call: "
            "load_state() has moved the loader already. In place of prepare_data_loader(), call accelerator.prepare()."
        )

    def __bool__(self) -> bool:
        # Frameworks write `if loader:`, which would otherwise ask for a length that may be unknown.
        return True

    def __iter__(self) -> Iterator[Any]:
        return follow_read_ahead(self, self.around(self, self._iterate()) if self.around else self._iterate())

    def _iterate(self) -> Iterator[Any]:
        if get_worker_info() is not None:
            raise SamestepError(
                "A samestep loader is being iterated inside a DataLoader worker, where every worker would yield the "
                "same batches. Iterate the loader itself, and give it num_workers."
            )
        self.topology.check()
        _iterated.add(self)
        batches = epoch_end = None
        try:
            while True:
                started = time.perf_counter()
                # The position belongs to the loader: after a seek, or another iterator's turn, start again from it.
                if batches is None or batches is not self._running:
                    if epoch_end == self.position:
                        return
                    self._interrupt()
                    batches = self._running = self._batches()
                self._check_thread()
                try:
                    self._before = self._counters()
                    batch = self._next(batches)
                    epoch_end = self.position if self.ends_epoch else None
                    self._waited += time.perf_counter() - started
                except StopIteration:
                    return
                except BaseException:
                    self._interrupt()
                    if self._before is not None:
                        self._roll_back(self._before)
                    raise
                finally:
                    self._before = None
                yield batch
        finally:
            if batches is not None and batches is self._running:
                self._interrupt()

    def _next(self, batches: Iterator[Any]) -> Any:
        if self._lookout and self._lookout[0] != self.topology:
            self._close_lookout()
        if not self._lookout and len(self.topology.members) > 1 and (channel := self._lookout_channel):
            self._lookout = self.topology, Lookout(self.topology.connect(self.timeout, channel))
            finalize(self, self._lookout[1].close)
        if not self._lookout:
            return self._fetch(batches)
        try:
            return self._lookout[1].watch(self.position, partial(self._fetch, batches))
        except SamestepError:
            self._hang_up()
            raise

    def _fetch(self, batches: Iterator[Any]) -> Any:
        try:
            batch = next(batches)
            return batch if self.device is None else move(batch, self.device)
        except StopIteration:
            raise
        except Exception:
            self._hang_up()  # The other ranks may be waiting for this one in a collective.
            raise

    def _check_thread(self) -> None:
        if threading.get_ident() not in (self._builder, threading.main_thread().ident) and self._borrows_generators:
            raise SamestepError(
                "The loader is iterated in a background thread. It seeds the global random generators for your "
                "transforms and collate_fn, which would change training's random draws on the other thread. Iterate "
                "it on the thread that trains, and set num_workers to read ahead. If this thread is the one that "
                "trains, build the loader on it too."
            )

    def gather(self, values: Any) -> Any:
        """All ranks' values for the latest batch, in the order of the samples and without padding.

        `values` has one entry per sample: a tensor, an array or a list, or a dict or tuple of those.
        """
        if self.exchange.size != self.topology.size:
            raise TopologyError("gather() needs the other ranks' values, and a simulated topology has no other ranks.")
        parts = self.exchange.all_gather(values) if self.topology.size > 1 else [values]
        return join(parts, values, self.real_samples)

    def stats(self) -> dict[str, float]:
        """Flat figures for a monitor. `wait_seconds` is the time that this process has spent waiting for batches."""
        return {"position": self.position, "epoch": self.epoch, "wait_seconds": self._waited}

    @property
    def exchange(self) -> Exchange:
        """The loader's channel to the other ranks. All ranks must first use it together."""
        if self._exchange is None:
            self._exchange = self.topology.connect(self.timeout)
        return self._exchange

    def close(self) -> None:
        """Stop this rank's workers and drop its connections. The state stays readable."""
        self._interrupt()
        self._close_lookout()
        self._exchange = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on from the same position, with workers and connections of its own."""
        return self.__dict__ | {"_exchange": None, "_running": None, "_lookout": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _hang_up(self) -> None:
        if self._exchange is not None:
            self._exchange.close()

    def _close_lookout(self) -> None:
        lookout, self._lookout = self._lookout, None
        if lookout:
            lookout[1].close()

    def _interrupt(self) -> None:
        """End the running `_batches()`. A live iterator starts a new one at its next batch."""
        running, self._running = self._running, None
        if running is not None:
            running.close()
