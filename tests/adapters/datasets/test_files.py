"""Files as people save them give the clean file's rows, or an error that names the file and the cause."""

import bz2
import codecs
import gzip
import json
import os
import re
import shutil
import zipfile

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Features, Value
from PIL import Image

from samestep import Loader
from samestep.config.source import SourceConfig
from samestep.errors import DataError
from samestep.runtime.faults import is_damage
from samestep.sources.opening import open_data
from tests.adapters.datasets.support import FORMATS, bag, check_marks, configured, load, loaded, pieces, read_all, write

TEXTS = ["plain", "naïve 日本語 עברית 🙂", 'a "quoted", word', "line\u2028separator\x0c", "007"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
SAVED_AS = {
    "BOM": lambda data: codecs.BOM_UTF8 + data,
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "CR": lambda data: data.replace(b"\n", b"\r"),
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n\n  \n"),
    "no last newline": lambda data: data.rstrip(b"\n"),
    "all": lambda data: codecs.BOM_UTF8 + b"\r\n" + data.replace(b"\n", b"\r\n\r\n"),
}
both_ways = pytest.mark.parametrize("source", [load, configured])


def clean(suffix):
    return [{"text": text} for text in TEXTS] if suffix == "txt" else ROWS


@both_ways
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "txt"])
@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.newest  # load_dataset of 4.8 fails on some of these.
def test_ways_of_saving_give_the_clean_rows(tmp_path, source, suffix, way):
    for name in "ab":
        path = write(tmp_path / f"{name}.{suffix}", ROWS)
        path.write_bytes(SAVED_AS[way](path.read_bytes()))
    assert read_all(source(tmp_path, suffix)) == clean(suffix) * 2


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "txt"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named_and_can_be_declared(tmp_path, suffix, encoding):
    path = write(tmp_path / f"a.{suffix}", [{"text": "café" if encoding == "cp1252" else "cafe"}] * 20)
    rows = read_all(configured(tmp_path, suffix))
    path.write_bytes(path.read_text().encode(encoding))
    with pytest.raises(DataError, match=rf"a\.{suffix}.*pass its `encoding`"):
        read_all(configured(tmp_path, suffix))
    assert read_all(configured(tmp_path, suffix, encoding=encoding)) == rows
    check_marks(configured(tmp_path, suffix, encoding=encoding))


@pytest.mark.parametrize("suffix", FORMATS)
def test_empty_files_are_skipped(tmp_path, suffix):
    (tmp_path / f"0.{suffix}").touch()
    if suffix == "parquet":
        pq.write_table(pa.table({"id": [], "text": []}), tmp_path / "1.parquet")
    else:
        (tmp_path / f"1.{suffix}").write_text("id,text\n" if suffix == "csv" else "\ufeff\n")
    with pytest.raises(DataError, match="no rows"):
        read_all(configured(tmp_path, suffix)) or open_data([])
    write(tmp_path / f"2.{suffix}", ROWS)
    assert read_all(configured(tmp_path, suffix)) == clean(suffix)
    write(tmp_path / f"-first.{suffix}", ROWS)
    assert read_all(load(tmp_path, suffix)) == clean(suffix) * 2


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_column_that_is_null_in_the_first_file_takes_the_later_type(tmp_path, suffix):
    write(tmp_path / f"a.{suffix}", [{"id": 0, "note": None}])
    write(tmp_path / f"b.{suffix}", [{"id": 1, "note": "x"}])
    write(tmp_path / f"c.{suffix}", [{"id": 2}])
    for source in load, configured:
        assert [row["note"] for row in read_all(source(tmp_path, suffix))] == [None, "x", None]


def test_json_keys_may_be_missing_in_any_file(tmp_path):
    write(tmp_path / "a.jsonl", [{"id": 0}])
    write(tmp_path / "b.jsonl", [{"id": 1, "meta": {"a": 1}}, {"meta": {"b": "x"}}])
    write(tmp_path / "c.jsonl", [{"meta": "7"}])
    assert read_all(configured(tmp_path, "jsonl")) == [
        {"id": 0, "meta": None},
        {"id": 1, "meta": {"a": 1}},
        {"id": None, "meta": {"b": "x"}},
        {"id": None, "meta": "7"},
    ]
    assert read_all(load(tmp_path, "jsonl")) == [{"id": 0}, *read_all(configured(tmp_path, "jsonl"))[1:]]
    assert read_all(load(tmp_path, "jsonl").select_columns("id")) == [{"id": id} for id in (0, 1, None, None)]


@both_ways
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("first", "second"),
    [(7, "007"), ("x", 7), (True, 1), (1, True), ([1], ["1"]), ({"a": 1}, {"a": "1"}), ({"a": 1}, {"b": 1})],
)
def test_files_that_disagree_on_a_type_keep_their_values(tmp_path, source, suffix, first, second):
    write(tmp_path / f"a.{suffix}", [{"code": first, "text": "a"}])
    write(tmp_path / f"b.{suffix}", [{"code": second, "text": "b"}])
    assert repr([row["code"] for row in loaded(source(tmp_path, suffix))]) == repr([first, second])
    assert read_all(configured(tmp_path, suffix, columns=["text"])) == [{"text": "a"}, {"text": "b"}]


def test_values_keep_their_spelling_and_precision(tmp_path):
    write(tmp_path / "a.jsonl", [{"text": "x"}])
    write(tmp_path / "b.jsonl", [{"text": "2020-01-01"}])
    assert read_all(configured(tmp_path, "jsonl")) == read_all(load(tmp_path, "jsonl"))
    assert read_all(load(tmp_path, "jsonl"))[1] == {"text": "2020-01-01"}
    write(tmp_path / "0.jsonl", [{"text": "2021-01-01"}])
    assert [row["text"] for row in read_all(configured(tmp_path, "jsonl"))] == ["2021-01-01", "x", "2020-01-01"]
    (tmp_path / "a.csv").write_text("code,n,x\n007,9007199254740993,1\n")
    (tmp_path / "b.csv").write_text("code,n,x\nabc,,1.5\n")
    expected = [{"code": "007", "n": 2**53 + 1, "x": 1}, {"code": "abc", "n": None, "x": 1.5}]
    assert read_all(load(tmp_path, "csv")) == expected
    assert read_all(load(tmp_path, "csv").shard(2, 0)) == expected[:1]
    pq.write_table(pa.table({"n": pa.array([1], pa.int32())}), tmp_path / "a.parquet")
    write(tmp_path / "b.parquet", [{"n": 2}])
    assert read_all(load(tmp_path, "parquet")) == [{"n": 1}, {"n": 2}]
    for value in 2**40, 2.5:
        write(tmp_path / "b.parquet", [{"n": value}])
        assert loaded(load(tmp_path, "parquet")) == [{"n": 1}, {"n": value}]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_declared_features_cast_as_in_datasets(tmp_path, suffix):
    write(tmp_path / f"a.{suffix}", [{"label": "good", "n": 1}, {"label": "bad", "n": 2}])
    data = load(tmp_path, suffix, features=Features(label=ClassLabel(names=["bad", "good"]), n=Value("float32")))
    assert read_all(data) == list(data) == [{"label": 1, "n": 1.0}, {"label": 0, "n": 2.0}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id;text\n1,5;a\n", "decimal=','"),
        ("id;text,x\n1;a,b\n", "Pass `sep`"),
        ("Export\nid,text\n1,a\n", "skiprows"),
        ("Export,\nid,text\n1,a\n", "skiprows"),
        ("id,text\n1,a\n2,b,c\n", "line 3"),
        ("id, text\n1, a\n", "skipinitialspace"),
        ("id,body\n1,a\n", "'body'"),
    ],
)
def test_a_csv_file_of_another_shape_is_named(tmp_path, content, cause):
    write(tmp_path / "a.csv", ROWS)
    (tmp_path / "b.csv").write_text(content)
    with pytest.raises(DataError, match=rf"b\.csv.*{cause}"):
        read_all(load(tmp_path, "csv"))


def test_a_spreadsheet_s_empty_rows_and_last_column_are_left_out(tmp_path):
    (tmp_path / "a.csv").write_text("id,text,\n1,a,\n,,\n2,,\n")
    assert read_all(load(tmp_path, "csv")) == [{"id": 1, "text": "a"}, {"id": 2, "text": None}]


@pytest.mark.parametrize("line", ['{"text": "a",}', "# note", "7", '{"text": "a"'])
@pytest.mark.parametrize("first", ['{"text": "a"}', '{"text": {"a": 1}}\n{"text": 2}'])
def test_a_line_that_is_no_json_object_is_shown(tmp_path, first, line):
    (tmp_path / "b.jsonl").write_text(f"{first}\n{line}\n")
    for _ in "alone", "after a clean file":
        with pytest.raises(DataError, match=rf"b\.jsonl: The line '{re.escape(line)}'.* is not one JSON object"):
            read_all(configured(tmp_path, "jsonl"))
        (tmp_path / "a.jsonl").write_text(first)


def test_options_of_the_builders_are_honoured(tmp_path, corpus):
    (tmp_path / "a.csv").write_text('title\n1;"two\nlines"\n2;\n')
    (tmp_path / "a.txt").write_text("one\ntwo\n\nthree\n")
    (tmp_path / "a.jsonl").write_text(json.dumps({"version": 1, "data": ROWS}, indent=1))
    for name, content in [("array", json.dumps(ROWS, indent=1)), ("strings", json.dumps(TEXTS))]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.jsonl").write_text(content)
    (tmp_path / "mixed").mkdir()
    write(tmp_path / "mixed" / "a.jsonl", [{"meta": {"a": 1}}, {"meta": {"b": [2]}}, {"meta": "c"}])
    for data in [
        load(tmp_path, "csv", sep=";", skiprows=1, column_names=["id", "text"]),
        load(tmp_path, "txt", keep_linebreaks=True),
        load(tmp_path, "txt", sample_by="paragraph"),
        load(tmp_path, "txt", sample_by="document"),
        load(tmp_path, "jsonl", field="data"),
        *(load(tmp_path / name, "jsonl") for name in ("array", "strings", "mixed")),
        load(corpus, "parquet", columns=["text"], filters=[("id", ">", 14), ("id", "!=", 205)]),
    ]:
        assert read_all(data) == list(data) != []
        check_marks(data, size=1)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "txt"])
def test_long_and_compressed_files_go_on_from_any_mark(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", [{"text": f"é{number} " * 30} for number in range(4000)])
    (tmp_path / f"b.{suffix}.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    (tmp_path / f"c.{suffix}.bz2").write_bytes(bz2.compress(path.read_bytes()[:0]))
    (tmp_path / f"c.{suffix}.zst").write_bytes(pa.compress(path.read_bytes(), "zstd", asbytes=True))
    with zipfile.ZipFile(tmp_path / "d.zip", "w") as archive:
        archive.write(path, f"one.{suffix}")
        archive.write(path, f"two.{suffix}")
    data = SourceConfig(path=FORMATS[suffix], data_files=f"{tmp_path}/*")
    assert read_all(data, 500) == list(load(tmp_path, suffix)) * 5
    check_marks(data, 500, most=5)


def test_a_late_mark_reads_nothing_of_the_start_of_a_file(tmp_path):
    rows = [{"text": f"{number} " * 30} for number in range(4000)]
    for suffix in "jsonl", "txt", "parquet":
        path = write(tmp_path / f"a.{suffix}", rows, row_group_size=100)
        stream = open_data(load(tmp_path, suffix).map(lambda row, index: {}, with_indices=True))
        *_, (_, mark), last = pieces(stream, 0, 100)
        before = path.stat()
        with path.open("r+b") as file:
            file.write(b"\xff" * 2000)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert list(pieces(stream, 0, 100, mark)) == [last]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "jsonl.gz"])
@pytest.mark.parametrize("damaged", ["a", "b"])
def test_a_cut_file_fails_when_its_unit_is_read_and_is_not_retried(tmp_path, suffix, damaged):
    for name in "ab":
        content = write(tmp_path / f"clean.{suffix.removesuffix('.gz')}", ROWS).read_bytes()
        content = gzip.compress(content) if suffix.endswith(".gz") else content
        (tmp_path / f"part-{name}.{suffix}").write_bytes(content[: -12 if name == damaged else None])
    stream = open_data(SourceConfig(path=FORMATS[suffix.removesuffix(".gz")], data_files=f"{tmp_path}/part-*"))
    assert next(pieces(stream, "ba".index(damaged), 8))[0] == ROWS
    with pytest.raises(DataError, match=f"part-{damaged}") as caught:
        list(pieces(stream, "ab".index(damaged), 8))
    assert is_damage(caught.value)


def test_a_file_that_changes_or_goes_during_the_run_is_named(tmp_path):
    paths = [write(tmp_path / f"{name}.jsonl", ROWS) for name in "ab"]
    stream = open_data(load(tmp_path, "jsonl"))
    paths[0].write_text("")
    paths[1].unlink()
    for unit, cause in enumerate([r"a\.jsonl.*now has 0", r"b\.jsonl.*No such file"]):
        with pytest.raises(DataError, match=cause):
            list(pieces(stream, unit, 8))


def test_lanes_share_a_parquet_file_by_row_groups_and_each_row_is_found_in_its_file(tmp_path):
    write(tmp_path / "a.parquet", [{"id": number} for number in range(4000)], row_group_size=250)
    loader = Loader(load(tmp_path, "parquet"), 1, lanes=4, shuffle_buffer=64)
    samples = loader.samples(0, 4000)
    assert len({sample.row["id"] // 1000 for sample in samples[:64]}) == 4
    assert [sample.origins[0][1:] for sample in samples] == [(f"{tmp_path}/a.parquet", s.row["id"]) for s in samples]
    assert sorted(sample.row["id"] for sample in samples) == list(range(4000))


@pytest.mark.parametrize("suffix", FORMATS)
def test_the_fingerprint_survives_a_move_and_is_pinned(tmp_path, corpus, suffix):
    moved = shutil.copytree(corpus, tmp_path / "elsewhere")
    here, there = (open_data(load(folder, suffix).shuffle().filter(bool).map(dict)) for folder in (corpus, moved))
    assert here.identity() == there.identity()
    assert here.matches({"pipeline": f"map < filter < {FORMATS[suffix]}", "units": 4})
    assert here.files() == there.files()
    assert here.files() == [(path.name, str(path.stat().st_size)) for path in sorted(corpus.glob(f"*.{suffix}"))]


def test_saved_marks_stay_readable(corpus):
    data = load(corpus, "jsonl").map(dict, batched=True, batch_size=4).skip(2)
    mark = [5, [28, [28, [[2, [None, 4]], 0]]]]
    assert [row for rows, *_ in pieces(open_data(data), 0, 4, mark) for row in rows] == list(data)[26:]
    assert list(pieces(open_data(data), 0, 4))[6][1][1] == [28, [28, [[2, ["row", 4, [None, 4]]], 0]]]


@both_ways
def test_features_saved_in_parquet_are_kept(tmp_path, source):
    features = Features(
        label=ClassLabel(names=["a"]),
        any=datasets.Json(),
        grid=datasets.Array2D((1, 2), "int8"),
        image=datasets.Image(),
    )
    row = {"label": 0, "any": {"a": [1]}, "grid": [[1, 2]], "image": Image.new("L", (1, 1), 9)}
    datasets.Dataset.from_list([features.encode_example(row)], features).to_parquet(tmp_path / "a.parquet")
    for data in source(tmp_path, "parquet"), load(tmp_path, "parquet").decode(num_threads=1):
        (found,) = read_all(data)
        assert {**found, "image": found["image"].getpixel((0, 0))} == {**row, "image": 9}


def test_arrow_files_are_units(tmp_path):
    for name in "ab":
        with pa.ipc.new_stream(tmp_path / f"{name}.arrow", pa.Table.from_pylist(ROWS).schema) as writer:
            writer.write(pa.Table.from_pylist(ROWS))
    stream = open_data(datasets.load_dataset("arrow", data_files=f"{tmp_path}/*", split="train", streaming=True))
    assert (stream.units, stream.unit_name(1), read_all(stream)) == (2, f"{tmp_path}/b.arrow", ROWS * 2)
    assert [name for name, _ in stream.files()] == ["a.arrow", "b.arrow"]


def test_arrow_files_of_both_forms_are_read_and_never_cast(tmp_path):
    def save(name, rows, new=pa.ipc.new_stream):
        with new(tmp_path / name, pa.Table.from_pylist(rows).schema) as writer:
            writer.write_table(pa.Table.from_pylist(rows), 2)

    (tmp_path / "0.arrow").touch()
    save("a.arrow", ROWS)
    save("b.arrow", ROWS, pa.ipc.new_file)
    source = SourceConfig(path="arrow", data_files=f"{tmp_path}/*")
    assert read_all(source) == ROWS * 2
    check_marks(source, size=3)
    save("c.arrow", [{"id": "007", "text": ""}])
    assert loaded(source) == [*ROWS, *ROWS, {"id": "007", "text": ""}]


def test_encoding_errors_can_replace_half_a_surrogate_pair(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"title": "cut \ud83d"}))
    assert read_all(configured(tmp_path, "jsonl")) == [{"title": "cut \ud83d"}]
    assert read_all(configured(tmp_path, "jsonl", encoding_errors="replace")) == [{"title": "cut ?"}]


def test_a_config_finds_the_columns_that_load_dataset_finds(tmp_path):
    write(tmp_path / "a.jsonl", [{"text": "x" * 5000, "n": 0}] * 600 + [{"text": "y", "n": 0.5, "url": "u"}])
    assert read_all(configured(tmp_path, "jsonl")) == list(load(tmp_path, "jsonl"))


def test_a_column_whose_sample_is_null_or_empty_takes_any_later_value(tmp_path):
    rows = [{"note": None, "tags": []}] * 9 + [{"note": "7", "tags": [{"a": 1}]}]
    write(tmp_path / "b.jsonl", rows[:1] * 50_000 + rows)
    (tmp_path / "a.jsonl").write_text(json.dumps(rows[0]))
    assert read_all(configured(tmp_path, "jsonl"), 1000)[-10:] == rows
    write(tmp_path / "a.parquet", [{"tags": []}])
    write(tmp_path / "b.parquet", [{"tags": ["x"]}])
    assert read_all(configured(tmp_path, "parquet")) == [{"tags": []}, {"tags": ["x"]}]


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: data.rename_column("turns", "messages").remove_columns("id"),
        lambda data: data.shuffle(0).select_columns("turns"),
        lambda data: data.map(lambda row: {"by": row["turns"][0]["by"]}).skip(1),
        lambda data: data.filter(lambda batch: [i % 2 for i in batch["id"]], batched=True, batch_size=4),
    ],
)
def test_a_json_array_of_uneven_objects_gives_values_and_not_json_text(tmp_path, change):
    rows = [{"id": i, "turns": [{"by": "user"}, {"by": "tool", "calls": [i]}]} for i in range(9)]
    (tmp_path / "a.jsonl").write_text(json.dumps(rows))
    expected = change(datasets.IterableDataset.from_generator(lambda: iter(rows)))
    assert bag(read_all(change(load(tmp_path, "jsonl")))) == bag(expected)
    check_marks(change(load(tmp_path, "jsonl")), size=2)


@pytest.mark.parametrize(("index", "content"), [("id", "id,x\n7,a\n"), (False, "id,x\n7,a\n"), (0, ",id,x\n0,7,a\n")])
def test_index_col_loses_no_named_column_and_adds_none(tmp_path, index, content):
    (tmp_path / "a.csv").write_text(content)
    assert read_all(load(tmp_path, "csv", index_col=index)) == [{"id": 7, "x": "a"}]
