"""`prepare` and `Loader` against the bare DataLoader, over the ways in which people write their data."""

import collections
import dataclasses
import itertools
import multiprocessing
import random

import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from samestep import DataError, Loader, prepare
from tests.foreign import ways
from tests.foreign.helpers import flat, forking, saved, take
from tests.support.ranks import run_threads

pytestmark = pytest.mark.filterwarnings("ignore:Length of IterableDataset", "ignore:This DataLoader will create")
EPOCHS = 3


def bare_epochs(dataloader):
    epochs = []
    for epoch in range(EPOCHS):
        for each in (dataloader.dataset, dataloader.batch_sampler):
            getattr(each, "set_epoch", int)(epoch)
        epochs.append([batch for batch in forking(dataloader)])  # noqa: C416  list() would ask for the length.
    return epochs


def epochs_with_resumes(make, size, seed, resumes=2):
    """Each epoch's micro-steps without padding, after a check that resumes at random places give the same."""

    def rank_main(topology):
        epochs, batches, states = [], [], []
        with make(topology) as loader:
            for _ in range(EPOCHS):
                epochs.append([])
                for batch in loader:
                    epochs[-1].append(loader.gather(batch))
                    batches.append(batch)
                    states.append(saved(loader))
        for done in [len(epochs[0]), *random.Random(seed).sample(range(1, len(batches)), resumes)]:
            with make(topology) as resumed:
                resumed.load_state_dict(states[done - 1])
                assert take(resumed, len(batches) - done) == batches[done:], f"after {done} batches"
        return epochs, states

    ranks = run_threads(size, rank_main)
    assert ranks == [ranks[0]] * size
    return ranks[0][0]


def rows_of(epochs):
    return [flat(epoch) for epoch in epochs]


@pytest.mark.parametrize("kind", ways.WHOLE_STREAMS + ways.SPLITTING_STREAMS)
@pytest.mark.parametrize("size", [1, 3])
def test_a_stream_without_workers_gives_the_bare_loaders_rows(kind, size):
    script = random.Random(f"{kind.__name__} {size}")
    count, batch_size = script.randrange(14, 30), script.randrange(1, 5)

    def dataloader(rank=0):
        return DataLoader(kind(range(100 * rank, 100 * rank + count - 3 * rank)), batch_size, collate_fn=list)

    def loader(topology):
        options = {"shuffle": False, "shuffle_buffer": 6, "drop_last": False, "collate_fn": list}
        return Loader(dataloader().dataset, batch_size, topology=topology, **options)

    expected = bare_epochs(dataloader())
    for make in (lambda topology: prepare(dataloader(), topology=topology), loader):
        assert rows_of(epochs_with_resumes(make, size, count)) == rows_of(expected)
    own = [bare_epochs(dataloader(rank)) for rank in range(size)]
    got = epochs_with_resumes(lambda t: prepare(dataloader(t.rank), topology=t, already_sharded=True), size, count)
    assert got == [[flat(step) for step in itertools.zip_longest(*ranks, fillvalue=[])] for ranks in zip(*own)]  # noqa: B905


@pytest.mark.parametrize(
    ("kind", "init_fn"), [*itertools.product(ways.SPLITTING_STREAMS, [None]), *ways.STREAMS_FOR_TWO_WORKERS]
)
@pytest.mark.parametrize("already_sharded", [None, True])
def test_a_stream_that_splits_itself_by_worker_gives_the_bare_loaders_rows(kind, init_fn, already_sharded):
    script = random.Random(f"{kind.__name__} {already_sharded}")
    batch_size, size = script.randrange(1, 4), script.choice([1, 2])
    options = {"num_workers": 2, "worker_init_fn": init_fn, "persistent_workers": script.random() < 0.5}

    def dataloader(rank):
        first = 100 * rank if already_sharded else 0
        return DataLoader(kind(range(first, first + 13)), batch_size, collate_fn=list, **options)

    own = [bare_epochs(dataloader(rank)) for rank in range(size if already_sharded else 1)]
    got = epochs_with_resumes(
        lambda t: prepare(dataloader(t.rank), topology=t, already_sharded=already_sharded), size, batch_size, resumes=1
    )
    assert rows_of(got) == [flat(list(zip(*ranks, strict=True))) for ranks in zip(*own, strict=True)]


def seed_worker(_):
    random.seed(torch.initial_seed())


@pytest.mark.parametrize("kind", [ways.Rewinding, ways.SlicingOneGenerator, ways.CountingAtItsEnd])
@pytest.mark.parametrize(("already_sharded", "persistent"), [(None, True), (True, True), (None, False)])
def test_a_stream_that_ignores_its_workers_comes_once(kind, already_sharded, persistent):
    def dataloader(workers):
        options = {"num_workers": workers, "persistent_workers": persistent, "worker_init_fn": seed_worker}
        return DataLoader(kind(range(9)), 2, collate_fn=list, **options)

    got = epochs_with_resumes(lambda t: prepare(dataloader(2), topology=t, already_sharded=already_sharded), 1, 0, 1)
    assert got == bare_epochs(dataloader(1))


@pytest.mark.parametrize("seed", range(36))
def test_a_data_set_sampler_and_collate_fn_give_the_bare_loaders_batches(seed):
    script = random.Random(seed)
    data, collate_fn = script.choice(ways.DATA_SETS), script.choice(ways.COLLATE_FNS)
    count, size, workers = script.randrange(9, 25), 1 + seed % 3, 2 * (seed % 7 == 0)

    def dataloader():
        if seed >= 24:
            options = {"batch_size": 3, "shuffle": True, "generator": torch.Generator().manual_seed(seed)}
        else:
            options = {"batch_sampler": ways.BATCH_SAMPLERS[seed // 4](count)}
        return DataLoader(data(count), collate_fn=collate_fn, num_workers=workers, **options)

    bare = dataloader()
    bare.num_workers = 0  # Its queue would send a refilled tensor too late.
    expected, got = bare_epochs(bare), epochs_with_resumes(lambda t: prepare(dataloader(), topology=t), size, seed)
    assert got == [[flat(epoch[start : start + size]) for start in range(0, len(epoch), size)] for epoch in expected]


@pytest.mark.parametrize("already_sharded", [None, True])
@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 2), (2, 3)])
def test_a_resume_with_other_workers_goes_on_in_the_saved_order(before, after, already_sharded):
    def make(workers):
        dataloader = DataLoader(ways.Strided(range(15)), 2, collate_fn=list, num_workers=workers)
        return prepare(dataloader, already_sharded=already_sharded)

    with make(before) as loader, make(after) as resumed:
        take(loader, 3)
        resumed.load_state_dict(saved(loader))
        assert take(resumed, 10) == take(loader, 10)


@pytest.mark.parametrize("already_sharded", [None, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_that_can_be_read_only_once_gives_all_rows(tmp_path, workers, already_sharded):
    class Lines(ways.Stream):
        def __init__(self, file):
            self.file = file

        def __iter__(self):
            return map(int, self.file)

    (tmp_path / "rows").write_text("".join(f"{row}\n" for row in range(9000)))
    with (tmp_path / "rows").open() as file:
        dataloader = DataLoader(Lines(file), 500, collate_fn=list, num_workers=workers)
        with prepare(dataloader, already_sharded=already_sharded) as loader:
            saved(loader)
            looked_at = [] if workers and already_sharded else next(iter(loader))  # Those workers end with a loop.
            assert flat([looked_at, *loader]) == list(range(9000))


def test_a_stream_is_opened_once_per_pass_and_each_row_is_made_once():
    made = []

    class Noting(ways.Stream):
        def __iter__(self):
            made.append("opened")
            return (made.append(row) or row for row in self.rows)

    loader = Loader(Noting(range(20)), 2, shuffle_buffer=8)
    for _ in range(20):
        saved(loader)
        take(loader, 1)
    assert made == ["opened", *range(20)] * 2


@pytest.mark.parametrize("already_sharded", [None, True])
def test_a_stream_may_refill_the_batch_that_it_has_yielded(already_sharded):
    class Refilling(ways.Stream):
        def __iter__(self):
            batch = {"rows": []}
            for row in self.rows:
                batch["rows"][:] = row, row
                yield batch

    got = list(prepare(DataLoader(Refilling(range(5)), None), already_sharded=already_sharded))
    assert got == list(DataLoader(Refilling(range(5)), None))


@pytest.mark.parametrize("already_sharded", [None, True])
def test_workers_shuffle_alike_before_they_split_and_draw_their_own_rows_otherwise(already_sharded):
    class Shuffling(ways.Stream):
        def __iter__(self):
            for start in (0, 5, 16):
                yield from ways.strided(random.sample(rows := self.rows[start : 2 * start + 5 + start // 5], len(rows)))

    class Drawing(ways.Stream):
        def __iter__(self):
            return (random.random() for _ in range(20 // get_worker_info().num_workers))

    def rows(stream):
        dataloader = DataLoader(stream, 2, collate_fn=list, num_workers=2)
        return flat(list(prepare(dataloader, already_sharded=already_sharded)))

    assert sorted(rows(Shuffling(range(30)))) == list(range(30))
    assert len(set(rows(Drawing(())))) == 20


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("already_sharded", [None, True])
def test_an_endless_stream_goes_on_resumes_and_leaves_no_worker(workers, already_sharded):
    class Endless(ways.Stream):
        def __iter__(self):
            return itertools.cycle(ways.strided(self.rows))

    others = set(multiprocessing.active_children())
    dataloader = DataLoader(Endless(range(7)), 64, collate_fn=list, num_workers=workers)
    loader, resumed = (prepare(dataloader, already_sharded=already_sharded) for _ in range(2))
    first = take(loader, 5)
    resumed.load_state_dict(saved(loader))
    assert first + take(resumed, 5) == list(itertools.islice(forking(dataloader), 10))
    resumed.close()
    del loader
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.parametrize("kind", [ways.Rewinding, ways.SlicingOneGenerator, ways.ShufflingInPlace, ways.Strided])
def test_a_loaders_order_is_the_same_with_a_worker(kind):
    def make(topology):
        return Loader(kind(range(10)), 2, shuffle=False, collate_fn=list, num_workers=2, topology=topology)

    assert epochs_with_resumes(make, 1, 0, resumes=1) == bare_epochs(DataLoader(kind(range(10)), 2, collate_fn=list))


def test_a_loader_names_the_workers_that_a_stream_needs():
    class Tolerant(ways.Stream):
        def __iter__(self):
            return iter(self.rows[info.id if (info := get_worker_info()) else 0 :: 2])

    for stream, workers in ((ways.FilePerWorker(range(8)), 0), (Tolerant(range(8)), 2)):
        with pytest.raises(DataError, match=r"worker.*prepare\(DataLoader\(stream, num_workers"):
            list(Loader(stream, 1, num_workers=workers))


def test_a_stream_that_cannot_be_read_again_says_so_instead_of_losing_rows(tmp_path):
    loader = Loader(ways.SlicingOneGenerator(range(40)), 2, shuffle_buffer=8)
    state = saved(loader)
    take(loader, 6)
    loader.load_state_dict(state)
    with pytest.raises(DataError, match="had to be read again, and began with other rows"):
        take(loader, 1)


def test_a_stream_that_somebody_else_has_iterated_meanwhile_loses_no_row():
    loader = Loader(stream := ways.Rewinding(range(20)), 2, shuffle=False, shuffle_buffer=8, collate_fn=list)
    first = take(loader, 2)
    assert len(list(stream)) == 20
    assert flat([first, *loader]) == list(range(20))


@pytest.mark.parametrize("already_sharded", [None, True])
@pytest.mark.parametrize("base", [ways.Stream, ways.WithState])
def test_a_stream_that_seeds_the_global_generator_keeps_its_own_draws(base, already_sharded):
    class Sampled(base):
        def __iter__(self):
            random.seed(42)
            return (row for row in super().__iter__() if random.random() < 0.5)

    def dataloader():
        return DataLoader(Sampled(range(2500)), 300, collate_fn=list)

    got = epochs_with_resumes(lambda t: prepare(dataloader(), topology=t, already_sharded=already_sharded), 1, 0)
    assert got == bare_epochs(dataloader())


@dataclasses.dataclass
class Record:
    row: int = 0


class Holder:
    row = 0


@pytest.mark.parametrize(
    ("empty", "refill", "look"),
    [
        (collections.OrderedDict, lambda batch, row: batch.update(x=row), lambda batch: batch["x"]),
        (collections.UserDict, lambda batch, row: batch.update(x=row), lambda batch: batch["x"]),
        (collections.deque, collections.deque.append, list),
        (set, set.add, sorted),
        (bytearray, bytearray.append, list),
        (lambda: ["name", []], lambda batch, row: batch[1].append(row), lambda batch: list(batch[1])),
        *((kind, lambda batch, row: setattr(batch, "row", row), lambda batch: batch.row) for kind in (Record, Holder)),
    ],
)
def test_a_stream_may_refill_any_container(empty, refill, look):
    class Refilling(ways.Stream):
        def __iter__(self):
            batch = empty()
            for row in self.rows:
                refill(batch, row)
                yield batch

    dataloader = DataLoader(Refilling(range(6)), None, collate_fn=look)
    assert list(prepare(dataloader)) == list(dataloader)


@pytest.mark.parametrize("already_sharded", [None, True])
@pytest.mark.parametrize("files", [([0, 0, 0, 1, 2], [0, 0, 0, 3]), ([0, 1], [0, 1], [0, 1, 2]), ([], [], [1, 2, 3])])
def test_workers_whose_files_begin_alike_lose_no_row(files, already_sharded):
    def pick_file(worker):
        get_worker_info().dataset.rows = files[worker]

    dataloader = DataLoader(ways.Stream(()), collate_fn=list, num_workers=len(files), worker_init_fn=pick_file)
    got = epochs_with_resumes(lambda t: prepare(dataloader, topology=t, already_sharded=already_sharded), 1, 1)
    assert [sorted(rows) for rows in rows_of(got)] == [sorted(flat(list(forking(dataloader))))] * EPOCHS


@pytest.mark.parametrize("already_sharded", [None, True])
def test_a_drawing_stream_resumes_in_persistent_workers_that_are_seeded_once(already_sharded):
    class Drawing(ways.WithState, ways.WithSetEpoch):
        def __iter__(self):
            return (row + random.random() for row in super().__iter__())

    def make(topology):
        options = {"num_workers": 2, "persistent_workers": True, "worker_init_fn": seed_worker}
        dataloader = DataLoader(Drawing(range(6)), 2, collate_fn=list, **options)
        return prepare(dataloader, topology=topology, already_sharded=already_sharded)

    epochs = rows_of(epochs_with_resumes(make, 1, 0))
    assert [list(map(int, rows)) for rows in epochs] == [list(range(6))] * EPOCHS
