"""Rows and uses that are unusual, and must still give the right batch or a clear error."""

import json
import resource

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch

import samestep.rows.tables
from samestep import ConfigError, DataError, Loader, Pack, StateError, mix
from tests.support.data import Files, Job, document, samples_of


def first(data, size=2, **options):
    return next(iter(Loader(data, size, shuffle=False, repeat=True, **options)))


def as_stream(data):
    return mix({"only": (data, 1)})


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_packed_column_that_only_some_files_have_is_an_error(ranks):
    data = Files([8, 8], change=lambda row: row | ({"labels": row["input_ids"]} if row["id"] < 8 else {}))
    with pytest.raises(DataError, match=r"columns \['input_ids', 'labels'\], but file-1 has \['input_ids'\]"):
        Job(ranks).run(data, 1, pack=Pack(4), shuffle=False)


def test_a_file_of_empty_documents_packs_beside_others():
    data = Files([2, 2], change=lambda row: dict.fromkeys(["input_ids", "labels"], [7, 8] * (row["id"] < 2)))
    assert first(data, pack=Pack(2))["labels"].tolist() == [[-100, 8]] * 2


@pytest.mark.parametrize(("one", "other"), [(1, 0.5), ("a", b"a"), (1, "a"), ([1], ["a"])])
def test_sources_that_disagree_on_a_type_fail_on_every_try(one, other):
    loader = Loader(mix({"a": (pa.table({"x": [one]}), 1), "b": (pa.table({"x": [other]}), 1)}), 2, repeat=True)
    for _ in range(2):
        with pytest.raises(DataError, match=r"column 'x' holds .* in the source 'a', but .* in the source 'b'"):
            next(iter(loader))


@pytest.mark.parametrize("collate_fn", [None, lambda rows: {name: [row[name] for row in rows] for name in rows[0]}])
def test_more_bytes_than_an_arrow_array_holds_and_view_types_are_batched(monkeypatch, collate_fn):
    monkeypatch.setattr(samestep.rows.tables, "_MAX_BYTES", 1)
    table = pa.table({"file": [{"bytes": b"a"}, {"bytes": b"b"}], "name": pa.array(["a", "b"], pa.string_view())})
    assert samestep.rows.tables.whole(pa.concat_tables([table, table])["file"]).type == pa.struct(
        {"bytes": pa.large_binary()}
    )
    assert first(as_stream(table), 4, collate_fn=collate_fn)["name"] == ["a", "b", "a", "b"]
    assert first(table, collate_fn=collate_fn)["name"] == ["a", "b"]


@pytest.mark.parametrize("wrap", [lambda data: data, as_stream])
def test_floats_keep_their_precision(wrap):
    single = pa.float32()
    table = pa.table(
        {
            "null elsewhere": pa.array([0.5, 1, None], single),
            "nested": pa.array([[[0.5]]] * 3, pa.list_(pa.list_(single))),
            "struct": pa.array([{"x": 0.5}] * 3, pa.struct({"x": single})),
        }
    )
    batch = first(wrap(table))
    assert {batch["null elsewhere"].dtype, batch["nested"].dtype, batch["struct"]["x"].dtype} == {torch.float32}
    assert first(wrap(datasets.Dataset.from_dict({"x": [0.1]}).with_format("torch")))["x"].dtype == torch.float32


def test_python_values_come_through_unchanged():
    hashes, words = [2**63 + 1, 12345678901234567], [["a", "b"], ["c", "d"]]
    assert first(hashes).tolist() == hashes
    assert first([2**63 + 1, -1]) == [2**63 + 1, -1]
    assert first(words) == words
    assert first(pa.record_batch({"x": [1, 2]}))["x"].tolist() == [1, 2]


def test_workers_send_many_tensors_and_large_ones_with_few_descriptors():
    rows = [{"x": torch.full((20_000 + n,), n), "y": [n] * n} for n in range(300)]
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, hard))
    try:
        batch = first(rows, 300, num_workers=1, timeout=60)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    torch.testing.assert_close(batch["x"], [row["x"] for row in rows])
    assert batch["x"][0].add_(1).sum() == 20_000


def test_a_batch_that_cannot_leave_its_worker_is_an_error():
    with pytest.raises(DataError, match="must be picklable"):
        first([1, 2], num_workers=1, collate_fn=lambda rows: lambda: rows, timeout=60)


def test_gather_takes_a_tuple_batch_and_refuses_flattened_values():
    loader = Loader([(n, [n, n]) for n in range(5)], 4, shuffle=False, drop_last=False)
    assert [column.tolist() for column in [loader.gather(batch) for batch in loader][-1]] == [[4], [[4, 4]]]
    with pytest.raises(ConfigError, match="8 entries for 4 samples"):
        loader.gather(np.zeros(8))


def test_a_collate_fn_may_change_rows_that_padding_repeats():
    loader = Loader(Files([1]), 3, drop_last=False, collate_fn=lambda rows: [row.pop("id") for row in rows])
    assert list(loader) == [[0, 0, 0]]


def test_a_failed_seek_leaves_the_loader_where_it_was():
    loader = Loader(Files([20_000], change=lambda row: {"id": row["id"] + 0 // (row["id"] - 19_000)}), 2, shuffle=False)
    before = loader.state_dict()
    with pytest.raises(DataError, match="ZeroDivisionError"):
        loader.seek(19_500)
    assert loader.state_dict() == before
    assert samples_of(next(iter(loader))) == [0, 1]


@pytest.mark.parametrize("repeat", [False, True])
def test_changed_rows_are_noticed_from_a_state_at_a_rounds_border(repeat):
    _, state = Job(1, 4).run(Files([40]), 2, shuffle_buffer=8, repeat=repeat)
    with pytest.raises(StateError, match="not those that the state was saved with"):
        Job(1, 4).run(Files([40], change=lambda row: {"id": -1}), 1, state, shuffle_buffer=8, repeat=repeat)


def test_a_data_set_that_changes_with_the_epoch_resumes():
    class Curriculum:
        def __init__(self):
            self.epoch = 0

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return index + 100 * self.epoch

    loader, resumed = Loader(data := Curriculum(), 8), Loader(Curriculum(), 8)
    list(loader)
    data.epoch = 1
    resumed.load_state_dict(loader.state_dict())
    assert resumed.position == 8


def test_looking_at_samples_does_not_move_an_iterable_with_one_handle():
    class Rewinding:
        def __iter__(self):
            self.rows = iter(range(40))
            return (next(self.rows) for _ in range(40))

    loader, seen = Loader(Rewinding(), 4, shuffle=False, shuffle_buffer=8), []
    for batch in loader:
        seen += batch.tolist()
        assert loader.samples(1, 2)[0].row == 1
    assert seen == list(range(40))


def test_a_state_survives_json_tools_and_stays_small_under_a_long_schedule():
    rows = [document(n) for n in range(9)]
    data = mix({"a": (rows, {n: n + 1 for n in range(3000)}), "b": (rows, 1)})
    _, state = Job(1, 3000).run(data, 1, repeat=True, shuffle=False)
    assert len(json.dumps(state)) < 4000
    loader = Loader(rows, 9)
    loader.load_state_dict(json.loads(json.dumps(loader.state_dict()).replace("0.0", "0")))


def test_closing_after_an_epochs_last_batch_ends_the_loop():
    loader = Loader(range(4), 2)
    assert len([loader.close() for _ in loader]) == 2


def test_too_few_rows_from_getitems_are_an_error():
    class Short(list):
        def __getitems__(self, indices):
            return indices[1:]

    with pytest.raises(DataError, match="a row for each of 2 indices"):
        first(Short(range(4)))


@pytest.mark.parametrize("data", [Files, np.array(3), range(10**19)], ids=lambda data: type(data).__name__)
def test_what_only_looks_like_data_is_refused(data):
    with pytest.raises(ConfigError):
        Loader(data, 1)
