"""Pins what the hooks save. Every later release must go on from golden.json, so never change what it holds."""

import json
from pathlib import Path

from samestep import Loader
from tests.accelerate.test_accelerate import fresh
from tests.transformers.jobs import ROWS, train, trainer

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())
DATA = [{"number": number, "labels": number} for number in range(ROWS)]


def test_a_released_trainer_checkpoint_goes_on(tmp_path):
    train(trainer(tmp_path, DATA[:9], max_steps=3, save_steps=3))
    file = tmp_path / "checkpoint-3/trainer_state.json"
    document = json.loads(file.read_text())
    document["stateful_callbacks"] |= GOLDEN["stateful_callbacks"]
    file.write_text(json.dumps(document))
    assert train(trainer(tmp_path, DATA, num_train_epochs=1, save_strategy="no"), True).samples == GOLDEN["after"]


def test_a_released_accelerate_checkpoint_goes_on(tmp_path):
    (accelerator := fresh()).save_state(tmp_path)
    (tmp_path / "samestep_0.json").write_text(json.dumps(GOLDEN["stateful_callbacks"]["samestep"]["loader"]))
    loader = accelerator.prepare(Loader(DATA, 2, seed=42))
    accelerator.load_state(tmp_path)
    assert [number for batch in loader for number in batch["number"].tolist()] == GOLDEN["after"]
