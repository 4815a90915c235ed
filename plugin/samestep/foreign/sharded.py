"""The order of a stream that splits itself by rank."""

import json
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import count
from typing import Any

from samestep.errors import ConfigError, DataError, SamestepError, StateError
from samestep.foreign.adapters import LoaderParts, SamplerInfo
from samestep.foreign.dealing import uneven_step
from samestep.foreign.fetching import pins
from samestep.foreign.order import ForeignOrder, OrderPlace, PlannedBatch, failure_on_rank, require_one_order
from samestep.foreign.own_stream import BatchPlace, BatchReader, PassRequest
from samestep.foreign.share_reader import Role, WorkerTurn
from samestep.foreign.shares import StreamWorkers
from samestep.order.keys import key
from samestep.rows.nested import pin
from samestep.runtime.exchange import Exchange
from samestep.runtime.progress import Stalled, Watchdog, listening, stall_error, tick
from samestep.runtime.topology import Topology
from samestep.state.prepared import MAX_WORKERS

_SEVERAL = "*"


class ShardedStreamOrder(ForeignOrder):
    """Each rank reads its own stream, and the ranks agree on every micro-step.

    A bookmark has one entry per rank, "digest:state". The digest is that of the next batch's rows, and the state is
    the stream's own, or empty. Where several workers take turns, the state is "*" and a JSON list of their places.
    """

    needs_ranks_to_go_on = True

    def __init__(
        self, topology: Topology, exchange: Callable[[], Exchange], *, parts: LoaderParts, info: SamplerInfo, seed: int
    ) -> None:
        if parts.split_batches:
            raise ConfigError("With already_sharded=True the stream is split already. Leave out split_batches=True.")
        self._topology, self._exchange, self._parts, self._seed = topology, exchange, parts, seed
        self.batch_size, self.drop_last = info.batch_size, bool(info.drop_last)
        self.workers_end_with_loop, self.stream_workers = parts.num_workers > 0, max(parts.num_workers, 1)
        self.borrows_generators, self._timeout = not parts.num_workers, parts.worker_options["timeout"]
        self.settings = {"seed": seed, "stream": "already sharded"}
        self._reader = BatchReader(parts, info, seed, topology)
        self._workers = StreamWorkers(parts, self._reader)
        self._opening = 0, ""
        """The latest pass that was begun, and the digest of its first batch."""

    def plan(self, start: OrderPlace) -> Iterator[PlannedBatch]:
        exchange, size = self._exchange(), self._topology.size
        require_one_order(exchange.all_gather({**self.settings, "pass": start.pass_index, "position": start.samples}))
        with closing(self._batches(start)) as batches, closing(Watchdog(self._timeout)) as watchdog:
            for number in count(start.batches):
                batch, report = self._next(partial(watchdog.call, partial(next, batches, None)))
                reports = exchange.all_gather(report)
                if not (all(reports) if self.drop_last else any(reports)):
                    return
                samples, bookmark = zip(*(each or (0, "") for each in reports), strict=True)
                if not number and len(bookmark) > 1 and len({entry.partition(":")[0] for entry in bookmark}) == 1:
                    raise DataError(
                        "already_sharded is True, but the stream begins with the same rows on every rank. "
                        "Leave already_sharded out, and samestep splits the stream."
                    )
                batch = batch if all(reports) else self._lend(batch, reports)
                yield PlannedBatch(batch, uneven_step(samples, size), bookmark if len(bookmark) == size else ())

    def load(self, work: Iterable[Any]) -> Iterator[Any]:
        return map(pin, work) if pins(self._parts) and not self._parts.num_workers else iter(work)

    def batches_left(self, start: OrderPlace) -> int | None:
        return None

    def close(self) -> None:
        self._workers.close()
        self._reader.close()

    def _lend(self, batch: Any, reports: list[Any]) -> Any:
        """A rank whose stream has ended must still take part in the step, so it repeats the batch of another."""
        exchange = self._exchange()
        live = [rank for rank, report in enumerate(reports) if report]
        lenders = [rank if report else live[rank % len(live)] for rank, report in enumerate(reports)]
        received = exchange.all_to_all([batch if lender == exchange.rank else None for lender in lenders])
        return batch if reports[exchange.rank] else received[lenders[exchange.rank]]

    def _next(self, read: Callable[[], tuple[Any, int, str] | None]) -> tuple[Any, Any]:
        """A batch, and what to tell the other ranks: its size and bookmark, None at the end, or an error."""
        try:
            found = listening(self._exchange().still_working, read)
        except Stalled:
            return None, stall_error("The stream", self._timeout)
        except SamestepError as error:
            return None, error
        except Exception as error:
            return None, failure_on_rank("The stream", self._topology.rank, error)
        return (found[0], found[1:]) if found else (None, None)

    def _batches(self, start: OrderPlace) -> Generator[tuple[Any, int, str], None, None]:
        """This rank's batches, each with its samples and its entry in the bookmark."""
        entry = start.bookmark[self._topology.rank] if len(start.bookmark) == self._topology.size else ""
        if not start.batches and self._opening[0] == start.pass_index:
            entry = entry or self._opening[1]
        expected, _, state = entry.partition(":")
        places = {Role(0, self.stream_workers): BatchPlace(start.batches, expected, state)}
        if state.startswith(_SEVERAL):
            places = _parsed(state)
        with closing(self._worker_turns(start, dict(places), state.startswith(_SEVERAL))) as turns:
            for number, turn in enumerate(turns, start.batches):
                batch, samples, places[turn.role] = turn.value
                if not number:
                    self._opening = start.pass_index, turn.digest
                state = places[turn.role].state
                if len(roles := self._workers.roles) > 1:
                    first = roles.index(turn.role)
                    state = _SEVERAL + json.dumps([(role, places.get(role)) for role in roles[first:] + roles[:first]])
                yield batch, samples, f"{turn.digest}:{state}"

    def _worker_turns(
        self, start: OrderPlace, places: dict[Role, BatchPlace], several: bool
    ) -> Generator[WorkerTurn, None, None]:
        def request(role: Role) -> PassRequest:
            # The first worker's place is that of the next batch. The others' are those of the latest ones they gave.
            after = role in places and role != next(iter(places))
            return PassRequest(start.pass_index, places.get(role, BatchPlace()), after, self.reseeds_stream)

        if self._parts.num_workers or self.stream_workers > 1:
            seed, roles = key(self._seed, "stream", start.pass_index), list(places) if several else []
            yield from self._workers.turns(self.stream_workers, seed, request, roles, begun=start.batches > 0)
        else:
            for message in self._reader.read(request(Role(0, 1))):
                tick()
                yield from message


def _parsed(state: str) -> dict[Role, BatchPlace]:
    try:
        places = {Role(*role): BatchPlace(*place) if place else BatchPlace(-1) for role, place in json.loads(state[1:])}
        if not 0 < len(places) <= MAX_WORKERS:
            raise ValueError(f"it has {len(places)} workers")
    except (TypeError, ValueError) as error:
        raise StateError(f"The state's bookmark is damaged: {error}. Use another checkpoint.") from None
    return places
