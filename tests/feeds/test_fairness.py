"""Each step is a fair sample of data as people have it. The benchmarks measure that at full size."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from samestep import Loader, Pack, mix
from samestep.config.source import SourceConfig
from tests.support.data import Files

STEP = 256


def source(folder, sizes, suffix="jsonl", row_group_size=50):
    """Files whose rows are numbered through all of them."""
    folder.mkdir(exist_ok=True)
    for number, ids in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        rows, path = (
            [{"id": n, "text": f"{n * 2654435761:060x}"} for n in ids.tolist()],
            folder / f"{number:03}.{suffix}",
        )
        lines = (json.dumps(rows) if suffix == "json" else "".join(json.dumps(row) + "\n" for row in rows)).encode()
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size)
        else:
            path.write_bytes(gzip.compress(lines) if suffix.endswith("gz") else lines)
    return SourceConfig(path="parquet" if suffix == "parquet" else "json", data_files=f"{folder}/*")


def passes_of(data, count=1):
    with Loader(data, STEP, shuffle_buffer=1024, collate_fn=lambda rows: [row["id"] for row in rows]) as loader:
        return [np.array(list(loader)) for _ in range(count)]


def distance(steps, groups):
    """The total variation between a step's make-up and the corpus's, over the worst tenth of the steps."""
    whole = np.bincount(groups) / len(groups)
    each = [np.abs(np.bincount(groups[step], minlength=len(whole)) / STEP - whole).sum() / 2 for step in steps]
    return max(part.mean() for part in np.array_split(np.array(each), 10))


UNEVEN = np.random.default_rng(0).lognormal(4.5, 1, 200).astype(int) + 1


@pytest.mark.parametrize(
    ("sizes", "suffix"),
    [(UNEVEN, "jsonl"), (UNEVEN, "jsonl.gz"), ([30_000], "jsonl"), ([30_000], "parquet")],
    ids=["uneven files", "uneven compressed files", "one sorted file", "one sorted Parquet file"],
)
def test_steps_are_at_most_twice_as_far_from_the_corpus_as_those_of_a_global_shuffle(tmp_path, sizes, suffix):
    (steps,), rows = passes_of(source(tmp_path, sizes, suffix)), sum(sizes)
    tenths, shuffled = np.arange(rows) * 10 // rows, np.random.default_rng(0).permutation(rows)
    assert distance(steps, tenths) <= 2 * distance(shuffled[: steps.size].reshape(steps.shape), tenths)


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
def test_a_large_file_has_its_share_of_every_tenth_of_a_pass(tmp_path, suffix):
    (steps,) = passes_of(source(tmp_path, [11_100, *[300] * 63], suffix))
    assert [(tenth < 11_100).mean() for tenth in np.array_split(steps, 10)] == pytest.approx([0.37] * 10, abs=0.05)


def test_files_that_are_sorted_alike_are_entered_at_other_places_and_anew_in_each_pass(tmp_path):
    first, second = passes_of(source(tmp_path, [512] * 64, "parquet", row_group_size=32), 2)
    assert distance(first, np.arange(64 * 512) % 512 * 10 // 512) < 0.25
    assert len(np.intersect1d(first[:12], second[:12])) < 0.3 * first[:12].size


def test_a_mix_shares_its_lanes_by_weight():
    data = mix({"web": (Files([50] * 100), 81)} | {f"small {n}": (Files([50] * 4), 1) for n in range(19)})
    plans = Loader(data, 8, repeat=True).plan()
    assert [plan.lanes for plan in plans] == [1] * 19 + [52]


def test_best_fit_fills_the_samples_of_a_small_source():
    chats = [{"input_ids": np.ones(50 + number * 37 % 400, int)} for number in range(3000)]
    data = mix({"chat": (chats, 1), "web": ([{"input_ids": np.ones(4096, int)}] * 9, 499)})
    loader = Loader(data, 500, pack=Pack(4096, method="best_fit"), repeat=True, lanes=1)
    next(iter(loader))
    assert loader.stats()["chat/fill"] > 0.97


def test_a_step_of_packed_books_draws_on_many_of_them():
    books = [{"input_ids": np.full(5000, number + 1)} for number in range(100)]
    batch = next(iter(Loader(books, 128, pack=Pack(64))))
    assert len(batch["input_ids"].unique()) >= 40


def test_a_round_of_large_rows_is_bounded_in_bytes():
    class Books:
        fetched, text = 0, "x" * (1 << 20)

        def __len__(self):
            return 10_000

        def __getitem__(self, index):
            Books.fetched += 1
            return {"text": self.text}

    next(iter(Loader(mix({"books": (Books(), 1)}), 1, collate_fn=list, repeat=True, lanes=8)))
    assert 48 <= Books.fetched <= 256


def test_a_filter_that_keeps_few_rows_gives_a_batch_long_before_the_buffer_is_full():
    data = Files([4000] * 8, keep=lambda row: row["id"] % 1000 == 0)
    next(iter(Loader(data, 1, shuffle_buffer=64, repeat=True)))
    assert len(data.read_ids) < 32_000 / 4
