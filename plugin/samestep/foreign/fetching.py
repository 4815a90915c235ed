"""Turns a sampler's yields into batches, here or in torch's workers, as the user's DataLoader would."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import torch

from samestep.foreign.adapters import LoaderParts
from samestep.order.keys import key
from samestep.rows.digest import digest
from samestep.rows.nested import pin
from samestep.runtime.progress import Stalled, Watchdog, stall_error
from samestep.runtime.seeding import seeded_call
from samestep.runtime.workers import WorkerPool, script_context

type Task = tuple[Any, int, int]
"""One yield of the sampler, the seed for its transforms, and its pass."""


class Fetcher:
    """Fetches batches in order."""

    def __init__(self, parts: LoaderParts, seed: int) -> None:
        self._parts, self._seed = parts, seed
        self._reader = _BatchReader(parts, seed)
        self._pool = worker_pool(parts, self._reader.read, seed=seed)
        self.set_epoch = self._reader.set_epoch

    def fetch(self, tasks: Iterable[Task]) -> Iterator[Any]:
        """The batch of each task."""
        return self._pool.map(tasks) if self._parts.num_workers else self._fetch_here(tasks)

    def row_digest(self, indices: Any, times: int) -> str | None:
        """A digest of the first row of a yield. None if it cannot be read, or is not the same so many times."""
        probe = partial(self._reader.stable_digest, [indices[0]] if self._parts.batched else indices)
        try:
            if not self._parts.num_workers:
                return probe(times)
            # In a worker, because a file that the data set opens here would be shared by all workers forked later.
            pool = worker_pool(self._parts, probe, seed=self._seed, num_workers=1, persistent_workers=False)
            (found,) = pool.map([times])
            return None if found is None else str(found)
        except Exception:
            return None  # The error comes again, in its place, on the rank that gets this batch.

    def close(self) -> None:
        """Stop persistent workers."""
        self._pool.close()

    def _fetch_here(self, tasks: Iterable[Task]) -> Iterator[Any]:
        pinned, timeout = pins(self._parts), self._parts.worker_options["timeout"]
        with closing(Watchdog(timeout)) as watchdog:
            for task in tasks:
                try:
                    batch = watchdog.call(partial(self._reader.read, task))
                except Stalled:
                    raise stall_error("The loader", timeout) from None
                yield pin(batch) if pinned else batch


def pins(parts: LoaderParts) -> bool:
    """Whether batches go into pinned memory."""
    return parts.pin_memory and torch.accelerator.is_available()


def worker_pool(parts: LoaderParts, function: Callable[[Any], Any], **overrides: Any) -> WorkerPool:
    """Workers with the settings of the user's DataLoader."""
    options = {"num_workers": parts.num_workers, "pin_memory": pins(parts), **parts.worker_options, **overrides}
    if options["num_workers"] and not options.get("multiprocessing_context"):
        options["multiprocessing_context"] = script_context()
    return WorkerPool(function, dataset=parts.dataset, **options)


class _BatchReader:
    def __init__(self, parts: LoaderParts, seed: int) -> None:
        # Not the sampler: workers have no use for it, and it may not be picklable.
        self._dataset, self._batched, self._collate, self._seed = parts.dataset, parts.batched, parts.collate_fn, seed
        self._takes_batches = bool(getattr(parts.dataset, "__getitems__", None))
        self._epoch: int | None = None

    def set_epoch(self, pass_index: int) -> None:
        if self._epoch != pass_index and hasattr(self._dataset, "set_epoch"):
            seeded_call(key(self._seed, "data", pass_index), self._dataset.set_epoch, pass_index)
        self._epoch = pass_index

    def rows(self, indices: Any) -> Any:
        dataset = self._dataset
        if not self._batched:
            return dataset[indices]
        return dataset.__getitems__(indices) if self._takes_batches else [dataset[i] for i in indices]

    def read(self, task: Task) -> Any:
        indices, seed, pass_index = task
        self.set_epoch(pass_index)
        return seeded_call(seed, lambda: self._collate(self.rows(indices)))

    def stable_digest(self, indices: Any, times: int) -> str | None:
        """The digest of some rows, if it comes out the same so many times. The seed is equal on all ranks."""
        digests = (digest([seeded_call(key(self._seed, "row"), self.rows, indices)]) for _ in range(times))
        first = next(digests)
        return first if all(each == first for each in digests) else None
