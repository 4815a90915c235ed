"""The sizes of sources, against plain counts of what was written."""

import gzip
import itertools
import json
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import load_dataset

import samestep
from samestep.errors import ConfigError, DataError
from samestep.feeds.stream import estimates, spots
from samestep.feeds.stream.estimates import count, estimate
from samestep.feeds.stream.reading import Reading
from samestep.runtime.exchange import LocalExchange
from samestep.runtime.settings import Settings
from tests.support.ranks import run_threads
from tests.support.tokenizers import words

PACK = samestep.Pack(64)


@pytest.fixture(autouse=True)
def small_budgets(monkeypatch):
    """So that a few megabytes are sampled as a large corpus is."""
    for name, value in {"_SMALL_TEXT_WORK": 0, "_SMALL_WORK": 0, "_TOKENIZED_BYTES": 1 << 18}.items():
        monkeypatch.setattr(estimates, name, value)
    monkeypatch.setattr(estimates, "_FIRST_LINE_POINTS", 64)
    monkeypatch.setattr(estimates, "_WINDOW_BYTES", 8 << 10)
    monkeypatch.setattr(spots, "_HEAD_BYTES", 4 << 10)


@pytest.fixture(scope="module")
def texts():
    """Sorted: later texts have longer words. Their lengths have a heavy tail."""
    random = np.random.default_rng(0)
    counts = random.lognormal(3.5, 1, 8000).astype(int) + 1
    return [" ".join(map(str, random.integers(10 ** (2 + n // 2000), size=each))) for n, each in enumerate(counts)]


def write(folder, texts, suffix, cuts=(100, 300, 4000, 4500)):
    for number, (start, stop) in enumerate(itertools.pairwise([0, *cuts, None])):
        path, lines = folder / f"{number}.{suffix}", (json.dumps({"text": text}) + "\n" for text in texts[start:stop])
        if suffix == "parquet":
            pq.write_table(pa.table({"text": texts[start:stop]}), path, 50)
        else:
            path.write_bytes((gzip.compress if "gz" in suffix else bytes)("".join(lines).encode()))
    kind = "parquet" if suffix == "parquet" else "json"
    return partial(load_dataset, kind, data_files=str(folder / f"*.{suffix}"), split="train", streaming=True)


def reading(data, **settings):
    return [Reading("web", data, Settings(**settings), 1)]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "jsonl.gz"])
def test_a_sample_of_sorted_uneven_files_is_within_3_percent_and_a_count_is_exact(tmp_path, texts, suffix):
    data = samestep.tokenize(
        write(tmp_path, texts, suffix, range(200, 8000, 200) if "gz" in suffix else [300])(), words()
    )
    tokens = sum(len(text.split()) + 1 for text in texts)
    (size,) = estimate(reading(data, pack=PACK), LocalExchange())
    assert size.margin > 0 and size.tokens == pytest.approx(tokens, 0.03) == size.samples * 64
    assert count(reading(data, pack=PACK), 2)[0][:3] == (tokens / 64, tokens, len(texts))


def test_the_numbers_do_not_depend_on_the_ranks_or_the_seed(tmp_path, texts):
    load = write(tmp_path, texts, "parquet")
    rows = [{"input_ids": [1] * len(text)} for text in texts]
    for make in (lambda: load().filter(lambda row: len(row["text"]) % 2), lambda: rows):
        alone = estimate(reading(make(), seed=1), LocalExchange())
        assert alone == estimate(reading(make(), seed=2, shuffle=False), LocalExchange())
    readings = [reading(load()) for _ in range(3)]
    together = run_threads(3, lambda topology: estimate(readings[topology.rank], topology.connect(60)))
    assert together == [estimate(reading(load()), LocalExchange())] * 3


def test_it_says_how_much_of_one_long_compressed_file_it_has_not_seen(tmp_path, texts):
    (size,) = estimate(reading(write(tmp_path, texts, "jsonl.gz", ())()), LocalExchange())
    assert size.unseen > 0.5 and size.rows == pytest.approx(len(texts), 0.7)


def test_truncation_and_the_padding_of_best_fit_are_in_the_size():
    rows = [{"input_ids": [1] * length, "labels": [-100, -100, *[1] * (length - 2)]} for length in [40, 100, 20] * 900]
    pack = samestep.Pack(64, method="best_fit", overflow="truncate")
    (size,) = estimate(reading(rows, pack=pack), LocalExchange())
    assert (size.samples, size.tokens) == pytest.approx((1800, 900 * 124), 0.03)
    assert size.truncated == pytest.approx(900, 0.1)


def test_the_padding_of_best_fit_holds_for_texts_with_unlike_tokens_per_character(tmp_path):
    texts = [("a " if number % 2 else "aaaaaaaaaaa ") * (33 + number % 9) for number in range(4000)]
    data = samestep.tokenize(write(tmp_path, texts, "jsonl")(), words())
    (size,) = estimate(reading(data, pack=samestep.Pack(64, method="best_fit")), LocalExchange())
    assert size.samples == pytest.approx(4000, 0.03)


def test_indexed_data_has_its_length():
    assert estimate(reading(list(range(100_003))), LocalExchange())[0][:3] == (100_003, None, 100_003)


def test_a_source_without_an_end_is_refused(monkeypatch):
    class Endless:
        def __iter__(self):
            return ({"number": number} for number in itertools.count())

    monkeypatch.setattr(estimates, "MOST_WORK", 1 << 20)
    with pytest.raises(ConfigError, match="size of 'web' cannot be estimated"):
        estimate(reading(Endless()), LocalExchange())


def test_damage_is_an_error_unless_it_is_skipped(tmp_path):
    load = write(tmp_path, ["a"] * 20, "jsonl", [10])
    with (tmp_path / "1.jsonl").open("a") as file:
        file.write("{broken\n")
    with pytest.raises(DataError, match=r"1\.jsonl"):
        estimate(reading(load()), LocalExchange())
    assert estimate(reading(load(), skip_bad_units=True), LocalExchange())[0].rows == 20
