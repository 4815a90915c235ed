"""What `Loader` and the result of `prepare` have in common. Framework hooks rely on this interface."""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import islice
from typing import Any, Self
from weakref import WeakSet

import torch
from torch.utils.data import get_worker_info

from samestep.checks import whole_number
from samestep.errors import ConfigError, SamestepError, TopologyError
from samestep.feeds.feed import ONLY_SOURCE
from samestep.loader.clock import Clock
from samestep.order.balancing import Balance
from samestep.order.packing import Pack
from samestep.protocols import BatchLayout
from samestep.rows.nested import join, move
from samestep.runtime.exchange import Exchange
from samestep.runtime.gathering import gather_values
from samestep.runtime.peers import Peers
from samestep.runtime.settings import Settings
from samestep.runtime.topology import Topology, checked_topology

type Batches = Generator[tuple[Any, Clock], None, None]
"""Each batch, with the clock that holds once training has it."""
type Around = Callable[["BaseLoader", Iterator[Any]], Iterator[Any]]
"""Gets a loader and a new iterator over it, and gives the iterator that the caller sees."""

around_all: ContextVar[Around | None] = ContextVar("around_all", default=None)
"""Like `BaseLoader.around`, for any loader. It is for a hook that cannot tell which loaders its framework iterates."""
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

    joins_passes = False
    """True if, with `repeat`, the next pass fills up a pass's last batch, so that none is ever short or padded."""
    collates_rows = False
    """True if samestep makes the batches from single rows, so that a hook may give it another `collate_fn`."""
    samples_per_pass: int | None = None
    """None unless samestep owns the order of indexed data."""
    device: torch.device | None = None
    """Where batches are put. None leaves them on the CPU."""
    around: Around | None = None
    """A framework hook's wrapper for each iterator over this loader."""
    length_was_asked = False
    """True once `len()` has been taken. A learning-rate schedule may have been sized from it."""
    loss_weight_was_asked = False
    """True once `loss_weight` has been read. Hooks refuse to train on balanced batches without it."""
    is_read_ahead = False
    """True while a framework trains on the batch before the latest one. `loss_weight` is then that batch's."""

    def __init__(self, settings: Settings, topology: Topology | None, grad_accum_steps: int) -> None:
        self.grad_accum_steps = whole_number("grad_accum_steps", grad_accum_steps)
        self._settings, self._clock, self._clock_before = settings, Clock(), Clock()
        self._peers = Peers(Topology.of() if topology is None else checked_topology(topology), settings.timeout)
        self._running: Batches | None = None
        self._caught_up = False
        self._waited, self._builder = 0.0, threading.get_ident()

    # Where the loader stands

    @property
    def position(self) -> int:
        """Samples handed to training so far, over all ranks."""
        return self._clock.position

    @property
    def step(self) -> int:
        """Whole optimizer steps handed out so far."""
        return self._clock.step

    @property
    def epoch(self) -> int:
        """The current epoch. With `repeat`, the number of whole passes."""
        return max(self._clock.epoch, int(self.fractional_epoch)) if self.repeat else self._clock.epoch

    @epoch.setter
    def epoch(self, value: int) -> None:
        raise ConfigError("A loader counts its epochs itself. To move it, use load_state_dict() or seek().")

    @property
    def fractional_epoch(self) -> float:
        """Passes so far, with the part of the current one if that is known."""
        return self._clock.epoch

    @property
    def ends_epoch(self) -> bool:
        """True while the latest batch is the last of its epoch."""
        return self._clock.next_epoch is not None

    @property
    def real_samples(self) -> int | None:
        """How many samples of the latest batch, over all ranks, are not padding. None if all are real."""
        return self._clock.latest.samples if self._clock.latest.real else None

    @property
    def joined_shape(self) -> tuple[int, ...] | None:
        """For hooks: the shape of the latest batch's tokens, if the layout "flat" has joined several rows in it."""
        latest = self._clock.latest
        is_joined = self._settings.layout == "flat" and (latest.own or 0) > 1
        return getattr(latest.labels, "shape", None) if is_joined else None

    @property
    def loss_weight(self) -> float:
        raise ConfigError("loss_weight needs a samestep.Loader, which sees the rows. Give it the data set itself.")

    @property
    def source_names(self) -> list[str]:
        """The names of a mix's sources. Other data is one source, named "data"."""
        return [ONLY_SOURCE]

    @property
    def sources(self) -> list[str | None]:
        raise ConfigError("`sources` needs a samestep.Loader, which sees the rows. Give it the data set itself.")

    def record_loss(self, values: torch.Tensor, *, targets: torch.Tensor | None = None) -> None:
        raise ConfigError("record_loss() needs a samestep.Loader, which sees the rows. Give it the data set itself.")

    @property
    def has_validation(self) -> bool:
        """Whether `validation` gives any loader. It reads nothing."""
        return False

    def validation(self, micro_batch_size: int | None = None) -> dict[str, Any]:
        """A `Loader` for each source that has validation data."""
        return {}

    def stats(self) -> dict[str, float]:
        """Flat figures for a monitor. `wait_seconds` is the time that this process has spent waiting for batches."""
        return {"position": self.position, "epoch": self.epoch, "wait_seconds": self._waited}

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Plain JSON from which training goes on with the next sample. It needs no other rank."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved state, or raise `StateError` and change nothing. It needs no other rank."""

    @abstractmethod
    def seek(self, position: int) -> None:
        """Go on as if `position` samples had been handed to training."""

    # Settings and sizes

    @property
    def repeat(self) -> bool:
        return self._settings.repeat

    @property
    def drop_last(self) -> bool:
        """False if an epoch's last step is padded."""
        return self._settings.drop_last

    @property
    def revise_at(self) -> int | None:
        return self._settings.revise_at

    @property
    def pack(self) -> Pack | None:
        return self._settings.pack

    @property
    def balance(self) -> Balance | None:
        return self._settings.balance

    @property
    def collate_fn(self) -> Callable[[list[Any]], Any] | None:
        return self._settings.collate_fn

    def change_settings(self, **changes: Any) -> None:
        """For hooks: go on from here with settings that are derived from the present ones."""
        if fixed := changes.keys() - {"repeat", "collate_fn", "applies_masks", "deal", "balance"}:
            raise ConfigError(f"{sorted(fixed)} cannot be changed on a loader. Build a new one.")
        self._derive(changes)

    def suit_model(self, hidden_size: int | None, default_layout: str) -> None:
        """For hooks: what `balance` and `stats()` go by, where the user has not said."""
        if (hidden_size, default_layout) != (self._settings.hidden_size, self._settings.default_layout):
            self._derive({"hidden_size": hidden_size, "default_layout": default_layout})

    def keep_steps_whole(self) -> None:  # noqa: B027
        """For a framework that cannot take padding: a sampler that does not say counts as `drop_last=True`."""

    @property
    def topology(self) -> Topology:
        return self._peers.topology

    @abstractmethod
    def batch_layout(self) -> BatchLayout:
        """The micro-batch size, split over the topology's size. Raises `BatchSizeNotFoundError` where unknown."""

    @property
    def total_batch_size(self) -> int:
        """Samples per micro-step over all ranks."""
        layout = self.batch_layout()
        return layout.batch_size * layout.sharded_over

    @property
    def global_batch_size(self) -> int:
        """Samples per optimizer step."""
        return self.total_batch_size * self.grad_accum_steps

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
        self._resize(
            None if micro_batch_size is None else whole_number("micro_batch_size", micro_batch_size),
            self.grad_accum_steps if grad_accum_steps is None else whole_number("grad_accum_steps", grad_accum_steps),
            self.topology if topology is None else checked_topology(topology),
        )

    def __len__(self) -> int:
        """This rank's batches in the current epoch. Raises `TypeError` where unknown."""
        if self.repeat:
            raise TypeError("This loader has no length: it repeats for ever. Train for a number of steps instead.")
        length, self.length_was_asked = self._length(), True
        return length

    def __bool__(self) -> bool:
        # Frameworks write `if loader:`, which would otherwise ask for a length that may be unknown.
        return True

    @cached_property
    def dataset(self) -> Any:
        """Only the DeepSpeed hook sets it. It is the first thing that Accelerate's DataLoader helpers ask for."""
        raise _NoDataset(
            "A samestep loader has no `dataset`. If the script calls skip_first_batches(), remove that call: "
            "load_state() has moved the loader already. In place of prepare_data_loader(), call accelerator.prepare()."
        )

    # Batches

    def __iter__(self) -> Iterator[Any]:
        batches = self._iterate()
        for around in filter(None, (self.around, around_all.get())):
            batches = around(self, batches)
        return batches

    def catch_up(self) -> None:
        """For hooks: make the next batch now, since that can take long after a resume. The next loop starts with it."""
        self._interrupt()
        _iterated.add(self)
        self._running = batches = self._paused_after_one()
        next(batches)
        self._caught_up = True

    def gather(self, values: Any) -> Any:
        """All ranks' values for the latest batch, in the order of the samples and without padding.

        `values` has one entry per sample: a tensor, an array or a list, or a dict or tuple of those.
        """
        if self.exchange.size != self.topology.size:
            raise TopologyError("gather() needs the other ranks' values, and a simulated topology has no other ranks.")
        own = join([values], values, self._real_entries())
        if self.topology.size == 1:
            return own
        return join(gather_values(self.exchange, self.topology.members, own), values, None)

    @property
    def exchange(self) -> Exchange:
        """The loader's channel to the other ranks. All ranks must first use it together."""
        return self._peers.exchange()

    def close(self) -> None:
        """Stop this rank's workers and drop its connections. The state stays readable."""
        self._interrupt()
        self._peers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on from the same position, with workers and connections of its own."""
        return self.__dict__ | {"_running": None, "_caught_up": False, "_clock": self._clock.after_loop()}

    def _derive(self, changes: dict[str, Any]) -> None:
        self._interrupt()
        self._use(Settings.of({name: getattr(self._settings, name) for name in Settings.model_fields} | changes))

    def _iterate(self) -> Iterator[Any]:
        if get_worker_info() is not None:
            raise SamestepError(
                "A samestep loader is being iterated inside a DataLoader worker, where every worker would yield the "
                "same batches. Iterate the loader itself, and give it num_workers."
            )
        self.topology.check()
        _iterated.add(self)
        batches = epoch_end = channel = None
        try:
            while True:
                started = time.perf_counter()
                # The position belongs to the loader: after a seek, or another iterator's turn, start again from it.
                if batches is None or batches is not self._running:
                    if epoch_end == self._clock.position:
                        return
                    if not self._caught_up:
                        self._interrupt()
                    channel, self._caught_up = self._channel(), False
                    batches = self._running = self._running or self._batches()
                self._check_thread()
                if self.ends_epoch:
                    channel = None  # No batch is left to fail, and the other ranks need not ask for one.
                try:
                    batch, clock = self._peers.together(partial(self._next, batches), self._clock.position, channel)
                except StopIteration:
                    return
                except BaseException:
                    self._interrupt()
                    self._abandon()
                    raise
                epoch_end = None if clock.next_epoch is None else clock.position
                self._waited += time.perf_counter() - started
                self._clock_before = self._clock
                self._clock = clock  # Last of all, so that a batch counts only if training gets it.
                yield batch
        finally:
            if batches is not None and batches is self._running:
                self._interrupt()

    def _paused_after_one(self) -> Batches:
        with closing(self._batches()) as batches:
            try:
                first = self._peers.together(lambda: list(islice(batches, 1)), self._clock.position, None)
                yield None, self._clock
            except BaseException:  # Also if the loader is moved before training has got this batch.
                batches.close()
                self._abandon()
                raise
            while first:
                yield first.pop()
            yield from batches

    def _next(self, batches: Batches) -> tuple[Any, Clock]:
        batch, clock = next(batches)
        return batch if self.device is None else move(batch, self.device), clock

    def _check_thread(self) -> None:
        if threading.get_ident() not in (self._builder, threading.main_thread().ident) and self._borrows_generators():
            raise SamestepError(
                "The loader is iterated in a background thread. It seeds the global random generators for your "
                "transforms and collate_fn, which would change training's random draws on the other thread. Iterate "
                "it on the thread that trains: with num_workers it reads ahead by itself. If this thread is the one "
                "that trains, build the loader on it too."
            )

    def _interrupt(self) -> None:
        """End the running `_batches()`. A live iterator starts a new one at its next batch."""
        ends_epoch = self.ends_epoch
        running, self._running, self._clock = self._running, None, self._clock.after_loop()
        self._caught_up = False
        if running is not None:
            self._peers.leave_loop(ends_epoch)
            running.close()

    # What each kind of loader supplies

    @abstractmethod
    def _batches(self) -> Batches:
        """The batches from the clock to the end of the epoch."""

    @abstractmethod
    def _abandon(self) -> None:
        """Forget all that an error or an interrupt may have left half done. The clock has not moved."""

    @abstractmethod
    def _length(self) -> int: ...

    @abstractmethod
    def _resize(self, micro_batch_size: int | None, grad_accum_steps: int, topology: Topology) -> None: ...

    @abstractmethod
    def _borrows_generators(self) -> bool:
        """Whether making a batch seeds the global random generators in this process."""

    def _channel(self) -> str | None:
        """A name by which the ranks' copies of this loader find each other. None if no rank can fail alone."""
        return type(self).__name__

    def _real_entries(self) -> int | None:
        """How many of this rank's values `gather` keeps. None keeps all."""
        real = self._clock.latest.real
        return real[self.topology.rank] if real else None

    def _use(self, settings: Settings) -> None:
        self._settings = settings
