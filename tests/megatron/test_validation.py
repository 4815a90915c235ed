"""Validation and training loss per source. Each source has its own ids, so a label tells whose its loss is."""

import json
import re
from collections import defaultdict

import numpy as np
import pytest

from tests.megatron.launch import CP, PP, RELEASE, TP, VPP, Remote

RANGES = {"code": range(1, 100), "web": range(100, 200)}
ROWS = {"code": 1, "web": 23}


def documents(name, count):
    draw = np.random.default_rng(count)
    return [draw.choice(RANGES[name], length).tolist() for length in draw.choice([2, 5, 9, 17], count)]


@pytest.fixture(scope="module")
def flags(megatron):
    data = {}
    for name, count in ROWS.items():
        for split, rows in (("train", documents(name, 60)), ("valid", documents(name, count))):
            lines = [json.dumps({"input_ids": ids}) + "\n" for ids in rows]
            (megatron.cwd / f"{name}-{split}.jsonl").write_text("".join(lines))
        data[name] = {"path": "json", "data_files": f"{name}-train.jsonl", "validation": f"{name}-valid.jsonl"}
        data[name]["weight"] = 1
    (megatron.cwd / "bare.jsonl").write_text(json.dumps({"input_ids": [1]}))
    data["bare"] = data["code"] | {"validation": "bare.jsonl", "weight": 1e-9}  # Its one row has no label.
    section = {"data": data, "pack": {"seq_length": 17, "method": "best_fit"}}
    (megatron.cwd / "validated.json").write_text(json.dumps(section))
    (megatron.cwd / "balanced.json").write_text(json.dumps(section | {"balance": True}))
    return "--samestep-config validated.json --train-iters 4 --eval-iters 1 --eval-interval 3 --log-interval 2"


def tokens(log, training, iterations):
    """The labels and losses of each source."""
    found = defaultdict(list)
    for is_training, iteration, pairs in map(json.loads, re.findall(r"TOKENS (\[.*\]\])", log)):
        for label, loss in pairs if is_training == training and iteration in iterations else ():
            found["code" if label < 100 else "web"].append((label, loss))
    return {name: np.array(pairs) for name, pairs in found.items()}


def logged(log, start):
    (line,) = [line for line in log.splitlines() if start in line]
    return {name: float(loss) for name, loss in re.findall(r"\| (?:(\w+)/)?lm loss(?: value)?: (\S+)", line)}


def on_board(log, iteration, suffix=""):
    found = re.findall(rf"BOARD {iteration} (\w+)/lm loss{suffix}=(\S+)", log)
    assert len(found) == len(dict(found))
    return {name: float(loss) for name, loss in found}


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "--samestep-config balanced.json --calculate-per-token-loss"),
        (2, f"{TP} --dataloader-inter-document-masking" if RELEASE >= (0, 19) else TP),
        pytest.param(2, VPP, marks=pytest.mark.wide),
        pytest.param(2, CP, marks=pytest.mark.wide),
        (2, PP),
    ],
)
def test_both_losses_are_means_over_each_sources_labels(megatron, flags, ranks, layout):
    flags += f" {layout} --tensorboard-dir board"
    log = megatron.pretrain(flags, ranks=ranks, meddle=Remote("job.log_token_losses")).log
    for iteration in (2, 4):
        trained = tokens(log, True, (iteration - 2, iteration - 1))
        expected = {name: pairs[:, 1].mean() for name, pairs in trained.items()}
        assert logged(log, f"per source at iteration {iteration} |") == pytest.approx(expected)
        assert on_board(log, iteration) == pytest.approx(expected)
    for iteration in (3, 4):
        validated = tokens(log, False, [iteration])
        for name, count in ROWS.items():
            assert sorted(validated[name][:, 0]) == sorted(label for ids in documents(name, count) for label in ids[1:])
        expected = {name: pairs[:, 1].mean() for name, pairs in validated.items()}
        assert on_board(log, iteration, " validation") == pytest.approx(expected, rel=1e-5)
        expected[""] = np.concatenate([*validated.values()])[:, 1].mean()
        assert logged(log, f"validation loss at iteration {iteration} ") == pytest.approx(expected, rel=1e-5)


def test_evaluation_leaves_training_alone_and_works_on_a_checkpoint(megatron, flags, tmp_path):
    flags += f" --load {tmp_path}"
    plain, validated = megatron.pretrain(f"{flags} --eval-iters 0"), megatron.pretrain(f"{flags} --save {tmp_path}")
    assert validated.losses() == plain.losses() and "validation loss" not in plain.log
    alone = megatron.pretrain(f"{flags} --skip-train --micro-batch-size 1")
    assert logged(alone.log, "on validation set") == pytest.approx(logged(validated.log, "on validation set"), rel=1e-5)
