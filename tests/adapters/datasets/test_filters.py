import datetime
import itertools
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from samestep import ConfigError, DataError, Loader, StateError, Topology
from samestep.config.build import build_loader
from samestep.config.model import Config
from samestep.config.source import SourceConfig
from samestep.rows.filters import Filters
from samestep.sources.opening import open_data
from tests.adapters.datasets.support import check_marks, configured, load, read_all, write, write_tar

VALUES = {"stars": [None, 0, 3, 4], "score": [None, 1, 2.5, 3], "language": [None, "de", "en"]}


def some_rows(count, seed=0):
    draw = random.Random(seed)
    return [{"id": n, "text": f"row {n}"} | {k: draw.choice(v) for k, v in VALUES.items()} for n in range(count)]


def some_filters(draw):
    def condition():
        name, operator = draw.choice(list(VALUES)), draw.choice(["==", "!=", "<", "<=", ">", ">=", "in", "not in"])
        return name, operator, draw.sample(VALUES[name], 2) if "in" in operator else draw.choice(VALUES[name][1:])

    groups = [[condition() for _ in range(draw.randint(1, 2))] for _ in range(draw.randint(1, 3))]
    return groups[0] if len(groups) == 1 else groups


def kept_by_parquet(rows, filters):
    return pa.Table.from_pylist(rows).filter(pq.filters_to_expression(filters))["id"].to_pylist()


def test_conditions_mean_what_they_mean_to_parquet():
    draw, rows = random.Random(0), some_rows(40)
    for filters in (some_filters(draw) for _ in range(100)):
        parts = [rows[:1], pa.Table.from_pylist(rows[1:2]), rows[2:20], pa.Table.from_pylist(rows[20:])]
        verdicts = itertools.chain(*map(Filters(json.loads(json.dumps(filters))).verdicts, parts))
        assert list(itertools.compress(range(40), verdicts)) == kept_by_parquet(rows, filters), filters


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv", "arrow"])
def test_every_format_filters_by_columns_that_it_does_not_keep(suffix, tmp_path):
    rows, path = some_rows(60), tmp_path / f"a.{suffix}"
    if suffix == "arrow":
        with pa.ipc.new_stream(path, (table := pa.Table.from_pylist(rows)).schema) as writer:
            writer.write(table)
    else:
        write(path, [{k: v for k, v in row.items() if v is not None or suffix != "jsonl"} for row in rows])
    filters = [[("stars", ">", 3), ("score", "!=", 1)], [("language", "not in", ["de", "en"])]]
    entry = SourceConfig(path=suffix.removesuffix("l"), data_files=str(path), columns=["text"], filters=filters)
    kept = kept_by_parquet(rows, filters)
    assert read_all(entry) == [{"text": f"row {number}"} for number in kept]
    traces = [piece.trace for piece in open_data(entry).read(0, None, size=4, pass_index=0)]
    assert [number for trace in traces for number in trace.numbers] == kept
    assert sum(trace.stored_rows for trace in traces) == 60
    check_marks(entry)


def test_text_archives_and_folders_are_filtered_too(tmp_path):
    rows = some_rows(20)
    write(tmp_path / "a.txt", rows)
    assert read_all(configured(tmp_path, "txt", filters=[["text", "==", "row 3"]])) == [{"text": "row 3"}]
    shard = str(write_tar(tmp_path / "a.tar", [{"id": row["id"]} for row in rows]))
    entry = SourceConfig(path="webdataset", data_files=shard, columns=["__key__"], filters=[["json.id", ">", 17]])
    assert read_all(entry) == [{"__key__": "18"}, {"__key__": "19"}]
    (folder := tmp_path / "repository").mkdir()
    write(folder / "train.jsonl", [{"meta": {"year": 2000 + n}} for n in range(3)] + [{"meta": {}}])
    assert read_all(SourceConfig(path=str(folder), filters=[["meta.year", ">=", 2002]])) == [{"meta": {"year": 2002}}]


def test_parquet_filters_by_a_column_that_the_features_leave_out(tmp_path):
    write(tmp_path / "a.parquet", some_rows(9))
    entry = configured(tmp_path, "parquet", features={"text": "string"}, filters=[["id", "==", 4]])
    assert read_all(entry) == [{"text": "row 4"}]


@pytest.mark.parametrize("features", [None, {"id": "int64"}])
def test_parquet_is_filtered_by_dates_hashes_and_keys_and_a_wrong_key_is_refused(features, tmp_path):
    days = [datetime.date(2020 + n, 1, 1) for n in range(3)]
    table = {"id": [0, 1, 2], "day": days, "hash": pa.array([1, 2**63, 3], pa.uint64()), "text": ["{}"] * 3}
    pq.write_table(pa.table(table | {"meta": [{"year": 1}, {"year": 2}, None]}), tmp_path / "a.parquet")

    def kept(*condition):
        return [row["id"] for row in read_all(configured(tmp_path, "parquet", features=features, filters=[condition]))]

    assert kept("day", ">", "2021-06-01") == [2] and kept("hash", ">", 2) == [1, 2] and kept("meta.year", ">", 1) == [1]
    for name, message in ("meta.yaer", "Did you mean 'year'"), ("text.year", "has no keys"), ("idd", "no column"):
        with pytest.raises(ConfigError, match=message):
            kept(name, ">", 1)


@pytest.mark.parametrize("size", [1, 2, 8])
def test_stray_values_of_another_type_can_be_filtered_out(size, tmp_path):
    pairs = [(5, "en"), (2.5, 3), ("n/a", "en"), (None, [1]), (2**70, None), (4, {"a": 1})]
    write(tmp_path / "a.jsonl", [{"id": n, "stars": a, "meta": {"language": b}} for n, (a, b) in enumerate(pairs)])

    def kept(*filters):
        return [row["id"] for row in read_all(configured(tmp_path, "jsonl", filters=filters), size)]

    with pytest.raises(DataError, match="put the condition") as caught:
        kept(["stars", ">", 3])
    guard = json.loads(str(caught.value).partition("the condition ")[2].partition(" before")[0])
    assert kept(guard, ["stars", ">", 3]) == [0, 4, 5]
    assert kept(["meta.language", "in", ["en", "3"]]) == [0, 1, 2]
    assert kept(["meta.language", "not in", [None]]) == [0, 1, 2, 3, 5]


def test_a_packed_source_reads_the_columns_of_its_filters(tmp_path):
    write(tmp_path / "a.jsonl", [{"text": "Hello world" if n % 2 else None, "stars": n % 2} for n in range(20)])
    entry = {"path": "json", "data_files": str(tmp_path / "a.jsonl"), "filters": [["stars", ">", 0]]}
    config = Config.of({"data": {"a": entry}, "tokenizer": "openai-community/gpt2", "pack": {"seq_length": 3}})
    with build_loader(config, None, micro_batch_size=1, grad_accum_steps=1, topology=Topology(0, 1)) as loader:
        assert [batch["input_ids"].tolist() for batch in loader] == [[[15496, 995, 50256]]] * 10


@pytest.mark.parametrize(("suffix", "make"), [("jsonl", configured), ("parquet", configured), ("parquet", load)])
def test_other_filters_need_a_revision_which_repeats_and_loses_nothing(suffix, make, tmp_path):
    write(tmp_path / f"a.{suffix}", rows := some_rows(400), row_group_size=20)
    first, second = [("stars", ">", 3)], [("stars", ">", 0), ("language", "==", "de")]

    def loader(filters, **options):
        return Loader(make(tmp_path, suffix, filters=filters), 1, lanes=1, shuffle_buffer=8, **options)

    with loader(first) as old:
        before, state = [batch["id"].item() for batch in itertools.islice(old, 30)], old.state_dict()
    with pytest.raises(StateError, match=r"filters.*revise_at"), loader(second) as new:
        new.load_state_dict(state)
    with loader(second, revise_at=30) as new:
        new.load_state_dict(state)
        after = [batch["id"].item() for batch in new]
    wanted = set(kept_by_parquet(rows, second))
    assert len(set(before + after)) == len(before + after) and set(after) <= wanted
    # Rows that the first filter has passed over stay behind in this pass.
    assert wanted & set(kept_by_parquet(rows, first)) <= set(before + after)
    assert set(after) - set(kept_by_parquet(rows, first))


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        (["stars", ">", 3], "list of conditions"),
        ([["star", ">", 3]], "Did you mean 'stars'"),
        ([["stars", "=>", 3]], "operator"),
        ([["stars", "in", 3]], "a list of values"),
        ([["stars", "!=", None]], r"\[null\]"),
        ([["language", ">", 3]], r"(?s)a\.jsonl.*does not fit"),
    ],
)
def test_filters_that_cannot_work_are_refused(filters, message, tmp_path):
    write(tmp_path / "a.jsonl", some_rows(9))
    with pytest.raises((ConfigError, DataError), match=message):
        list(Loader(configured(tmp_path, "jsonl", filters=filters), 1))
