"""The order of a DataLoader with a sampler."""

from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from samestep.errors import ConfigError, StateError, TopologyError
from samestep.foreign.adapters import LoaderParts, SamplerInfo, describe
from samestep.foreign.dealing import Share, SizedPass, deal, holds_indices, rank_batch_size, split
from samestep.foreign.fetching import Fetcher
from samestep.foreign.negotiation import Negotiation
from samestep.foreign.order import ForeignOrder, OrderPlace, PlannedBatch, failure_on_rank, require_one_order
from samestep.foreign.sampling import SamplerRun, digest_of_yields
from samestep.order.keys import key
from samestep.runtime.exchange import Exchange
from samestep.runtime.topology import Topology
from samestep.state.prepared import PreparedState

_COMPARED_YIELDS = 8
_REPEATED_PROBES = 32
_SEED_STRIDE = 0x9E3779B97F4A7C15


class SamplerOrder(ForeignOrder):
    """Splits a sampler's order over the ranks, exactly once."""

    def __init__(
        self,
        topology: Topology,
        exchange: Callable[[], Exchange],
        *,
        parts: LoaderParts,
        info: SamplerInfo,
        run: SamplerRun,
        fetcher: Fetcher,
        already_sharded: bool | None,
        seed: int,
        data_digest: str | None,
    ) -> None:
        self._rank, self._size, self._exchange = topology.rank, topology.size, exchange
        self._parts, self._run, self._fetcher, self._seed = parts, run, fetcher, seed
        self._name = type(parts.sampler).__name__
        self._check_split(info, already_sharded)
        # The user says that the data is split, but the sampler is not. Each rank then has a data set of its own.
        private = bool(already_sharded) and info.sharded_over < self._size
        self._sharded = private or info.sharded_over > 1
        self._info = info = replace(info, samples=None, portable=False, settings={}) if private else info
        self._trusted = bool(already_sharded)
        self._splits = parts.split_batches and self._size > 1
        self.batch_size = rank_batch_size(info.batch_size, self._size, self._splits)
        self.drop_last, self.repeats = bool(info.drop_last), info.repeats
        self.workers_end_with_loop = parts.num_workers > 0 and not parts.persistent_workers
        self._sized: SizedPass | None = None
        if info.samples is not None and self.batch_size:
            self._sized = SizedPass(info, info.samples, self.batch_size, self._size)
        self._negotiation: Negotiation | None = None
        if self._sharded and not self._sized:
            self._negotiation = Negotiation(exchange, self._size, self._length(0), self._count, self._take)
        self.needs_ranks_to_go_on = self._negotiation is not None
        self._compared: tuple[int, str] | None = None
        """The pass that the ranks have agreed on, and the digest of this rank's first yields in it."""
        self.settings = {"seed": seed, **{f"sampler {name}": value for name, value in info.settings.items()}}
        if isinstance(parts.dataset, Sized) and not self._negotiation:
            self.settings["rows"] = len(parts.dataset)
        self.data_digest = None if self._trusted or self._negotiation else data_digest

    def plan(self, start: OrderPlace) -> Iterator[PlannedBatch]:
        if self._sized and start.bookmark:
            # The state was saved when the sampler had no adapter, so only its first yields tell it from others.
            earlier = start.pass_index - (not start.batches)
            head = list(islice(chain.from_iterable(self._run.chunks(earlier)), _COMPARED_YIELDS))
            if start.bookmark != (digest_of_yields([digest_of_yields(head)]),):
                raise self._other_indices(earlier)
            start = start._replace(bookmark=())
        is_new = self._compared is None or self._compared[0] != start.pass_index
        if is_new and not start.batches and start.bookmark not in ((), self.end_bookmark):
            # A state from between two passes has the earlier pass's bookmark, so replay that pass to check it.
            for _ in self._plan(OrderPlace(start.pass_index - 1), start.bookmark):
                pass
        yield from self._plan(start, start.bookmark if start.batches else ())

    def load(self, work: Iterable[Any]) -> Iterator[Any]:
        return self._fetcher.fetch(work)

    def batches_left(self, start: OrderPlace) -> int | None:
        if not start.samples:
            self._measure()
        if self._sized:
            return self._sized.batches_after(start.samples)
        if (length := self._length(start.pass_index)) is None:
            return None
        if self._negotiation:
            length = self._negotiation.length(start.pass_index, length, bool(self.batch_size), self.drop_last)
        elif not self._splits:
            length = length // self._size if self.drop_last else -(-length // self._size)
        return None if length is None else max(length - start.batches, 0)

    def find(self, position: int) -> tuple[OrderPlace, int, bool]:
        if not (sized := self._sized) or not sized.batches_after(0):
            return super().find(position)
        pass_index, samples = divmod(position, min(sized.samples, sized.batches_after(0) * sized.width))
        place = OrderPlace(pass_index, samples // sized.width, samples)
        return place, self.batches_before(place), not samples % (self._info.granularity or sized.width)

    def adopt(self, saved: PreparedState) -> OrderPlace | str:
        if not (self._sized and self._info.portable):
            return f"the order of {self._name} depends on them, or no adapter says that it does not"
        samples, rest = divmod(saved.samples * self.repeats, saved.repeats)
        if samples % (granularity := self._info.granularity or self._sized.width) or rest:
            return f"{self._name} can now start only at a multiple of {granularity} samples, not at {samples}"
        return OrderPlace(saved.pass_index, samples // self._sized.width, samples)

    def keep_steps_whole(self) -> None:
        if self._info.drop_last is None:
            self._info, self.drop_last = replace(self._info, drop_last=True), True

    def compare_again(self) -> None:
        self._compared = None

    def abandon(self) -> None:
        self._run.abandon()
        self.close()

    def close(self) -> None:
        self._fetcher.close()

    def _plan(self, start: OrderPlace, saved: tuple[str, ...]) -> Iterator[PlannedBatch]:
        pass_index, done = start.pass_index, start.samples
        self._run.begin(pass_index)
        self._measure()
        skipped = start.batches * (1 if self._sharded or self._splits else self._size)
        chunks = self._run.chunks(pass_index, skipped, done) if self._sized else self._run.chunks(pass_index)
        yields: Iterator[Any] = chain.from_iterable(map(self._checked, chunks))
        head = self._take(yields, _COMPARED_YIELDS)
        # After an interrupt a rank may restart a pass alone, so it compares only with its own first yields.
        compared = pass_index, "" if self._sized else digest_of_yields(head)
        if self._negotiation or self._compared is None or self._compared[0] != pass_index:
            bookmark = self._compare(start, head, saved)
            if not (self._trusted or self._negotiation or pass_index or done or saved) and self._exchange().size > 1:
                self._compare_data(head[:1])
            self.end_bookmark, self._compared = bookmark, compared
        elif self._compared != compared:
            raise self._other_indices(pass_index)
        bookmark = self.end_bookmark
        # Draws depend on where a batch starts in the pass, so they are the same for any rank count.
        first_seed = key(self._seed, "batch", pass_index, 0 if self.batch_size else self._rank)
        first_seed += self._rank * (self.batch_size or 0) * _SEED_STRIDE
        for indices, micro_step in self._shares(chain(head, yields), start, skipped):
            yield PlannedBatch((indices, (first_seed + done * _SEED_STRIDE) % 2**64, pass_index), micro_step, bookmark)
            done += micro_step.samples
        if self._sharded and not self._info.stateless:
            # Run the sampler to its end, so that later passes do not depend on where the shortest rank cut this one.
            for _ in chunks:
                pass

    def _check_split(self, info: SamplerInfo, already_sharded: bool | None) -> None:
        name, size, over = self._name, self._size, info.sharded_over
        if over > 1 and over != size:
            raise ConfigError(
                f"{name} is split over {over} ranks, but the data-parallel group has {size}. Build the sampler for "
                "that group, or pass the right one as topology=samestep.Topology.of(group)."
            )
        if over > 1 and info.rank not in (None, self._rank):
            raise ConfigError(
                f"{name} was built for rank {info.rank}, but this is data-parallel rank {self._rank}. Build it with "
                "the rank within the data-parallel group."
            )
        if over > 1 and already_sharded is False:
            raise ConfigError(f"already_sharded is False, but {name} is split over {over} ranks. Leave it out.")
        if self._parts.split_batches and (over > 1 or already_sharded):
            raise ConfigError(f"{name} is already split over the ranks. Leave out split_batches=True.")

    def _measure(self) -> None:
        """Count the samples again, because the data set may grow between passes."""
        if self._sized and (samples := describe(self._parts.sampler).samples) is not None:
            self._sized = replace(self._sized, samples=samples)

    def _length(self, pass_index: int) -> int | None:
        return self._run.length(pass_index) if self._info.len_in_batches else None

    def _count(self, item: Any) -> int:
        """The samples in a yield. A single index stands for a whole batch."""
        return len(item) if self._parts.batched or holds_indices(item) else self._info.batch_size or 1

    def _checked(self, chunk: list[Any]) -> list[Any]:
        """The chunk without its empty yields. Refuses yields of the wrong kind, or larger than declared."""
        if self._splits and not all(map(holds_indices, chunk)):
            raise ConfigError(f"split_batches=True cannot cut the single indices of {self._name}. Leave it out.")
        if self._parts.batched and chunk and not isinstance(chunk[0], Sized):
            raise ConfigError(
                f"As a batch_sampler, {self._name} must yield lists of indices, but yielded {chunk[0]!r:.100}. "
                "Pass a sampler of single indices as sampler=."
            )
        counts = list(map(self._count, chunk))
        if (limit := self._info.batch_size) and max(counts, default=0) > limit:
            raise ConfigError(
                f"{self._name} yielded a batch of {max(counts)} samples, but its batch size is said to be {limit}. "
                "Declare the number of indices in one yield."
            )
        return chunk if all(counts) else [item for item, count in zip(chunk, counts, strict=True) if count]

    def _take(self, yields: Iterator[Any], count: int) -> list[Any]:
        """The next yields. The other ranks go on to an `all_gather`, so a failure is sent to them through that."""
        try:
            return list(islice(yields, count))
        except Exception as error:
            if self._exchange().size > 1:
                failure = failure_on_rank(self._name, self._rank, error)
                self._exchange().all_gather(error if isinstance(error, ConfigError) else failure)
            raise

    def _compare(self, start: OrderPlace, head: list[Any], saved: tuple[str, ...]) -> tuple[str, ...]:
        """Check a pass's first yields against the other ranks' and the saved ones. The result is the bookmark."""
        facts = {**self.settings, "batch size": self.batch_size, "pass": start.pass_index, "position": start.samples}
        length = self._length(start.pass_index) if self._negotiation else None
        all_facts, heads, lengths = zip(
            *self._exchange().all_gather((facts, digest_of_yields(head), length)), strict=True
        )
        require_one_order(list(all_facts))
        if self._negotiation:
            self._negotiation.note_lengths(start.pass_index, lengths)
        if not self._sharded and len(set(heads)) > 1:
            raise TopologyError(
                f"{self._name} yields other indices on each rank. If it splits the data by rank itself, pass "
                "already_sharded=True to prepare(). If it should not, seed it equally on all ranks."
            )
        if self._negotiation and not self._trusted and head and len(heads) > 1 and len(set(heads)) == 1:
            raise TopologyError(
                f"{self._name} is said to be split over the ranks, but yields the same indices on all of them. Leave "
                "the split to samestep, or pass already_sharded=True if each rank has a data set of its own."
            )
        if self._sized or (self._sharded and len(heads) < self._size):
            return ()
        bookmark = (digest_of_yields(heads if self._sharded else heads[:1]),)
        if saved not in ((), bookmark):
            raise self._other_indices(start.pass_index)
        return bookmark

    def _other_indices(self, pass_index: int) -> StateError:
        return StateError(
            f"{self._name} does not yield the indices that it did before in pass {pass_index}. Build it with the same "
            "data, arguments and seed as then, and let it change only through set_epoch() or by being iterated."
        )

    def _compare_data(self, first: list[Any]) -> None:
        """Refuse a data set that was cut by rank, where equal lengths hide that. User code is run for one row."""
        firsts, known = zip(*self._exchange().all_gather((first, self.data_digest)), strict=True)
        first = firsts[0] if self._sharded else first
        if None not in known and len(set(known)) == 1:
            return
        # Rows may also differ through a transform's own generator. Reading the row many times shows that.
        for times in (1, _REPEATED_PROBES) if None in known else ():
            digests = set(self._exchange().all_gather(self._fetcher.row_digest(first[0], times) if first else None))
            if None in digests or len(digests) == 1:
                return
        raise TopologyError(
            "One index gives another row on each rank, so splitting the sampler would lose rows. Give every rank the "
            "same data. If each rank has its own part of it, pass already_sharded=True to prepare(), with a sampler "
            "that is not split."
        )

    def _shares(self, yields: Iterator[Any], start: OrderPlace, skipped: int) -> Iterator[Share]:
        """A pass of known length is at `start` already. Of any other, the first `skipped` yields are left out here."""
        if self._negotiation:
            return self._negotiation.shares(yields, skipped, self.drop_last)
        if not self._sized:
            yields = islice(yields, skipped, None)
        elif self._sharded:
            return self._sized.follow(yields, start.samples)
        if self._splits:
            return split(yields, self._rank, self._size)
        return deal(yields, self._rank, self._size, self._count, self._info.drop_last)
