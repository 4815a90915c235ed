"""Held-out rows never come in training, and together with a pass they are the whole source."""

import gzip
import json
import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import concatenate_datasets, interleave_datasets, load_dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep import ConfigError, DataError, Loader, Pack, StateError, Topology, mix
from samestep.state.envelope import seal, unseal
from samestep.state.loader import LoaderState
from tests.support.data import Files, Job, through_json


def row(number):
    return {"id": number, "text": "word " * (number * 7 % 40), "input_ids": [number + 1] * (1 + number % 5)}


def write(path, numbers):
    rows = [row(number) for number in numbers]
    lines = "".join(json.dumps(each) + "\n" for each in rows).encode()
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, 50)
    else:
        path.write_bytes(gzip.compress(lines) if path.suffix == ".gz" else lines)


def corpus(folder, suffix, sizes):
    for number in range(len(sizes)):
        write(folder / f"{number:02}{suffix}", range(sum(sizes[:number]), sum(sizes[: number + 1])))
    return opened(folder, suffix)


def opened(folder, suffix):
    kind = "parquet" if suffix == ".parquet" else "json"
    return load_dataset(kind, data_files=str(folder / f"*{suffix}"), split="train", streaming=True)


def ids(loader):
    return [number for batch in loader for number in loader.gather([each["id"] for each in batch])]


def held(loader, name="data"):
    return ids(loader.validation()[name])


def loader_of(data, size=16, **options):
    return Loader(data, size, **{"collate_fn": list, "drop_last": False, "lanes": 8, "shuffle_buffer": 128} | options)


def generated():
    class Generated:
        def __iter__(self):
            return map(row, range(900))

    return Generated()


KINDS = {
    "parquet": lambda folder: corpus(folder, ".parquet", [600, 3, 297]),
    "one jsonl": lambda folder: corpus(folder, ".jsonl", [900]),
    "gzip": lambda folder: corpus(folder, ".jsonl.gz", [5, 500, 1, 94, 300]),
    "tiny files": lambda folder: corpus(folder, ".jsonl", [1, 2] * 45 + [765]),
    "batched map": lambda folder: corpus(folder, ".parquet", [450, 450]).map(dict, batched=True, batch_size=32),
    "indexed": lambda _: list(map(row, range(900))),
    "generator": lambda _: generated(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_pass_and_the_holdout_make_up_the_source(kind, tmp_path):
    data = KINDS[kind](tmp_path)
    loader = loader_of(data, holdout=150)
    validation = held(loader)
    assert len(validation) == 150
    for _ in range(2):
        assert sorted(ids(loader) + validation) == list(range(900))
    other = loader_of(data, holdout=150, seed=7, shuffle=False, lanes=3)
    assert sorted(ids(other) + held(other)) == list(range(900))
    assert held(other) == validation


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_the_holdout_of_a_sorted_file_comes_from_all_over_it_and_is_read_alone(suffix, tmp_path):
    seen = []
    data = corpus(tmp_path, suffix, [40_000]).map(lambda each: seen.append(each["id"]) or each)
    tenths = Counter(number // 4000 for number in held(loader_of(data, holdout=640)))
    assert all(50 <= tenths[tenth] <= 80 for tenth in range(10))
    assert len(set(seen)) < 5000


def test_an_unshuffled_file_keeps_its_order(tmp_path):
    trained = ids(loader_of(corpus(tmp_path, ".jsonl", [900]), holdout=100, shuffle=False))
    assert len(trained) == 800
    assert trained == sorted(trained)


@settings(max_examples=10, deadline=None)
@given(st.integers(1, 60), st.integers(1, 40), st.booleans(), st.integers(1, 3))
def test_a_resume_on_other_ranks_goes_on_in_the_same_order(holdout, stop, marks, ranks):
    def run(job, steps, state=None):
        return job.run(Files([40, 1, 25, 9], marks=marks), steps, state, holdout=holdout, repeat=True, lanes=3)

    whole, _ = run(Job(1, 6), 50)
    first, state = run(Job(1, 6), stop)
    assert first + run(Job(ranks, 6 // ranks), 50 - stop, state)[0] == whole
    assert len(set(whole)) == 75 - holdout


def revised(loader, data, **options):
    state = through_json(loader.state_dict())
    loader = loader_of(data, **{"holdout": 150, "revise_at": state["position"]} | options)
    loader.load_state_dict(state)
    return loader


def some(loader, batches):
    return [each["id"] for _, batch in zip(range(batches), loader, strict=False) for each in batch]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".jsonl.gz"])
@pytest.mark.parametrize("batches", [3, 20, 47])
def test_the_holdout_outlasts_revisions(suffix, batches, tmp_path):
    loader = loader_of(corpus(tmp_path, suffix, [500, 100, 300]).filter(lambda each: each["id"] % 7), holdout=150)
    validation, trained = held(loader), some(loader, batches)
    # A new file, no filter, another seed and other lanes.
    write(tmp_path / f"000{suffix}", range(900, 1100))
    loader = revised(loader, opened(tmp_path, suffix), seed=3, lanes=2)
    assert set(validation) <= set(wider := held(loader))
    trained += some(loader, 5)
    (tmp_path / f"01{suffix}").rename(tmp_path / "away")
    loader = revised(loader, opened(tmp_path, suffix))
    assert set(held(loader)) == set(wider) - set(range(500, 600))
    trained += some(loader, 5)
    (tmp_path / "away").rename(tmp_path / f"renamed{suffix}")
    loader = revised(loader, opened(tmp_path, suffix))
    trained += ids(loader)
    assert not set(trained) & set(validation)
    assert sorted(ids(loader) + wider) == list(range(1100))


def test_a_file_with_held_out_rows_may_grow_but_not_be_rewritten(tmp_path):
    loader = loader_of(corpus(tmp_path, ".jsonl", [500, 400]), holdout=150)
    validation = held(loader)
    some(loader, 4)
    write(tmp_path / "01.jsonl", range(500, 950))
    loader = revised(loader, opened(tmp_path, ".jsonl"))
    assert not set(ids(loader)) & set(validation)
    assert sorted(ids(loader) + validation) == list(range(950))
    write(tmp_path / "01.jsonl", range(510, 950))
    with pytest.raises(StateError, match=r"01\.jsonl holds \d+ held-out rows"):
        revised(loader, opened(tmp_path, ".jsonl"))


@pytest.mark.parametrize("options", [{}, {"pack": Pack(8)}], ids=str)
def test_indexed_data_keeps_its_holdout_when_it_grows(options):
    def tokens(loader):
        return {int(token) - 1 for batch in loader for each in batch for token in each["input_ids"]} - {-1}

    loader = loader_of(list(map(row, range(400))), holdout=150, **options)
    validation = tokens(loader.validation()["data"])
    next(iter(loader))
    state = revised(loader, grown := list(map(row, range(700))), **options).state_dict()
    loader = loader_of(grown, holdout=150, **options)
    loader.load_state_dict(through_json(state))
    assert not tokens(loader) & validation
    assert tokens(loader.validation()["data"]) == validation
    assert tokens(loader) == set(range(700)) - validation


@pytest.mark.parametrize("kind", ["gzip", "indexed"])
@pytest.mark.parametrize(("before", "after"), [(0, 50), (50, 0), (50, 60)])
def test_a_holdout_cannot_change_once_the_source_is_trained_on(kind, before, after, tmp_path):
    loader = loader_of(data := KINDS[kind](tmp_path), holdout=before)
    next(iter(loader))
    for revise_at in (None, 16):
        with pytest.raises(StateError, match="not even a revision accepts" if kind == "gzip" else "holdout"):
            revised(loader, data, holdout=after, revise_at=revise_at)


def test_the_sources_of_a_mix_have_holdouts_of_their_own(tmp_path):
    sources = {"files": (KINDS["gzip"](tmp_path), 1), "list": ([row(n) for n in range(1000, 1100)], 1)}
    loader = loader_of(mix(sources), holdout={"files": 30, "list": 10}, repeat=True)
    validation = held(loader, "files") + held(loader, "list")
    assert sorted({*some(loader, 120)}) == sorted({*range(900), *range(1000, 1100)} - set(validation))
    assert len(validation) == 40
    other = loader_of(mix(sources), holdout={"files": 30, "list": 10}, repeat=True, topology=Topology.simulated(1, 4))
    assert other.validation().keys() == sources.keys()


@pytest.mark.parametrize("kind", ["gzip", "indexed"])
def test_a_holdout_larger_than_the_source_is_refused(kind, tmp_path):
    with pytest.raises(ConfigError, match=r"holdout is 1,000 rows, but .* has only 900"):
        next(iter(loader_of(KINDS[kind](tmp_path), holdout=1000)))


def test_a_stream_that_shuffles_itself_is_refused():
    class Shuffling:
        def __iter__(self):
            return map(row, random.sample(range(900), 900))

    with pytest.raises(ConfigError, match="begins with other rows each time"):
        next(iter(loader_of(Shuffling(), holdout=10)))


@pytest.mark.parametrize(
    "repeated",
    [
        lambda data: data.repeat(3),
        lambda data: data.repeat(None).take(500),
        lambda data: concatenate_datasets([data, data]),
        lambda data: interleave_datasets([data.take(20), data.skip(20)], stopping_strategy="all_exhausted"),
    ],
    ids=["repeat", "endless", "listed twice", "oversampled"],
)
def test_a_stream_that_repeats_rows_within_a_pass_is_refused(repeated, tmp_path):
    with pytest.raises(ConfigError, match="a pass over it repeats rows"):
        next(iter(loader_of(repeated(corpus(tmp_path, ".jsonl", [50, 50])), holdout=10)))


def test_a_file_that_returns_with_more_rows_keeps_its_held_out_ones(tmp_path):
    loader = loader_of(corpus(tmp_path, ".jsonl", [500, 400]), holdout=150)
    validation = held(loader)
    some(loader, 2)
    (tmp_path / "01.jsonl").unlink()
    some(loader := revised(loader, opened(tmp_path, ".jsonl")), 2)
    write(tmp_path / "01.jsonl", range(500, 950))
    loader = revised(loader, opened(tmp_path, ".jsonl"))
    assert held(loader) == validation
    assert not set(ids(loader)) & set(validation)
    assert sorted(ids(loader) + validation) == list(range(950))


def test_going_back_to_the_start_after_a_revision_keeps_the_holdout():
    loader = loader_of(Files([40, 40]), holdout=20)
    validation = held(loader)
    some(loader, 1)
    loader = revised(loader, Files([40, 40, 90]), holdout=20)
    loader.seek(0)
    assert held(loader) == validation
    assert sorted(ids(loader) + validation) == list(range(170))


def test_validating_a_source_that_rests_does_not_change_its_later_order():
    def run(validates):
        def data(weight):
            return mix({"a": (Files([40] * 5), weight), "b": (Files([30], change=lambda _: {"id": -1}), 3)})

        options = {"holdout": 5, "repeat": True}
        some(loader := loader_of(data(1), **options), 2)
        some(loader := revised(loader, data(0), **options), 1)
        if validates:
            assert len(held(loader, "a")) == 5
        return some(revised(loader, data({0: 0, 64: 1}), revise_at=None, **options), 12)

    assert run(validates=True) == run(validates=False)


def test_a_holdout_of_all_rows_is_named_as_the_cause():
    with pytest.raises(DataError, match="beside its holdout of 80 rows"):
        ids(loader_of(Files([40, 40]), holdout=80))


@pytest.mark.parametrize("damage", [lambda runs: runs[1:], lambda runs: [runs[0]._replace(unit=9), *runs[1:]]])
def test_a_state_with_impossible_held_out_rows_is_refused(damage):
    some(loader := loader_of(Files([40, 40]), holdout=20), 1)
    saved = unseal(through_json(loader.state_dict()), "Loader", LoaderState)
    (source,) = saved.sources
    holdout = source.holdout.model_copy(update={"runs": damage(source.holdout.runs)})
    damaged = saved.model_copy(update={"sources": [source.model_copy(update={"holdout": holdout})]})
    with pytest.raises(StateError, match="its holdout does not fit"):
        loader.load_state_dict(seal("Loader", damaged))
