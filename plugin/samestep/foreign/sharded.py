"""The feed of a stream that splits itself by rank."""

import copy
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from itertools import count, islice
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from samestep.batching.digest import digest
from samestep.batching.nested import pin
from samestep.errors import ConfigError, DataError, SamestepError, StateError
from samestep.exchange import Exchange
from samestep.foreign.adapters import LoaderParts, SamplerInfo
from samestep.foreign.feed import Cursor, Feed, Turn, require_agreement
from samestep.foreign.fetching import from_one_worker, pins
from samestep.order.keys import key
from samestep.seeding import borrowed_generators, seed_generators
from samestep.state import MAX_STATE_BYTES
from samestep.topology import Topology


class ShardedStreamFeed(Feed):
    """Each rank reads its own stream, and the ranks agree on every micro-step.

    A bookmark has an entry per rank: the digest of the next batch's rows, a colon, and perhaps the stream's own state.
    """

    def __init__(
        self, topology: Topology, exchange: Callable[[], Exchange], *, parts: LoaderParts, info: SamplerInfo, seed: int
    ) -> None:
        if parts.split_batches:
            raise ConfigError("With already_sharded=True the stream is split already. Leave out split_batches=True.")
        self._topology, self._exchange, self._parts, self._seed = topology, exchange, parts, seed
        self.batch_size, self.drop_last = info.batch_size, info.drop_last
        self.loop_workers = parts.num_workers > 0
        self.settings = {"seed": seed, "stream": "already sharded"}
        self._reader = _Reader(parts, info, seed, topology)

    def turns(self, start: Cursor) -> Iterator[Turn]:
        exchange, size = self._exchange(), self._topology.size
        require_agreement(exchange.all_gather({**self.settings, "pass": start.pass_index, "position": start.samples}))
        self._reader.start = start
        self._reader.bookmark = start.bookmark[self._topology.rank] if len(start.bookmark) == size else ""
        items = iter(self._reader)
        if self._parts.num_workers:
            # One worker, whatever the count: the order must not depend on it, and few streams split themselves twice.
            items = from_one_worker(self._parts, self._reader, self._seed)
        for number in count(start.batches):
            batch, report = self._next(items)
            reports = exchange.all_gather(report)
            if None in reports:
                return
            samples, bookmark = zip(*reports, strict=True)
            if not number and len(bookmark) > 1 and len({entry.partition(":")[0] for entry in bookmark}) == 1:
                raise DataError(
                    "already_sharded is True, but the stream begins with the same rows on every rank. "
                    "Leave already_sharded out, and samestep splits the stream."
                )
            yield Turn(batch, sum(samples) * size // len(samples), None, bookmark if len(bookmark) == size else ())

    def load(self, work: Iterable[Any]) -> Iterator[Any]:
        return map(pin, work) if pins(self._parts) and not self._parts.num_workers else iter(work)

    def batches_left(self, start: Cursor) -> int | None:
        return None

    def _next(self, items: Iterator[Any]) -> tuple[Any, Any]:
        """A batch, and what to tell the other ranks: its size and bookmark, None at the end, or an error."""
        while True:
            try:
                item = next(items, ())
            except SamestepError as error:
                return None, error
            except Exception as error:
                failure = DataError(f"The stream failed on rank {self._topology.rank}: {type(error).__name__}: {error}")
                failure.__cause__ = error
                return None, failure
            if item is not None:
                return (item[0], tuple(item[1:])) if item else (None, None)
            self._exchange().still_working()


class _Reader(IterableDataset[Any]):
    """Yields (batch, samples, bookmark) from `start` on, and now and then None while it replays."""

    start = Cursor()
    bookmark = ""

    def __init__(self, parts: LoaderParts, info: SamplerInfo, seed: int, topology: Topology) -> None:
        self._dataset, self._batched, self._collate = parts.dataset, parts.batched, parts.collate_fn
        self._info, self._seed, self._rank = info, seed, topology.rank
        self._max_state_bytes = MAX_STATE_BYTES // 4 // topology.size
        self._stateful = hasattr(self._dataset, "state_dict") and hasattr(self._dataset, "load_state_dict")
        self._first_state = copy.deepcopy(self._dataset.state_dict()) if self._stateful else None
        self._used = False

    def __iter__(self) -> Iterator[Any]:
        expected, _, own_state = self.bookmark.partition(":")
        groups = self._groups(own_state, self.start.batches) if own_state else iter(())
        group = next(groups, None)
        # A stream's own state can be inexact, as that of datasets is after shuffle(). Replaying is the sure way.
        if not (group and digest(group[0]) == expected):
            groups = self._groups("", 0)
            for number, _ in enumerate(islice(groups, self.start.batches)):
                if number % 64 == 63:
                    yield None
            group = next(groups, None)
        if expected and not (group and digest(group[0]) == expected):
            raise StateError(
                f"Batch {self.start.batches} of pass {self.start.pass_index} has other rows than when the state was "
                "saved. Resume with the same files and seeds, and a stream whose order depends only on those and on "
                "set_epoch()."
            )
        for number in count(self.start.batches):
            if group is None:
                return
            rows, state = group
            bookmark = f"{digest(rows)}:{state}"
            batch = self._seeded(f"collate {number} {self._rank}", self._collate, rows if self._batched else rows[0])
            yield batch, len(rows) if self._batched else self._info.batch_size or 1, bookmark
            group = next(groups, None)

    def _groups(self, own_state: str, first: int) -> Iterator[tuple[list[Any], str]]:
        """Each batch's rows, with the stream's state before them."""
        size = self._info.batch_size or 1 if self._batched else 1
        rows = self._seeded("open", self._open, own_state)
        for number in count(first):
            # Many streams take up a loaded state only once they run.
            state = own_state if number == first else self._own_state()
            group = self._seeded(f"read {number}", list, islice(rows, size))
            if not group or (len(group) < size and self._info.drop_last):
                return
            yield group, state

    def _open(self, own_state: str) -> Any:
        if self._stateful and self._used:
            self._dataset.load_state_dict(copy.deepcopy(self._first_state))
        self._used = True
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(self.start.pass_index)
        if own_state and self._stateful:
            self._dataset.load_state_dict(json.loads(own_state))
        return iter(self._dataset)

    def _own_state(self) -> str:
        """The stream's state, if it has one that comes back unchanged from JSON of a sensible size."""
        if not self._stateful:
            return ""
        state = self._dataset.state_dict()
        try:
            text = json.dumps(state, separators=(",", ":"))
            return text if len(text) <= self._max_state_bytes and json.loads(text) == state else ""
        except (TypeError, ValueError):
            return ""

    def _seeded(self, what: str, function: Callable[[Any], Any], argument: Any) -> Any:
        with nullcontext() if get_worker_info() else borrowed_generators():
            # Equal on all ranks: a stream may shuffle its files before it takes its share of them.
            seed_generators(key(self._seed, "stream", self.start.pass_index, what))
            return function(argument)
