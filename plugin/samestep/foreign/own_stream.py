"""Reads the batches of a stream that belongs to one rank, in the training process or in one of its workers."""

import copy
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from typing import Any, NamedTuple

from samestep.errors import StateError
from samestep.foreign.adapters import LoaderParts, SamplerInfo
from samestep.foreign.shares import Item, Role, Workplace
from samestep.order.keys import key
from samestep.rows.digest import digest
from samestep.runtime.progress import tick
from samestep.runtime.seeding import (
    borrowed_generators,
    generator_states,
    seed_generators,
    seeded_call,
    set_generator_states,
)
from samestep.runtime.topology import Topology
from samestep.sources.trips import may_depend_on_history, repeat_passes, rows_of, snapshot
from samestep.state.envelope import MAX_STATE_BYTES

_BATCHES_PER_TICK = 64


class Place(NamedTuple):
    """One of a worker's batches: its number in the pass, the digest of its rows, and the stream's state before them."""

    number: int = 0
    digest: str = ""
    state: str = ""


class Request(NamedTuple):
    """A pass from a place on, or from just `after` it."""

    pass_index: int
    place: Place
    after: bool
    reseeds: bool


class OwnStream:
    def __init__(self, parts: LoaderParts, info: SamplerInfo, seed: int, topology: Topology) -> None:
        self._dataset, self._batched, self._collate = parts.dataset, parts.batched, parts.collate_fn
        self._info, self._seed, self._rank = info, seed, topology.rank
        self._max_state_bytes = MAX_STATE_BYTES // 8 // topology.size // max(parts.num_workers, 1)
        self._stateful = hasattr(self._dataset, "state_dict") and hasattr(self._dataset, "load_state_dict")
        self._first_state: list[Any] | None = None
        """None before the first pass. Then the stream's state at that time, if it could give one."""
        serves_all_passes = not parts.num_workers or parts.worker_options.get("persistent_workers")
        # A pass that ends with the shortest rank cannot be repeated alone.
        self._keeps_history = serves_all_passes and not (info.drop_last and topology.size > 1)
        # With set_epoch() a stream's first state begins any pass. Without, its state may lead from pass to pass.
        self._keeps_history = self._keeps_history and not (self._stateful and hasattr(self._dataset, "set_epoch"))
        self._has_ended = False
        """Whether the latest trip ran to the stream's end."""
        self._due = self._pass_index = 0
        self._reseeds = False
        self._worker: Workplace | None = None

    def read(self, worker: Workplace | None, request: Request) -> Iterator[list[Item]]:
        """One batch per message. Empty messages show progress."""
        pass_index, place, after, reseeds = request
        # A stream's own state does not hold the generators, so a jump needs seeds that depend on the place alone.
        self._reseeds = reseeds or self._stateful
        self._worker, role = worker, worker.role if worker else Role(0, 1)
        due, self._due, self._pass_index = self._due, pass_index + 1, pass_index
        groups = self._groups(place.state, place.number) if place.state else iter(())
        group = next(groups, None)
        # A stream's own state can be inexact, as that of datasets is after shuffle(). Replaying is the sure way.
        if not (group and digest(group[0]) == place.digest):
            if self._stateful and not (self._has_ended and due <= pass_index):
                due, self._has_ended = 0, False
            repeat_passes(due, pass_index if self._keeps_history else 0, self._repeat)
            self._pass_index, groups = pass_index, self._groups("", 0)
            for number, _ in enumerate(islice(groups, max(place.number, 0)), 1):
                if not number % _BATCHES_PER_TICK:
                    yield []
            group = next(groups, None)
        if place.digest and not (group and digest(group[0]) == place.digest):
            raise StateError(
                f"Batch {place.number} of pass {pass_index} has other rows than when it was first read. Resume with "
                "the same files and seeds, and a stream whose __iter__ starts from the beginning, in an order that "
                "depends only on those and on set_epoch()."
            )
        for number in count(max(place.number, 0)):
            if group is None:
                return
            if not (after and number == place.number):
                rows, found = group[0], Place(number, digest(group[0]), group[1])
                samples = len(rows) if self._batched else self._info.batch_size or 1
                what = f"collate {number} {self._rank}" + f" {role.number}" * bool(role.number)
                batch = seeded_call(self._key(what), self._collate, rows if self._batched else rows[0])
                yield [Item((batch, samples, found), found.digest, worker.asked if worker else frozenset(), role)]
            group = next(groups, None)

    def _repeat(self, pass_index: int) -> str | None:
        self._pass_index, groups = pass_index, self._groups("", 0)
        seeded_call(self._stream_key("open"), self._begin, None)
        before = snapshot(self._dataset, sees_generators=True)
        first = next(groups, None)
        changed = snapshot(self._dataset, sees_generators=True) != before
        if first is None or not may_depend_on_history(self._dataset, changed):
            return None
        for _ in groups:
            tick()
        return digest(first[0]) if changed or snapshot(self._dataset, sees_generators=True) != before else None

    def _groups(self, own_state: str, first: int) -> Iterator[tuple[list[Any], str]]:
        """Each batch's rows, with the stream's state before them."""
        size = self._info.batch_size or 1 if self._batched else 1
        goes_on = self._goes_on
        with borrowed_generators():
            seed_generators(self._stream_key("open"))
            rows, states = self._open(own_state), generator_states()
        for number in count(first):
            # Many streams take up a loaded state only once they run.
            state = own_state if number == first else self._own_state()
            with borrowed_generators():
                if self._reseeds:
                    seed_generators(self._stream_key(f"read {number}"))
                else:
                    set_generator_states(states)
                group = list(islice(rows, size))
                states = states if self._reseeds else generator_states()
            if not group or (len(group) < size and self._info.drop_last):
                break
            yield group, state
        if goes_on and not number:
            yield from self._groups("", 0)  # The stream stays at its end until it is given its first state.
        self._has_ended = True

    @property
    def _goes_on(self) -> bool:
        return bool(self._stateful and self._keeps_history and self._has_ended)

    def _open(self, own_state: str) -> Iterator[Any]:
        self._begin()
        self._has_ended = False
        if own_state and self._stateful:
            self._dataset.load_state_dict(json.loads(own_state))
        return rows_of(self._dataset)

    def _begin(self, _: None = None) -> None:
        if self._worker:
            self._worker.set_up()
        if self._first_state is None:
            self._first_state = []
            with suppress(AttributeError):  # Some streams have a state only once they run, and then rewind themselves.
                self._first_state = [copy.deepcopy(self._dataset.state_dict())] if self._stateful else []
        elif self._goes_on:
            # Some streams begin every trip at the state that was loaded last.
            self._dataset.load_state_dict(self._dataset.state_dict())
        elif self._first_state:
            self._dataset.load_state_dict(copy.deepcopy(self._first_state[0]))
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(self._pass_index)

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

    def _key(self, what: str) -> int:
        return key(self._seed, "stream", self._pass_index, what)

    def _stream_key(self, what: str) -> int:
        # Equal on all ranks: a stream may shuffle its files before it takes its share of them.
        role = self._worker.role if self._worker else None
        return self._key(f"{what} {role.number}" if role and role.own_seed else what)
