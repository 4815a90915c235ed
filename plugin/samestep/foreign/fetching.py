"""Turns a sampler's yields into batches, here or in torch's workers, as the user's DataLoader would."""

import os
import signal
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, TypeAlias

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from samestep.errors import DataError
from samestep.foreign.adapters import LoaderParts
from samestep.order.keys import key
from samestep.rows.digest import digest
from samestep.rows.nested import pin
from samestep.runtime.progress import Stalled, Watchdog
from samestep.runtime.seeding import borrowed_generators, seed_generators, seeded_call
from samestep.runtime.workers import results_of, tie_to_parent, unchanged

Task: TypeAlias = tuple[Any, int, int]
"""One yield of the sampler, the seed for its transforms, and its pass."""


class Fetcher:
    """Fetches batches in order."""

    def __init__(self, parts: LoaderParts, seed: int) -> None:
        self._parts, self._seed = parts, seed
        self._reader = _Reader(parts, seed)
        self._tasks = _Tasks()
        self._loader: DataLoader[Any] | None = None
        self.set_epoch = self._reader.set_epoch

    def fetch(self, tasks: Iterable[Task]) -> Iterator[Any]:
        """The batch of each task."""
        return self._fetch_in_workers(tasks) if self._parts.num_workers else self._fetch_here(tasks)

    def row_digest(self, indices: Any, times: int) -> str | None:
        """A digest of the first row of a yield. None if it cannot be read, or is not the same so many times."""
        probe = _Probe(self._reader, [indices[0]] if self._parts.batched else indices, key(self._seed, "row"))
        try:
            if not self._parts.num_workers:
                return probe[times]
            # Not here: a file that the data set opens at its first row would be shared by all workers forked later.
            (found,) = from_one_worker(self._parts, probe, self._seed, sampler=[times])
            return None if found is None else str(found)
        except Exception:
            return None  # The error comes again, in its place, on the rank that gets this batch.

    def close(self) -> None:
        """Stop persistent workers."""
        self._loader, self._tasks.current = None, ()

    def _fetch_here(self, tasks: Iterable[Task]) -> Iterator[Any]:
        reader, pinned = self._reader, pins(self._parts)
        timeout = self._parts.worker_options["timeout"]
        with closing(Watchdog(timeout)) as watchdog:
            for indices, seed, pass_index in tasks:
                if pass_index != reader.epoch:
                    reader.set_epoch(pass_index)
                try:
                    batch = watchdog.call(partial(seeded_call, seed, reader.read, indices))
                except Stalled:
                    raise stalled(timeout) from None
                yield pin(batch) if pinned else batch

    def _fetch_in_workers(self, tasks: Iterable[Task]) -> Iterator[Any]:
        self._tasks.current = tasks
        if self._loader is None:
            self._loader = _worker_loader(self._parts, self._reader, self._seed, sampler=self._tasks)
        try:
            yield from results_of(self._loader)
        except Exception:
            self.close()
            raise


def from_one_worker(parts: LoaderParts, reader: Dataset[Any], seed: int, **options: Any) -> Generator[Any, None, None]:
    """The items of `reader`, from a worker that ends with them."""
    return results_of(_worker_loader(parts, reader, seed, num_workers=1, persistent_workers=False, **options))


def stalled(timeout: float) -> DataError:
    return DataError(
        f"The data set has given nothing for {timeout:g} s. Check the storage and the transforms, or raise `timeout`."
    )


def pins(parts: LoaderParts) -> bool:
    """Whether batches go into pinned memory."""
    return parts.pin_memory and torch.accelerator.is_available()


def _worker_loader(parts: LoaderParts, reader: Dataset[Any], seed: int, **overrides: Any) -> DataLoader[Any]:
    """A DataLoader with the user's worker settings, whose items are whole batches from `reader`."""
    options = {"num_workers": parts.num_workers, **parts.worker_options, **overrides}
    options["worker_init_fn"] = partial(_start_worker, os.getpid(), parts.dataset, options.get("worker_init_fn"))
    return DataLoader(
        reader,
        batch_size=None,
        collate_fn=unchanged,
        pin_memory=pins(parts),
        generator=torch.Generator().manual_seed(seed),
        **options,
    )


class _Reader(Dataset[Any]):
    def __init__(self, parts: LoaderParts, seed: int) -> None:
        # Not the sampler: workers have no use for it, and it may not be picklable.
        self._dataset, self._batched, self._collate, self._seed = parts.dataset, parts.batched, parts.collate_fn, seed
        self._takes_batches = bool(getattr(parts.dataset, "__getitems__", None))
        self.epoch: int | None = None

    def set_epoch(self, pass_index: int) -> None:
        if self.epoch != pass_index and hasattr(self._dataset, "set_epoch"):
            with borrowed_generators():
                seed_generators(key(self._seed, "data", pass_index))
                self._dataset.set_epoch(pass_index)
        self.epoch = pass_index

    def rows(self, indices: Any) -> Any:
        dataset = self._dataset
        if not self._batched:
            return dataset[indices]
        return dataset.__getitems__(indices) if self._takes_batches else [dataset[i] for i in indices]

    def read(self, indices: Any) -> Any:
        return self._collate(self.rows(indices))

    def __getitem__(self, task: Task) -> Any:
        indices, seed, pass_index = task
        self.set_epoch(pass_index)
        seed_generators(seed)
        return self.read(indices)


class _Tasks:
    """A DataLoader's sampler is fixed, and persistent workers must serve one pass after another."""

    current: Iterable[Task] = ()

    def __iter__(self) -> Iterator[Task]:
        return iter(self.current)


class _Probe(Dataset[str | None]):
    """Item n is the result of `Fetcher.row_digest` for n reads, under generators that are equal on all ranks."""

    def __init__(self, reader: _Reader, indices: Any, seed: int) -> None:
        self._reader, self._indices, self._seed = reader, indices, seed

    def __getitem__(self, times: int) -> str | None:
        first = self._digest()
        return first if all(self._digest() == first for _ in range(times - 1)) else None

    def _digest(self) -> str:
        with borrowed_generators():
            seed_generators(self._seed)
            return digest([self._reader.rows(self._indices)])


def _start_worker(parent: int, dataset: Any, own_init: Callable[[int], None] | None, worker_id: int) -> None:
    tie_to_parent(parent)
    signal.signal(
        signal.SIGINT, signal.SIG_IGN
    )  # After Ctrl-C the loop may go on. If not, the parent ends its workers.
    # User code looks for its own data set in the worker info, which torch has made read-only.
    object.__setattr__(get_worker_info(), "dataset", dataset)
    if own_init:
        own_init(worker_id)
