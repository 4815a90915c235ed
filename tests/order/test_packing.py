from collections import Counter
from itertools import chain, groupby

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep import ConfigError, DataError, Loader, Pack, mix
from samestep.order.packing import plan
from tests.support.data import Files, Job

DOCS = [{"input_ids": [1, 2, 3]}, {"input_ids": []}, {"input_ids": [4, 5, 6, 7, 8, 9]}, {"input_ids": [10]}]


def whole_pass(data, pack, **options):
    batches = list(Loader(data, 1, pack=pack, drop_last=False, **options))
    return {name: torch.cat([batch[name] for batch in batches]).tolist() for name in batches[0]}


@pytest.mark.parametrize("data", [DOCS, pa.Table.from_pylist(DOCS)])
def test_the_rest_of_a_document_opens_the_next_sample(data):
    assert whole_pass(data, Pack(4), shuffle=False) == {
        "input_ids": [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 0, 0]],
        "position_ids": [[0, 1, 2, 0], [0, 1, 2, 3], [0, 0, 0, 1]],
        "labels": [[-100, 2, 3, -100], [-100, 6, 7, 8], [-100, -100, -100, -100]],
    }


@settings(max_examples=50)
@given(st.integers(1, 40), st.integers(1, 30), st.integers(1, 4), st.integers(0, 20))
def test_concat_loses_no_token_across_files_passes_and_a_resume(seq_length, shuffle_buffer, ranks, stop):
    data, options = Files([9, 0, 14, 2]), {"shuffle_buffer": shuffle_buffer, "repeat": True}
    expected = [token for row in chain(*data.content) for token in row["input_ids"]]
    first, state = Job(ranks).run(data, stop, pack=Pack(seq_length), **options)
    rest, _ = Job(2, 4).run(data, 2 * len(expected) // seq_length // 8 + 1, state, pack=Pack(seq_length), **options)
    tokens = list(chain(*first, *rest))
    for start in (0, len(expected)):
        assert sorted(tokens[start : start + len(expected)]) == expected


@given(st.integers(1, 30), st.integers(1, 30))
def test_best_fit_keeps_documents_whole_and_cuts_only_long_ones(seq_length, shuffle_buffer):
    data = Files([9, 0, 14, 2], arrow=True)
    samples = whole_pass(data, Pack(seq_length, method="best_fit"), shuffle_buffer=shuffle_buffer)["input_ids"]
    found = [tuple(run) for sample in samples for _, run in groupby(filter(None, sample), lambda token: token // 100)]
    documents = [row["input_ids"] for row in chain(*data.content)]
    expected = [tuple(doc[at : at + seq_length]) for doc in documents for at in range(0, len(doc), seq_length)]
    assert Counter(found) == Counter(expected)


def test_best_fit_fills_99_percent_with_documents_of_usual_lengths():
    lengths = np.random.default_rng(0).lognormal(5.9, 1.0, 8192).astype(np.int64) + 1
    _, cells = plan(Pack(2048, method="best_fit"), lengths, 0)
    assert lengths.sum() / cells > 0.99


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_aligned_columns_travel_along_and_others_stay_behind(convert):
    lists = {"tokens": [1, 2, 3], "labels": [-100, -100, 3], "weight": [0.5, 0.5, 1.0], "attention_mask": [1, 1, 1]}
    row = {name: convert(values) for name, values in lists.items()} | {"id": 7, "tags": ["a"]}
    assert whole_pass([row, row], Pack(7, "tokens")) == {
        "tokens": [[1, 2, 3, 1, 2, 3, 0]],
        "labels": [[-100, -100, 3, -100, -100, 3, -100]],
        "weight": [[0.5, 0.5, 1, 0.5, 0.5, 1, 0]],
        "position_ids": [[0, 1, 2, 0, 1, 2, 0]],
    }


def test_a_source_without_labels_is_labelled_by_its_tokens_in_a_mix():
    data = mix({"a": ([{"input_ids": [1, 2]}], 1), "b": ([{"input_ids": [3, 4], "labels": [8, 9]}], 1)})
    assert next(iter(Loader(data, 2, pack=Pack(2), repeat=True)))["labels"].tolist() == [[-100, 2], [-100, 9]]


def test_a_collate_fn_gets_packed_samples_and_stats_give_the_fill():
    loader = Loader(DOCS, 1, pack=Pack(8, method="best_fit"), collate_fn=list, shuffle=False)
    assert [rows[0]["input_ids"].tolist() for rows in loader] == [[1, 2, 3, 0, 0, 0, 0, 0], [4, 5, 6, 7, 8, 9, 10, 0]]
    assert loader.stats()["data/fill"] == 10 / 16


@pytest.mark.parametrize("arrow", [False, True])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, r"no column 'input_ids' to pack, only \['text'\]"),
        ({"input_ids": "a"}, "list of numbers"),
        ({"input_ids": [1, None]}, "list of numbers"),
        ({"input_ids": [1, 2], "labels": [1]}, "'labels' is not as long"),
        ({"input_ids": [1, 0], "attention_mask": [1, 0]}, "padded already"),
    ],
)
def test_what_cannot_be_packed_is_named(row, message, arrow):
    with pytest.raises(DataError, match=message):
        whole_pass(pa.Table.from_pylist([row]) if arrow else [row], Pack(4))


def test_a_misspelt_method_gets_a_suggestion():
    with pytest.raises(ConfigError, match="Did you mean 'best_fit'"):
        Pack(4, method="bestfit")
