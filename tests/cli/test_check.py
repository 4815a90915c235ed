import gzip
import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import samestep
from samestep.feeds.stream.lanes import Lanes
from tests.cli.support import deepspeed_config, numbers, stream, train, write_rows
from tests.support.ranks import run_threads

TOTAL, MICRO, ACCUM = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


def sizes_of(report):
    return report["global_batch_size"], report["micro_batch_size"], report["grad_accum_steps"]


@pytest.mark.parametrize(
    ("keys", "flags", "expected"),
    [
        ({TOTAL: 24, MICRO: 2}, [], (24, 2, 4)),
        ({TOTAL: 24, ACCUM: 2}, [], (24, 4, 2)),
        ({MICRO: 2, ACCUM: 5}, [], (30, 2, 5)),
        ({TOTAL: 24}, [], (24, 8, 1)),
        ({MICRO: 2}, [], (6, 2, 1)),
        ({TOTAL: 24, MICRO: 2, "tensor_parallel": {"autotp_size": 2}}, [], (12, 2, 2)),
        ({TOTAL: 24, MICRO: 2}, ["--micro-batch-size", 4], (24, 4, 2)),
        ({TOTAL: "auto", MICRO: 2, ACCUM: "auto"}, ["--grad-accum-steps", 3], (18, 2, 3)),
        ({}, ["--global-batch-size", 24, "--micro-batch-size", 4], (24, 4, 2)),
        ({TOTAL: 7, MICRO: 7}, ["--global-batch-size", 24, "--framework", "megatron"], (24, None, None)),
    ],
)
def test_any_two_batch_sizes_give_the_third(cli, keys, flags, expected):
    words = "check", {**keys, "samestep": {}}, "--ranks", 3, *flags
    assert sizes_of(cli.json(*words)) == expected
    assert "which was not checked" in cli.text(*words)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({TOTAL: 8, MICRO: 2, "samestep": {}}, "8 from the config is not a multiple of 6"),
        ({TOTAL: 24, MICRO: 2, ACCUM: 2, "samestep": {}}, "x 3 ranks = 12"),
        ({TOTAL: 8, "samestep": {}}, "cannot be divided among 3 ranks"),
        ({TOTAL: 0, "samestep": {}}, "train_batch_size must be a whole number"),
        ({TOTAL: "auto", MICRO: 2, ACCUM: "auto", "samestep": {}}, "does not tell the global batch size"),
        ({TOTAL: 6, "samstep": {}}, 'has no "samestep" section'),
        (deepspeed_config({"sede": 1}), "Did you mean 'seed'?"),
        (deepspeed_config({"skip": [[5, 2]]}), "skip range [5, 2]"),
        (deepspeed_config({"batch_size_schedule": {"600": 9}}), '9 from "batch_size_schedule" is not a multiple of 6'),
        (deepspeed_config({"batch_size_schedule": {"0": 6}}, **{ACCUM: "auto"}), "Trainer refuses it"),
        (deepspeed_config({"data": {"web": {"path": "json", "data_files": "missing/*"}}}), "No file matches"),
    ],
)
def test_a_problem_is_one_paragraph_and_a_failing_status(cli, config, message):
    assert message in cli.error("check", config, "--ranks", 3)


def test_a_deepspeed_config_may_have_comments(cli, tmp_path):
    path = tmp_path / "config.json"
    path.write_text('\ufeff{\r\n  "train_batch_size": 6, // a comment\r\n  "samestep": {"seed": 5},\r\n}', "utf-8")
    assert cli.json("check", path, "--ranks", 3)["seed"] == 5
    path.write_text('{"train_batch_size": 6, "samestep": {"seed": 5, "seed": 6}}')
    assert "appears twice" in cli.error("check", path, "--ranks", 3)


def test_the_lanes_are_those_that_the_ranks_read(cli, tmp_path, monkeypatch):
    section = numbers(tmp_path, lanes=3)
    report = cli.json("check", deepspeed_config(section), "--ranks", 2)
    assert [(each["files"], each["units"], each["lanes"]) for each in report["sources"]] == [(3, 3, 3)]

    read, original = Counter(), Lanes.read
    monkeypatch.setattr(Lanes, "read", lambda self, request: read.update([request.lane]) or original(self, request))
    lanes = {}

    def rank(topology):
        # Ranks take turns at collectives, so what is read up to the first round's is this rank's.
        with samestep.Loader(stream(section["data"]["numbers"]), 1, lanes=3, topology=topology) as loader:
            gather = loader.exchange.all_gather

            def noting(value):
                lanes.setdefault(topology.rank, []).extend(read)
                read.clear()
                return gather(value)

            loader.exchange.all_gather = noting
            next(iter(loader))

    run_threads(2, rank)
    assert {each["first_rank"]: each["lanes"]["data"] for each in report["readers"]} == {
        rank: sorted(set(own)) for rank, own in lanes.items()
    }


def test_ranks_without_a_lane_share_one_line(cli, tmp_path):
    text = cli.text("check", deepspeed_config(numbers(tmp_path, repeat=True), 1024), "--ranks", 1024)
    assert [line.split()[0] for line in text.splitlines() if "MiB  " in line] == ["0", "1", "2-1023"]


def test_the_memory_estimate_is_near_what_a_loader_holds(cli, tmp_path):
    for file in range(4):
        rows = pa.table({"text": [f"{file} {row} " * 300 for row in range(3000)]})
        pq.write_table(rows, tmp_path / f"{file}.parquet")
    entry = {"path": "parquet", "data_files": str(tmp_path / "*.parquet")}
    config = deepspeed_config({"data": {"web": entry}, "shuffle_buffer": 4096}, 8)
    one, four = (cli.json("check", config, "--ranks", ranks)["readers"][0]["memory_bytes"] for ranks in (1, 4))
    before = pa.total_allocated_bytes()
    with samestep.Loader(samestep.config.source.SourceConfig(**entry), 8, shuffle_buffer=4096) as loader:
        held = max(pa.total_allocated_bytes() for _ in loader) - before
    assert held / 1.5 < one < held * 3 and four == pytest.approx(one / 4, rel=0.01)


def test_a_damaged_file_is_named_unless_bad_units_are_skipped(cli, tmp_path):
    section = numbers(tmp_path)
    (tmp_path / "c.jsonl").write_text('{"number": 1, "labels": 1}\n{"number": \n')
    assert "c.jsonl" in cli.error("check", deepspeed_config(section), "--ranks", 2)
    assert "OK" in cli.text("check", deepspeed_config(section | {"skip_bad_units": True}), "--ranks", 2)


def test_a_mix_needs_repeat_only_where_the_hook_does_not_set_it(cli, tmp_path):
    entry = numbers(tmp_path)["data"]["numbers"]
    words = "check", deepspeed_config({"data": {"a": entry, "b": entry}}), "--ranks", 2
    assert "needs repeat=True" in cli.error(*words)
    assert "OK" in cli.text(*words, "--framework", "trainer")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 6}, "seed was 5 and is now 6"),
        ({"seed": None}, "seed was 5 and is now 0"),
        ({"skip": [[0, 6]]}, "skip ranges for the part already trained on"),
        ({"data": None}, "only the script can tell"),
    ],
)
def test_a_checkpoint_resumes_on_other_ranks_but_not_with_other_settings(cli, tmp_path, change, message):
    section = numbers(tmp_path, seed=5)
    flags = "--ranks", 3, "--checkpoint", train(section, [6] * 3)[1][-1]
    text = cli.text("check", deepspeed_config(section | {"skip": [[18, 24]]}), *flags)
    assert "resumes after step 3, at position 18" in text
    changed = {name: value for name, value in (section | change).items() if value is not None}
    assert message in cli.error("check", deepspeed_config(changed), *flags)


def test_changed_rows_are_found_also_in_a_source_that_the_first_step_does_not_use(cli, tmp_path):
    rows = [{"number": number, "labels": 0} for number in range(100, 300)]
    section = numbers(tmp_path, repeat=True, shuffle_buffer=100)
    section["data"] |= {"rare": write_rows(tmp_path / "rare.jsonl", rows) | {"weight": 0.03}}
    section["data"] |= {"later": section["data"]["numbers"] | {"weight": {0: 0, 10**6: 1}}}
    steps, states = train(section, [6] * 12)
    step = next(number for number, each in enumerate(steps) if max(each) >= 100)
    assert max(steps[step + 1]) < 100
    words = "check", deepspeed_config(section), "--ranks", 2, "--checkpoint", states[step]
    assert "no weight here: later." in cli.text(*words)
    # The size stays the same, and so does the middle of the file, of which the state has a digest.
    write_rows(tmp_path / "rare.jsonl", [row | {"labels": int(row["number"] in steps[step])} for row in rows])
    assert "rare.jsonl are not those that the state was saved with" in cli.error(*words)
    status, out, _ = cli(*words, "--json")
    assert status == 1 and "digest" in json.loads(out)["error"]


def test_check_refuses_curriculum_learning_as_the_hook_does(cli):
    curriculum = {"enabled": True, "data_sampling": {"enabled": True, "curriculum_learning": {"enabled": True}}}
    assert "curriculum learning" in cli.error("check", deepspeed_config({}, data_efficiency=curriculum), "--ranks", 1)


def write_texts(path, rows, **parquet):
    texts = [f"{path.name} {row * 2654435761:x} " * 20 for row in range(rows)]
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": texts}), path, compression="none", **parquet)
    else:
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
        path.write_bytes(gzip.compress(lines) if path.suffix == ".gz" else lines)


@pytest.mark.parametrize(
    ("name", "parquet", "places", "advice"),
    [
        ("big.jsonl", {}, 8, None),
        ("big.jsonl.gz", {}, 1, "big.jsonl.gz holds 100% of the bytes, and can only be read from front to back"),
        ("big.parquet", {"row_group_size": 50}, 8, None),
        ("big.parquet", {"row_group_size": 1000}, 2, "big.parquet holds about 50% of the bytes. Write smaller row"),
    ],
)
def test_check_says_how_well_a_file_can_be_shuffled_and_what_would_help(cli, tmp_path, name, parquet, places, advice):
    write_texts(tmp_path / name, 2000, **parquet)
    entry = {"path": "parquet" if parquet else "json", "data_files": str(tmp_path / name)}
    words = "check", deepspeed_config({"data": {"web": entry}, "lanes": 8, "shuffle_buffer": 64}, 16), "--ranks", 16
    report, text = cli.json(*words), cli.text(*words)
    assert report["sources"][0]["places"] == report["reading_ranks"] == places
    assert advice in text if advice else report["sources"][0]["advice"] == []
    assert f"Reading: {places} of 16 ranks." in text and ('Raise "lanes"' in text) == (not advice)


def test_a_large_compressed_file_among_small_ones_loads_one_rank(cli, tmp_path):
    for number in range(8):
        write_texts(tmp_path / f"{number}.jsonl.gz", 100 if number else 2100)
    section = {"data": {"web": {"path": "json", "data_files": str(tmp_path / "*.gz")}}, "shuffle_buffer": 64}
    report = cli.json("check", deepspeed_config(section | {"lanes": 8}, 8), "--ranks", 8)
    assert report["readers"][0]["share"] == pytest.approx(0.75, abs=0.03) and report["sources"][0]["places"] == 2
    assert "0.jsonl.gz holds 7" in report["sources"][0]["advice"][0]


def test_large_row_groups_get_fewer_lanes_and_check_says_why(cli, tmp_path):
    rows = pa.table({"text": [f"{row:04} " * 1000 for row in range(1000)]})
    for file in range(4):
        pq.write_table(rows, tmp_path / f"{file}.parquet", compression="none")
    section = {"data": {"web": {"path": "parquet", "data_files": str(tmp_path / "*.parquet")}}, "lanes": 4}
    (source,) = cli.json("check", deepspeed_config(section | {"shuffle_buffer": 64}), "--ranks", 1)["sources"]
    assert f"only {source['lanes']} of 4 lanes are used. Write smaller row groups" in source["advice"][0]


def test_long_rows_need_no_more_memory_than_a_round_may_hold(cli, tmp_path):
    entry = write_rows(tmp_path / "books.jsonl", ({"text": f"{row} " * 100_000} for row in range(10)))
    (source,) = cli.json("check", deepspeed_config({"data": {"books": entry}}, 2), "--ranks", 1)["sources"]
    assert source["row_bytes"] * source["round_rows"] > 1500 << 20
    assert source["round_bytes"] == pytest.approx(96 << 20, rel=0.01)


def test_it_reads_the_validation_data(cli, tmp_path):
    section = numbers(tmp_path)
    entry = section["data"]["numbers"]
    held = deepspeed_config(section | {"data": {"numbers": entry | {"holdout": 5}}})
    assert "numbers is validated on 5 held-out rows" in cli.text("check", held, "--ranks", 2)
    entry["validation"] = str(tmp_path / "typo.jsonl")
    assert "typo.jsonl" in cli.error("check", deepspeed_config(section), "--ranks", 2)


def test_differing_columns_in_a_packed_mix_are_listed_as_the_sources_have_them(cli, tmp_path):
    data = {
        "a": write_rows(tmp_path / "a.jsonl", [{"input_ids": [1, 2]}] * 9),
        "b": write_rows(tmp_path / "b.jsonl", [{"input_ids": [1, 2], "kinds": [0, 0]}] * 9),
    }
    error = cli.error(
        "check", deepspeed_config({"data": data, "pack": {"seq_length": 4}, "repeat": True}), "--ranks", 1
    )
    assert "has the columns ['input_ids'], but the source 'b' has ['input_ids', 'kinds']." in error
