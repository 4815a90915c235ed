"""`count()` and the length that follows from it. The oracle is a loader that was never counted."""

import random
from itertools import islice

import datasets
import pytest
from tqdm import tqdm

from samestep import ConfigError, DataError, Loader, Pack, mix
from tests.support.corpora import Corpus
from tests.support.data import Files, Job, document, samples_of, through_json
from tests.support.ranks import run_threads

SMALL = {"lanes": 3, "shuffle_buffer": 16}
SIZES = [40, 3, 0, 25, 32]
PACKS = [None, Pack(7), Pack(16, method="best_fit")]


def epoch(loader):
    return [samples_of(batch) for batch in loader]


@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize("pack", PACKS)
@pytest.mark.parametrize("job", [Job(1, 3), Job(3, 1, 2)])
def test_the_length_is_the_epochs_and_counting_changes_no_sample(job, pack, drop_last):
    def rank(topology):
        options = SMALL | {"pack": pack, "drop_last": drop_last, "skip": [(5, 9)]}
        counted, plain = (job.loader(Files(SIZES), topology, **options) for _ in range(2))
        counted.count()
        for number in range(3):
            length, batches = len(counted), epoch(counted)
            assert batches == epoch(plain)
            assert length == len(batches) or (number and pack == PACKS[2])

    run_threads(job.ranks, rank)


def test_nothing_is_read_for_a_length_that_nobody_has_asked_to_count():
    loader = Loader(data := Files(SIZES), 4, **SMALL)
    with pytest.raises(TypeError, match=r"loader\.count\(\) on all ranks"):
        len(loader)
    assert loader and tqdm(loader, disable=True).total is None and not data.read_ids
    assert loader.count() == 100 == Loader(range(100), 4).count()
    assert tqdm(loader, disable=True).total == 25


def test_the_ranks_share_the_reading_and_a_resume_on_other_ranks_does_not_count_again():
    def rank(topology):
        with Loader(data := Files(SIZES), 2, topology=topology, **SMALL) as loader:
            assert loader.count() == 100
            read = len(data.read_ids)
            assert len(list(islice(loader, 5))) == 5
            return read, loader.state_dict()

    read, states = zip(*run_threads(2, rank), strict=True)
    assert max(read) < 100 and states[0] == states[1]
    loader = Loader(data := Files(SIZES), 5, **SMALL)
    loader.load_state_dict(through_json(states[0]))
    data.read_ids.clear()
    assert (loader.count(), len(loader), loader.fractional_epoch, data.read_ids) == (100, 20, 0.2, [])
    loader.seek(0)
    assert len(loader) == 20


@pytest.mark.parametrize("workers", [0, 1])
def test_a_count_within_a_loop_and_within_a_step_moves_nothing(workers):
    counted, plain = (Loader(Files(SIZES), 2, grad_accum_steps=2, num_workers=workers, **SMALL) for _ in range(2))
    with counted, plain:
        batches = []
        for batch in counted:
            batches.append(samples_of(batch))
            if len(batches) == 21:
                assert (counted.count(), len(counted)) == (100, 50)
        assert batches == epoch(plain)


def test_passes_of_other_sizes_come_whole_and_the_length_is_right_by_their_end():
    def loader():
        rows = datasets.Dataset.from_list([document(number) for number in range(200)]).to_iterable_dataset(4)
        return Loader(rows.filter(lambda _: random.random() < 0.5), 1, seed=2, **SMALL)

    counted, plain = loader(), loader()
    expected = [epoch(plain) for _ in range(5)]
    assert min(map(len, expected)) < counted.count() == len(expected[0]) < max(map(len, expected))
    for each in expected:
        batches, lengths = zip(*((samples_of(batch), len(counted)) for batch in counted), strict=True)
        assert list(batches) == each and lengths[-1] == len(each)
        assert all(length >= number for number, length in enumerate(lengths, 1))


@pytest.mark.parametrize("pack", PACKS[:2])
def test_a_revision_drops_the_count_and_the_next_one_knows_both_kinds_of_pass(tmp_path, pack):
    corpus = Corpus(tmp_path, "memory")
    for number in range(4):
        corpus.write(f"part-{number}", range(number * 1000, number * 1000 + 50))
    before = Loader(corpus.open(), 1, pack=pack, **SMALL)
    before.count()
    list(islice(before, 100))
    corpus.remove("part-1")
    corpus.remove("part-2")
    loader = Loader(corpus.open(), 1, pack=pack, revise_at=100, **SMALL)
    loader.load_state_dict(before.state_dict())
    with pytest.raises(TypeError, match="no length"):
        len(loader)
    count = loader.count()
    assert len(loader) == 100 + len(epoch(loader)) > count + 10
    assert len(loader) == len(epoch(loader)) == pytest.approx(count, abs=bool(pack))


def test_what_has_no_end_has_no_length():
    endless = datasets.Dataset.from_dict({"id": [1, 2]}).to_iterable_dataset().repeat(None)
    for data in endless, mix({"a": (Files(SIZES), 1), "b": (Files([3]), 1)}):
        with pytest.raises(ConfigError, match="no end"):
            Loader(data, 1, repeat=True).count()
    loader = Loader(Files(SIZES), 1, repeat=True)
    assert loader.count() == 100
    with pytest.raises(TypeError, match="repeats for ever"):
        len(loader)


def test_a_pass_that_fills_no_step_is_an_error_and_not_a_length_of_0():
    loader = Loader(Files([3]), 4)
    assert loader.count() == 3
    with pytest.raises(DataError, match="has 3 samples"):
        len(loader)


def test_a_stream_that_counting_has_used_up_is_refused():
    class Queue:
        rows = iter(range(50))

        def __iter__(self):
            return self.rows

    loader = Loader(Queue(), 1)
    assert loader.count() == 50
    with pytest.raises(DataError, match="had to be read again"):
        epoch(loader)
