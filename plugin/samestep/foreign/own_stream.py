"""Reads the batches of a stream that belongs to one rank, in the training process or in one of its workers."""

import copy
import json
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from samestep.errors import StateError
from samestep.foreign.adapters import LoaderParts, SamplerInfo
from samestep.foreign.share_reader import ShareReader, WorkerTurn
from samestep.order.keys import key
from samestep.rows.digest import digest
from samestep.runtime.seeding import seeded_call
from samestep.runtime.topology import Topology
from samestep.sources.passes import LocalPass, Seeds
from samestep.state.envelope import MAX_STATE_BYTES, parse


class BatchPlace(NamedTuple):
    """One of a worker's batches: its number in the pass, the digest of its rows, and the stream's state before them."""

    number: int = 0
    digest: str = ""
    state: str = ""


class PassRequest(NamedTuple):
    """Asks for the batches of a pass from `place` on. If `after` is set, the batch at `place` is left out."""

    pass_index: int
    place: BatchPlace
    after: bool
    reseeds: bool
    """Whether the generators are seeded anew for each batch, as in format 1."""


class _BatchSeeds(Seeds):
    """Equal on all ranks: a stream may shuffle its files before it takes its share of them."""

    def _start(self, pass_index: int) -> int:
        return key(self.seed, self.name, pass_index, "open")

    def _renewed(self, pass_index: int, number: int) -> int:
        return key(self.seed, self.name, pass_index, f"read {number}")


class BatchReader(ShareReader):
    """Goes to a saved place by the stream's own `load_state_dict` where that works, and otherwise by reading."""

    def __init__(self, parts: LoaderParts, info: SamplerInfo, seed: int, topology: Topology) -> None:
        self._rows_per_batch = parts.rows_per_batch(info)
        self._stateful = hasattr(parts.dataset, "state_dict") and hasattr(parts.dataset, "load_state_dict")
        super().__init__(parts, _BatchSeeds(seed, "stream", self._rows_per_batch), rewinds=self._stateful)
        self._batched, self._collate, self._info, self._rank = parts.batched, parts.collate_fn, info, topology.rank
        self._max_state_bytes = MAX_STATE_BYTES // 8 // topology.size // max(parts.num_workers, 1)
        self._first_state: Any = None
        self._has_begun = False
        self._keeps_history = (
            (not parts.num_workers or self._persistent)
            # A pass that ends with the shortest rank cannot be repeated alone.
            and not (info.drop_last and topology.size > 1)
            # A stream with both a state and set_epoch() begins every pass from its first state.
            and not (self._stateful and hasattr(self._stream, "set_epoch"))
        )

    def read(self, request: PassRequest) -> Iterator[list[WorkerTurn]]:
        """One batch per message."""
        pass_index, place, after, reseeds = request
        if reseeds != self._seeds.as_in_format_1:
            self._history.first_digests.clear()  # Other seeds give other rows.
            self._seeds = replace(self._seeds, as_in_format_1=reseeds)
        found, rows = BatchPlace(), list[Any]()
        if place.state and self._stateful:
            batches = self._batches(self._history.open(pass_index, partial(self._jump, place)), place)
            found, rows = next(batches, (found, rows))
        # A stream's own state can be inexact, as that of datasets is after shuffle(). Replaying is the sure way.
        if not rows or found.digest != place.digest:
            batches = self._batches((yield from self._replay(pass_index, place.number)), BatchPlace(place.number))
            found, rows = next(batches, (BatchPlace(), []))
        if place.digest and found.digest != place.digest:
            raise StateError(
                f"Batch {place.number} of pass {pass_index} has other rows than when it was first read. Resume with "
                "the same files and seeds, and a stream whose __iter__ starts from the beginning, in an order that "
                "depends only on those and on set_epoch()."
            )
        if rows and not (after and found.number == place.number):
            yield [self._collated(pass_index, found, rows)]
        for found, rows in batches:
            yield [self._collated(pass_index, found, rows)]

    def close(self) -> None:
        self._history.close()

    def _batches(self, current: LocalPass, start: BatchPlace) -> Iterator[tuple[BatchPlace, list[Any]]]:
        """The rows of each batch from `start` on, where `current` stands."""
        size = self._rows_per_batch
        for number in count(max(start.number, 0)):
            # Before its first row a stream may have no state, or not have taken up the one that was loaded.
            state = self._own_state(current) if current.taken else start.state
            rows = current.take(size)
            if len(rows) < size:
                current.take(1)  # Raises the error, if one has cut the batch short.
            if not rows or (len(rows) < size and self._info.drop_last):
                return
            yield BatchPlace(number, digest(rows), state), rows

    def _collated(self, pass_index: int, place: BatchPlace, rows: list[Any]) -> WorkerTurn:
        role = self._role
        purpose = f"collate {place.number} {self._rank}" + (f" {role.number}" if role.number else "")
        seed = key(self._seeds.seed, "stream", pass_index, purpose)
        batch = seeded_call(seed, self._collate, rows if self._batched else rows[0])
        samples = len(rows) if self._batched else self._info.batch_size or 1
        return WorkerTurn((batch, samples, place), place.digest, role)

    def _replay(self, pass_index: int, batches: int) -> Generator[list[WorkerTurn], None, LocalPass]:
        """Read a pass up to a batch, and return it. Yields empty messages meanwhile."""
        latest = self._history.latest
        if self._stateful and not (latest and latest.has_ended and latest.index < pass_index):
            self.close()
            self._history.latest, self._history.due = None, 0  # The stream starts again from its first state.
        return (yield from self._open(pass_index, batches * self._rows_per_batch))

    def _begin(self, pass_index: int) -> LocalPass:
        if self._stateful and self._keeps_history and pass_index:
            current = self._new_pass(pass_index, self._carry_state_over)
            if current.peek(1):
                return current
            # The pass is empty, so this stream gives rows again only after it is rewound.
        return self._new_pass(pass_index, self._rewind)

    def _jump(self, place: BatchPlace, pass_index: int) -> LocalPass:
        current = self._new_pass(pass_index, self._rewind, place.number * self._rows_per_batch)
        current.generators.call(self._stream.load_state_dict, parse(place.state))
        return current

    def _rewind(self) -> None:
        """Give the stream the state that it had before its first pass."""
        if not self._has_begun:
            self._init_worker()
            with suppress(AttributeError):  # Some streams have a state only once they run, and then rewind themselves.
                self._first_state = copy.deepcopy(self._stream.state_dict()) if self._stateful else None
            self._has_begun = True
        elif self._first_state is not None:
            self._stream.load_state_dict(copy.deepcopy(self._first_state))

    def _carry_state_over(self) -> None:
        """Some streams begin each `iter()` at the state that was loaded last, which may be that of a resume."""
        self._stream.load_state_dict(self._stream.state_dict())

    def _own_state(self, current: LocalPass) -> str:
        """The stream's state, if it has one that comes back unchanged from JSON of a sensible size."""
        # Loading a state would not restore the global generators, so a stream that draws from them is replayed.
        if not self._stateful or (current.draws and not self._seeds.as_in_format_1):
            return ""
        state = self._stream.state_dict()
        try:
            text = json.dumps(state, separators=(",", ":"))
            return text if len(text) <= self._max_state_bytes and json.loads(text) == state else ""
        except (TypeError, ValueError):
            return ""
