import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.cli.support import FILES, deepspeed_config, numbers, shown, train, write_rows


def test_steps_count_from_one_and_name_each_samples_file_and_row(cli, tmp_path):
    section = numbers(tmp_path)
    steps, _ = train(section, [6] * 12)
    report = cli.json("show", deepspeed_config(section), "--step", "1-12")
    assert shown(report) == steps
    for sample in (sample for step in report["steps"] for sample in step["samples"]):
        (document,) = sample["documents"]
        assert FILES[Path(document["unit"]).name][document["row"]] == document["values"]["number"]
    text = cli.text("show", deepspeed_config(section), "--step", 2)
    assert text.startswith("step 2: 6 samples, [[6, 12]]\n") and text.endswith('add to "skip": [[6, 12]]\n')
    assert all(f'"number": {number},' in text for number in steps[1])


def test_the_printed_range_skips_exactly_that_step(cli, tmp_path):
    section = numbers(tmp_path, skip=[[8, 11]])
    steps, _ = train(section, [6] * 4)
    printed = cli.text("show", deepspeed_config(section), "--step", 2, "--range-only").rpartition('"skip": ')[2]
    assert json.loads(printed) == [[6, 8], [11, 15]]
    assert train(section | {"skip": section["skip"] + json.loads(printed)}, [6] * 3)[0] == [steps[0], *steps[2:]]


def test_the_configs_schedule_counts_trained_samples_and_not_skipped_ones(cli, tmp_path):
    section = numbers(tmp_path, skip=[[3, 9]])
    steps, states = train(section, [6, 6, 4, 4, 10, 10])
    config = deepspeed_config(section | {"batch_size_schedule": {"10": 4, "20": 10}})
    assert shown(cli.json("show", config, "--step", "1-6")) == steps
    assert shown(cli.json("show", config, "--step", "1-6", "--checkpoint", states[2])) == steps


def test_a_checkpoint_knows_sizes_that_the_config_does_not(cli, tmp_path):
    section = numbers(tmp_path, seed=3)
    steps, states = train(section, [2, 2, 9, 5, 5, 5])
    report = cli.json("show", section, "--step", "1-6", "--checkpoint", states[3])
    assert shown(report) == steps
    assert [step["recorded"] for step in report["steps"]] == [True] * 4 + [False] * 2


def test_skip_ranges_added_since_change_only_the_steps_after_the_checkpoint(cli, tmp_path):
    section = numbers(tmp_path, skip=[[1, 2]])
    before, states = train(section, [6] * 4)
    after, _ = train(section | {"skip": [[1, 2], [25, 31]]}, [6] * 2, states[-1])
    config = deepspeed_config(section | {"skip": [[1, 2], [7, 13], [25, 31]]})
    words = "show", config, "--step", "1-6", "--checkpoint", states[-1]
    assert shown(cli.json(*words)) == before + after
    assert "left out other ranges" in cli.text(*words)
    assert "other ranges" not in cli.text("show", deepspeed_config(section), *words[2:])


@pytest.mark.parametrize("sizes", [{}, {"train_batch_size": "auto"}])
def test_a_frameworks_seed_is_asked_for_and_never_guessed(cli, tmp_path, sizes):
    section = numbers(tmp_path)
    steps, states = train(section | {"seed": 42}, [6, 6])
    words = "show", {"samestep": section, **sizes}, "--step", 2, "--global-batch-size", 6
    assert "--seed" in cli.error(*words)
    assert shown(cli.json(*words, "--seed", 42)) == shown(cli.json(*words, "--checkpoint", states[0])) == steps[1:]


def test_the_range_needs_no_data(cli):
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3, "samestep": {}}
    assert "Pass --ranks" in cli.error("show", config, "--step", 3)
    report = cli.json("show", config, "--step", "3-4", "--ranks", 4)
    assert report["skip"] == [[48, 96]] and report["steps"][0]["samples"] is None
    missing = deepspeed_config({"data": {"web": {"path": "json", "data_files": "missing/*"}}})
    assert cli.json("show", missing, "--step", 10**9, "--range-only")["skip"] == [[6 * 10**9 - 6, 6 * 10**9]]


@pytest.mark.parametrize(
    ("config", "words", "message"),
    [
        (deepspeed_config({}, dataloader_drop_last=False), [], "known only afterwards"),
        (deepspeed_config({"start_position": 60}), [], "Pass --checkpoint"),
        (deepspeed_config({}), ["--seed", 1], "--seed has no effect"),
        (deepspeed_config({}), ["--step", "1-999999999999"], "the limit is 100,000"),
        ({"seed": 1}, [], "Pass --global-batch-size"),
    ],
)
def test_a_step_that_cannot_be_known_is_refused(cli, config, words, message):
    assert message in cli.error("show", config, "--step", 2, *words)


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_each_part_of_a_packed_sample_is_text_from_the_row_that_it_names(cli, corpus, method):
    data = {
        "prose": {"path": "text", "data_files": str(corpus / "prose/*.txt")},
        "code": {"path": "json", "data_files": str(corpus / "code/*.jsonl")},
    }
    pack = {"seq_length": 64, "method": method}
    section = {"data": data, "repeat": True, "tokenizer": str(corpus / "tokenizer"), "pack": pack, "shuffle_buffer": 16}
    (step,) = cli.json("show", deepspeed_config(section, 40), "--step", 2)["steps"]
    documents = [document for sample in step["samples"] for document in sample["documents"]]
    assert len(documents) > 40 and {document["source"] for document in documents} == set(data)
    for document in documents:
        lines = Path(document["unit"]).read_text(encoding="utf-8").split("\n")
        line = [each for each in lines if each.strip()][document["row"]]
        row = json.loads(line)["text"] if document["source"] == "code" else line
        assert document["text"] and document["text"].strip("\ufffd") in row + "<|endoftext|>"


def test_token_ids_are_decoded_on_request_and_long_texts_are_shortened(cli, corpus, tmp_path):
    text = "A sentence of some length. " * 20
    ids = Tokenizer.from_file(str(corpus / "tokenizer/tokenizer.json")).encode(text).ids
    config = deepspeed_config({"data": {"ids": write_rows(tmp_path / "ids.jsonl", [{"input_ids": ids}])}}, 1)
    words = "show", config, "--step", 1, "--tokenizer", corpus / "tokenizer"
    assert f"{text[:160]}... (540 characters)" in cli.text(*words) and text in cli.text(*words, "--full")
