"""A value is the one in its file, whatever the other rows and files hold."""

import csv
import datetime
import decimal
import gzip
import io
import json
import math
import random
import struct
import uuid

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from datasets import Features, List, Value, concatenate_datasets, interleave_datasets
from PIL import Image

from samestep import Loader, Pack, mix, tokenize
from samestep.config.source import SourceConfig
from samestep.errors import Damaged, DataError
from samestep.runtime.faults import is_damage
from samestep.sources.opening import open_data
from samestep_adapters.datasets.formats import csv_files, line_files
from tests.adapters.datasets.support import FORMATS, bag, check_marks, configured, load, loaded, pieces, read_all, write
from tests.support.ranks import run_threads

both_ways = pytest.mark.parametrize("source", [load, configured])
SPELLINGS = [
    *["null", "true", "false", "0", "-0", "1", "1.0", "-0.0", "1E2", "1e400", "5e-324", "NaN", "-Infinity"],
    *[str(number) for number in (2**53 + 1, 2**63, 2**64 - 1, -(2**63) - 1, 10**40)],
    *['""', '"7"', '"2020-01-02"', '"2020-01-02T01:00:00+02:00"', r'"\ud83d"', r'"\ud83d\ude42\u0000"', '"é\u2028"'],
]
GPT2 = "openai-community/gpt2"


def spelled(rng, depth):
    """The text of a JSON value."""
    kind = rng.randrange(6 if depth else 4)
    if kind == 0:
        number = struct.unpack("d", rng.randbytes(8))[0]
        return f"{number:.{rng.randint(1, 30)}e}" if math.isfinite(number) else "Infinity"
    if kind < 4:
        return rng.choice(SPELLINGS)
    items = [spelled(rng, depth - 1) for _ in range(rng.randrange(3))]
    return f"[{','.join(items)}]" if kind == 4 else "{" + ",".join(f'"{rng.choice("ab")}": {x}' for x in items) + "}"


@pytest.mark.parametrize("seed", range(40))
def test_json_values_are_those_of_python_s_json(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("samestep_adapters.datasets.formats.json_files.CHUNK_BYTES", 200)
    rng, lines = random.Random(seed), ['{"id": 0, "a": 1, "b": [1]}']
    (tmp_path / "0.jsonl").write_text(lines[0])
    for name in "123":
        # Columns are mostly even, as in real files, so that Arrow's own types meet each other.
        usual, start = [spelled(rng, 1), f"[{spelled(rng, 0)}, {spelled(rng, 0)}]"], len(lines)
        for _ in range(rng.randint(1, 30)):
            a, b = (each if rng.random() < 0.9 else spelled(rng, 3) for each in usual)
            lines.append(f'{{"id": {len(lines)}, "a": 0, "a": {a}, "b": {b}}}')
        text = "\n".join(lines[start:]) if rng.random() < 0.7 else f"[{','.join(lines[start:])}]"
        (tmp_path / f"{name}.jsonl").write_text(text, encoding="utf-8")
    data = load(tmp_path, "jsonl")
    data = rng.choice([data, data.map(dict), data.filter(bool).map(dict, batched=True), configured(tmp_path, "jsonl")])

    def rank(topology):
        options = {"lanes": 2, "shuffle_buffer": 16, "drop_last": False, "topology": topology}
        with Loader(data, 3, collate_fn=list, **options) as loader:
            return [row for batch in loader for row in loader.gather(batch)]

    rows = sorted(run_threads(2, rank)[0], key=lambda row: row["id"])
    assert repr(rows) == repr([json.loads(line) for line in lines])
    assert sum(len(batch["id"]) for batch in Loader(data, 1)) == len(lines)


@pytest.fixture
def untidy(tmp_path):
    """Rows whose late keys and types lie beyond any sample, beside one plain file."""
    rows = [{"text": f"row {n}", "n": n, "day": "2020-01-02", "meta": {"a": 1}, "note": None} for n in range(8)]
    rows[5] |= {"n": 5.5, "day": "2020-01-02T01:00:00+02:00", "meta": {"b": [1, "x"]}, "rare": 2**64 - 1}
    rows[6] |= {"n": "006", "meta": "none", "note": ["x"]}
    write(tmp_path / "00.jsonl", rows[:5])
    write(tmp_path / "01.jsonl", rows[5:])
    for number in range(2, 18):
        write(tmp_path / f"{number:02}.jsonl", rows[:1])
    return rows + rows[:1] * 16


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: data.map(dict).filter(bool),
        lambda data: data.rename_column("n", "m").filter(bool).rename_column("m", "n"),
        lambda data: data.cast_column("text", Value("large_string")),
        lambda data: data.shuffle(0, buffer_size=4).take(99),
        lambda data: concatenate_datasets([data.take(3), data.skip(3)]),
        lambda data: concatenate_datasets([data.map(dict)]),
        lambda data: interleave_datasets(
            [data.skip(2), data.take(2)], None, 0, None, None, "all_exhausted_without_replacement"
        ),
    ],
)
def test_no_step_casts_to_a_guessed_type(tmp_path, untidy, change):
    found = read_all(change(load(tmp_path, "jsonl")))
    assert sorted(json.dumps(row, sort_keys=True) for row in found) == sorted(
        json.dumps(row, sort_keys=True) for row in untidy
    )
    check_marks(change(load(tmp_path, "jsonl")), size=2, most=2)


@both_ways
def test_columns_that_nobody_uses_stop_nothing(tmp_path, untidy, source):
    assert loaded(source(tmp_path, "jsonl")) == untidy
    assert sum(len(batch["text"]) for batch in Loader(source(tmp_path, "jsonl"), 4)) == len(untidy)
    tokens = tokenize(source(tmp_path, "jsonl"), GPT2)
    assert [(row["n"], row.get("rare")) for row in loaded(tokens)] == [(row["n"], row.get("rare")) for row in untidy]
    assert sum(batch["input_ids"].numel() for batch in Loader(tokens, 1, pack=Pack(3))) == 3 * len(untidy)
    other = tokenize(write(tmp_path / "other.csv", [{"text": "a b", "url": "u"}]) and source(tmp_path, "csv"), GPT2)
    assert len(next(iter(Loader(mix({"a": (tokens, 1), "b": (other, 1)}), 60, repeat=True)))["input_ids"]) == 60


@pytest.mark.parametrize("before", [lambda data: data, lambda data: data.filter(bool)])
def test_removing_all_columns_removes_a_rare_one_too(tmp_path, untidy, before):
    data = load(tmp_path, "jsonl")
    data = before(data).map(lambda batch: {"x": batch["text"] * 2}, batched=True, remove_columns=data.column_names)
    assert sorted(map(str, read_all(data))) == sorted(str({"x": row["text"]}) for row in untidy * 2)


@pytest.mark.parametrize("form", [None, "torch"])
def test_whole_numbers_among_floats_are_floats_in_a_batch(tmp_path, untidy, form):
    write(tmp_path / "00.jsonl", [{"n": n, "meta": {str(n): 1}} for n in (1, 0, 0.5, 1)])
    data = load(tmp_path, "jsonl").take(4).with_format(form)
    batches = [batch["n"] for batch in Loader(data, 2, shuffle=False)]
    assert [batch.dtype for batch in batches] == [torch.float32 if form else torch.float64] * 2
    assert [list(row["meta"]) for row in loaded(data)] == [["1"], ["0"], ["0.5"], ["1"]]


@pytest.mark.parametrize("change", [lambda data: data, lambda data: data.map(dict)])
def test_a_cast_to_floats_applies_where_floats_were_guessed_too(tmp_path, change):
    write(tmp_path / "a.jsonl", [{"label": 0.5, "weights": [0.5]}] * 5)
    write(tmp_path / "b.jsonl", [{"label": 1, "weights": [1]}])
    data = change(load(tmp_path, "jsonl").cast_column("label", Value("float64")))
    assert repr(loaded(data)[5]) == repr({"label": 1.0, "weights": [1]})
    whole = load(tmp_path, "jsonl")
    assert repr(loaded(change(whole.cast(whole.features)))[5]) == repr({"label": 1.0, "weights": [1.0]})
    assert repr(loaded(change(whole))[5]) == repr({"label": 1, "weights": [1]})
    joined = concatenate_datasets([load(tmp_path, "jsonl").map(lambda row: {"label": min(row["label"], 1)})])
    assert repr([row["label"] for row in loaded(joined.cast_column("label", Value("float64")))[5:]]) == "[1.0]"
    assert repr(loaded(configured(tmp_path, "jsonl"))[5]) == repr({"label": 1, "weights": [1]})


@both_ways
def test_a_row_with_another_key_in_place_of_a_known_one_keeps_it(tmp_path, source):
    for number in range(17):
        write(tmp_path / f"{number:02}.jsonl", [{"a": 1}, {"a": "x"}, *[{"b": 2}] * (number == 1)])
    assert {"a": None, "b": 2} in loaded(source(tmp_path, "jsonl"))


@pytest.mark.parametrize(
    ("suffix", "content", "rows"),
    [
        ("jsonl", '[{"m": {"a": "x"}, "id": 1}, {"m": {"b": 1}, "id": "a7"}]', None),
        ("jsonl", '[{"day": "2020-01-01T10:00:00+02:00"}]', None),
        ("csv", "t;l\na;1\n", [{"t": "a", "l": 1}]),
    ],
)
@pytest.mark.parametrize("join", [concatenate_datasets, interleave_datasets])
def test_joining_changes_no_value_and_adds_no_column(tmp_path, join, suffix, content, rows):
    (tmp_path / f"a.{suffix}").write_text(content)
    assert repr(loaded(join([load(tmp_path, suffix)]))) == repr(rows or json.loads(content))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ('id,"text; raw"\nx,"a; b"\n', {}),
        ("a|b,c\nx|y,z\n", {"sep": ","}),
        ("id,text\ra,x\r\r,z\r", {}),
        ("a,b\n" + "".join(f"{' ' * 50}é{n},y\n" for n in range(30_000)), {}),
        ("a,b\n" + "".join(f"{' ' * 5000}x,{'é' * 70_000 * (n % 7 == 0)}\n" for n in range(150)), {}),
        ("a,b\nx,y\nz,w\n", {"engine": "python"}),
    ],
    ids=["quoted header", "given comma", "blank CR line", "indents", "indents and long lines", "other engine"],
)
def test_csv_cells_are_those_of_python_s_csv(tmp_path, content, options):
    (tmp_path / "a.csv").write_bytes(content.encode())
    rows = csv.DictReader(io.StringIO(content, newline=""))
    expected = [{name: cell or None for name, cell in row.items()} for row in rows]
    assert bag(read_all(configured(tmp_path, "csv", **options), 5000)) == bag(expected)


def test_weights_that_are_whole_in_one_file_are_packed(tmp_path):
    write(tmp_path / "a.jsonl", [{"input_ids": [1, 2], "weights": [1, 1]}])
    write(tmp_path / "b.jsonl", [{"input_ids": [3, 4], "weights": [0.5, 1], "rare": [7]}])
    for lanes in 1, 2:
        (batch,) = Loader(load(tmp_path, "jsonl"), 2, pack=Pack(2), shuffle=False, lanes=lanes)
        assert batch["weights"].tolist() == [[1, 1], [0.5, 1]]


def test_declared_types_are_applied_to_any_json(tmp_path):
    rows = [
        {"at": "2020-01-02", "hash": 2**64 - 1, "id": 7, "meta": {"a": 1, "b": 2}, "x": [1]},
        {"at": "2020-01-02T01:00:00Z", "hash": 1, "id": "x", "meta": math.nan, "x": [0.5]},
    ]
    write(tmp_path / "a.jsonl", rows)
    features = Features(at=Value("timestamp[s]"), hash=Value("uint64"), id=Value("string"), meta={"a": Value("int8")})
    features["x"] = List(Value("float32"))
    expected = [
        {"at": datetime.datetime(2020, 1, 2), "hash": 2**64 - 1, "id": "7", "meta": {"a": 1}, "x": [1.0]},
        {"at": datetime.datetime(2020, 1, 2, 1), "hash": 1, "id": "x", "meta": None, "x": [0.5]},
    ]
    assert repr(read_all(load(tmp_path, "jsonl", features=features))) == repr(expected)
    with pytest.raises(DataError, match="'x' does not fit the declared type") as caught:
        read_all(configured(tmp_path, "jsonl", features={"x": ["int32"]}))
    assert not isinstance(caught.value, Damaged)


@both_ways
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "txt"])
def test_long_lines_are_read_up_to_the_limit(tmp_path, monkeypatch, source, suffix):
    write(tmp_path / f"a.{suffix}", rows := [{"text": "short"}])
    write(tmp_path / f"b.{suffix}", long := [{"text": "word " * 500_000}, {"text": "short"}])
    assert read_all(source(tmp_path, suffix)) == rows + long
    monkeypatch.setattr(line_files, "_LONGEST_LINE_BYTES", 1 << 20)
    with pytest.raises(DataError, match=rf"b\.{suffix}.*more than 1 MiB"):
        read_all(source(tmp_path, suffix))


def test_a_json_array_may_be_one_line_of_any_length(tmp_path, monkeypatch):
    monkeypatch.setattr(line_files, "_LONGEST_LINE_BYTES", 1 << 10)
    (tmp_path / "a.jsonl").write_text(json.dumps(rows := [{"text": "word " * 100}] * 1000))
    assert read_all(configured(tmp_path, "jsonl"), 500) == rows


@both_ways
@pytest.mark.parametrize("separator", ",;\t|")
def test_csv_text_stays_as_written_and_numbers_are_numbers(tmp_path, source, separator):
    rows = [
        {"word": "NA", "code": "00417", "phone": "+4930", "n": "1", "x": "0.5", "ok": "True"},
        {"word": "null", "code": "None", "phone": "N/A", "n": "NA", "x": "NaN", "ok": "null"},
        {"word": "a, b; c", "code": "12", "phone": "", "n": str(2**53 + 1), "x": "2", "ok": "false"},
    ]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=separator)
        writer.writeheader()
        writer.writerows(rows)
    rows[0] |= {"n": 1, "x": 0.5, "ok": True}
    rows[1] |= {"n": None, "x": None, "ok": None}
    rows[2] |= {"phone": None, "n": 2**53 + 1, "x": 2.0, "ok": False}
    assert repr(loaded(source(tmp_path, "csv"))) == repr(rows)
    twice = concatenate_datasets([load(tmp_path, "csv", sep=separator)] * 2)
    assert repr(loaded(twice)) == repr(rows * 2)


@both_ways
def test_one_text_cell_makes_a_csv_column_text_or_alone_stays_text_beyond_the_sample(tmp_path, monkeypatch, source):
    cells = [["1.50", "007"] if number == 1 else ["1"] for number in range(17)]
    for number, column in enumerate(cells):
        write(tmp_path / f"{number:02}.csv", [{"n": each, "big": 2**64 if number == 1 else 1} for each in column])
    written = [each for column in cells for each in column]
    assert [row["n"] for row in loaded(source(tmp_path, "csv"))] == written
    monkeypatch.setattr(csv_files, "SAMPLE_BYTES", 0)
    assert repr([row["n"] for row in loaded(source(tmp_path, "csv"))]) == repr([1, 1.5, "007", *[1] * 15])
    assert [row["n"] for row in loaded(source(tmp_path, "csv", features=Features(n=Value("string"))))] == written
    assert [row["n"] for row in loaded(source(tmp_path, "csv", na_values=["007"]))][:3] == [1, 1.5, None]
    assert [row["big"] for row in loaded(load(tmp_path, "csv").select_columns("big"))][:2] == [1, 2**64]


@both_ways
def test_text_far_down_a_csv_column_of_numbers_stops_nothing_unless_numbers_are_declared(tmp_path, source):
    rows = [{"text": "w" * 500, "code": number, "ok": True} for number in range(5000)]
    for row, text in zip(rows[4700::100], ["N1 9GU", "007", "n/a yet"], strict=True):
        row.update(code=text, ok=text)
    assert write(tmp_path / "a.csv", rows).stat().st_size > line_files.SAMPLE_BYTES
    data = source(tmp_path, "csv")
    for size in 7, 4096:
        assert repr(read_all(data, size)) == repr(rows)
    assert [code for batch in Loader(data, 100, shuffle=False) for code in batch["code"]] == [r["code"] for r in rows]
    assert len(loaded(tokenize(data, GPT2))) == len(rows)
    with pytest.raises(DataError, match="'code' does not fit the declared type"):
        loaded(source(tmp_path, "csv", features=Features(code=Value("int64"))))


def test_a_batched_map_under_numpy_gets_mixed_and_uneven_values_as_they_are(tmp_path):
    rows = [{"answer": [1, "a", "7"][n % 3], "chat": [{"role": "user"}, {"tool": "x"}][: n % 2 + 1]} for n in range(6)]
    write(tmp_path / "a.jsonl", rows)
    found = loaded(load(tmp_path, "jsonl").with_format("numpy").map(dict, batched=True))
    assert [{"answer": row["answer"], "chat": list(row["chat"])} for row in found] == rows


JOINS = [
    concatenate_datasets,
    lambda both: interleave_datasets(both, stopping_strategy="all_exhausted_without_replacement"),
    lambda both: concatenate_datasets(both).shuffle(seed=3, buffer_size=4),
    lambda both: concatenate_datasets([each.shuffle(seed=3, buffer_size=4) for each in both]),
]


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("kind", ["bool", "float64", "string"])
def test_a_cast_applies_before_and_after_joining(tmp_path, join, suffix, kind):
    for number in range(3):
        write(tmp_path / f"{number}.{suffix}", [{"n": row % 2} for row in range(8)])
    data, features = load(tmp_path, suffix).map(dict), Features(n=Value(kind))
    expected = bag({"n": features["n"].encode_example(row % 2)} for row in range(48))
    assert bag(read_all(join([data, data]).cast(features))) == expected
    assert bag(read_all(join([data.cast(features)] * 2))) == expected


@pytest.mark.parametrize("join", JOINS)
def test_joining_casts_nothing_to_what_a_map_s_first_rows_held(tmp_path, join):
    for number in range(3):
        write(tmp_path / f"{number}.parquet", [{"n": row} for row in range(40)])

    def change(row):
        return {"n": row["n"] + 0.5 if row["n"] > 35 else row["n"], "name": "text" if row["n"] < 38 else 7}

    data = load(tmp_path, "parquet").map(change)
    assert bag(read_all(join([data, data]))) == bag([change({"n": n}) for n in range(40)] * 6)


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_cast_that_makes_two_data_sets_agree_applies(tmp_path, suffix):
    both = []
    for name, value in ("a", 7), ("b", "x"):
        (tmp_path / name).mkdir()
        write(tmp_path / name / f"0.{suffix}", [{"id": value}])
        both.append(load(tmp_path / name, suffix))
    both[0] = both[0].cast(Features(id=Value("string")))
    assert read_all(concatenate_datasets(both)) == [{"id": "7"}, {"id": "x"}]


def test_rows_of_one_shape_stay_in_arrow_s_own_types(tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": None}]
    write(tmp_path / "a.jsonl", rows := [{"messages": turns, "meta": {"n": 1}}, {"messages": [], "meta": None}])
    (table, *_), *_ = open_data(load(tmp_path, "jsonl")).read(0, None, size=8, pass_index=0)
    assert table.schema.types == pa.Table.from_pylist(rows).schema.types
    write(tmp_path / "b.jsonl", other := [{"messages": [{"content": "Hi", "role": "user"}], "meta": {"n": 1.0}}])
    with Loader(load(tmp_path, "jsonl"), 3, shuffle=False, lanes=1, collate_fn=list) as loader:
        assert repr(list(loader)) == repr([rows + other])


def test_a_declared_label_may_be_a_word_for_no_value(tmp_path):
    (tmp_path / "a.csv").write_text("label,n\nNone,007\nmild,NA\n")
    features = Features(label=datasets.ClassLabel(names=["mild", "None"]), n=Value("int32"))
    assert read_all(load(tmp_path, "csv", features=features)) == [{"label": 1, "n": 7}, {"label": 0, "n": None}]


def test_csv_options_for_values_are_honoured(tmp_path):
    (tmp_path / "a.csv").write_text("n;ok;word;code\n1.234,5;ja;-;007\n-;nein;x;008\n")
    options = {"decimal": ",", "thousands": ".", "true_values": ["ja"], "false_values": ["nein"], "na_values": ["-"]}
    data = load(tmp_path, "csv", sep=";", converters={"code": int}, **options)
    assert read_all(data) == [
        {"n": 1234.5, "ok": True, "word": None, "code": 7},
        {"n": None, "ok": False, "word": "x", "code": 8},
    ]


ARROW_VALUES = [
    (pa.map_(pa.string(), pa.int32()), [("a", 1)]),
    (pa.list_(pa.map_(pa.int8(), pa.list_(pa.string()))), [[(1, ["a"])]]),
    (pa.struct({"m": pa.map_(pa.string(), pa.string()), "x": pa.float32()}), {"m": [("a", "b")], "x": 0.5}),
    *((kind(9, 2), decimal.Decimal("1.25")) for kind in (pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256)),
    (pa.duration("ns"), datetime.timedelta(1)),
    (pa.time32("ms"), datetime.time(1)),
    (pa.date64(), datetime.date(2020, 1, 2)),
    (pa.timestamp("ns", "Europe/Paris"), 1),
    (pa.float16(), 0.5),
    (pa.uint64(), 2**64 - 1),
    (pa.uint32(), 2**32 - 1),
    *((kind, "a") for kind in (pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string()))),
    *((kind, b"ab") for kind in (pa.large_binary(), pa.binary_view(), pa.binary(2))),
    *((kind(pa.int32()), [1, 2]) for kind in (pa.large_list, pa.list_view, pa.large_list_view)),
    (pa.list_(pa.string_view()), ["a"]),
    (pa.map_(pa.string_view(), pa.string_view()), [("a", "b")]),
    (pa.list_(pa.dictionary(pa.int32(), pa.string())), ["a"]),
    (pa.list_(pa.float32(), 2), [1, 2]),
    (pa.uuid(), uuid.UUID(int=7).bytes),
    (pa.bool8(), 1),
    (pa.fixed_shape_tensor(pa.int8(), [2, 1]), [1, 2]),
    (pa.opaque(pa.binary(), "geometry", "maker"), b"ab"),
    (pa.null(), None),
]


@pytest.mark.parametrize(("kind", "value"), ARROW_VALUES, ids=[str(kind) for kind, _ in ARROW_VALUES])
def test_what_pyarrow_reads_from_parquet_is_read(tmp_path, kind, value):
    storage = getattr(kind, "storage_type", kind)
    column = pa.array([value] * 3, storage) if storage == kind else kind.wrap_array(pa.array([value] * 3, storage))
    pq.write_table(pa.table({"text": list("abc"), "x": column}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"text": list("def"), "x": column}), tmp_path / "2.parquet", row_group_size=2)
    expected = [row for name in "12" for row in pq.read_table(tmp_path / f"{name}.parquet").to_pylist()]
    assert loaded(configured(tmp_path, "parquet")) == expected
    assert sum(len(batch["text"]) for batch in Loader(configured(tmp_path, "parquet"), 2, num_workers=1)) == 6
    write(tmp_path / "0.parquet", first := [{"text": "first", "x": None}])
    assert loaded(load(tmp_path, "parquet")) == loaded(load(tmp_path, "parquet").map(dict)) == first + expected


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("name", ["v[1]", "a*b", "what?", "std::vector"])
def test_a_path_that_exists_is_no_pattern(tmp_path, monkeypatch, name, suffix):
    for decoy in "v1", "axb", "whats":
        (tmp_path / decoy).mkdir()
        write(tmp_path / decoy / f"{decoy}.{suffix}", [{"text": "decoy"}])
    (folder := tmp_path / name).mkdir()
    path, kind = write(folder / f"{name}.{suffix}", rows := [{"text": "meant"}]), FORMATS[suffix]
    assert rows[0] in read_all(SourceConfig(path=kind, data_files=f"{tmp_path}/*/*"))
    monkeypatch.chdir(folder)
    for files_given in str(path), [path.name], f"{folder}/*.{suffix}", {"train": f"*.{suffix}"}:
        assert read_all(SourceConfig(path=kind, data_files=files_given)) == rows
    assert read_all(SourceConfig(path=kind, data_dir=str(folder))) == read_all(SourceConfig(path=str(folder))) == rows


def before_damage(data):
    """The rows that come before the error. A reader that starts after them meets the damage at once."""
    found, last = [], None
    with pytest.raises(Exception, check=is_damage):  # noqa: B017
        for rows, last in pieces(open_data(data), 0, 300):  # noqa: B007
            found += rows
    with pytest.raises(Exception, check=is_damage):  # noqa: B017
        for rows, *_ in pieces(open_data(data), 0, 300, last):
            assert not rows
    return found


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "json", "csv", "csv.gz", "txt.gz"])
def test_the_rows_before_damage_come_before_the_error(tmp_path, suffix):
    kind = {"json": "jsonl"}.get(suffix, suffix.removesuffix(".gz"))
    rows = [{"text": f"row {number}"} for number in range(2500)]
    content = write(tmp_path / f"clean.{kind}", rows).read_bytes()
    if suffix.endswith(".gz"):
        content = gzip.compress(content + b"unfinished", 0)[:-12]
    else:
        content = json.dumps(rows)[:-1].encode() + b', {"te' if suffix == "json" else content + b'a,"b\n' + content
    (tmp_path / f"bad.{suffix}").write_bytes(content)
    path, features = str(tmp_path / f"bad.{suffix}"), Features(text=Value("string"))
    script = datasets.load_dataset(FORMATS[kind], data_files=path, features=features, split="train", streaming=True)
    for data in SourceConfig(path=FORMATS[kind], data_files=path), script.map(dict, batched=True, batch_size=64):
        assert before_damage(data) == rows


def test_the_row_groups_before_a_damaged_one_are_read(tmp_path):
    path = write(tmp_path / "a.parquet", rows := [{"id": number} for number in range(100)], row_group_size=10)
    with path.open("r+b") as file:
        file.seek(pq.read_metadata(path).row_group(7).column(0).dictionary_page_offset)
        file.write(b"\xff" * 40)
    assert before_damage(load(tmp_path, "parquet")) == rows[:70]
    with pytest.raises(DataError, match="`filters` does not fit") as caught:
        read_all(configured(tmp_path, "parquet", filters=[["id", ">", "one"]]))
    assert not is_damage(caught.value)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.map(dict).map(dict, batched=True, batch_size=4),
        lambda data: data.map(dict, batched=True, batch_size=4).filter(bool),
        lambda data: data.decode(False).map(lambda row: {"size": Image.open(io.BytesIO(row["image"]["bytes"])).size}),
    ],
)
def test_the_rows_before_a_damaged_image_are_read(tmp_path, change):
    Image.new("L", (1, 1)).save(png := io.BytesIO(), "png")
    images = [{"bytes": b"damaged" if number == 10 else png.getvalue(), "path": None} for number in range(20)]
    write(tmp_path / "a.parquet", [{"id": number, "image": image} for number, image in enumerate(images)])
    data = change(load(tmp_path, "parquet").cast_column("image", datasets.Image()))
    assert [row["id"] for row in before_damage(data)] == list(range(10))


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.jsonl", '{"text": "café"}'.encode("utf-16"), {}),
        ("a.jsonl", b'{"data": []}', {"field": "rows"}),
        ("a.csv", b"Export\n\nid,text\n1,a\n", {}),
        ("a.txt", "café\n".encode("utf-16-le"), {}),
    ],
)
def test_a_wrong_option_is_no_damage(tmp_path, name, content, options):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=name) as caught:
        read_all(configured(tmp_path, name[2:], **options))
    assert not isinstance(caught.value, Damaged)
