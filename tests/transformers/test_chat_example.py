"""examples/chat_finetune.py, with a tiny model and SmolLM2's tokenizer. CHAT_MODEL names another model."""

import json
import os
import signal
from pathlib import Path
from unittest import mock

import datasets
import pytest
import torch
import torch.distributed as dist
import transformers
import trl

from examples import chat_finetune
from samestep.transformers import Trainer
from tests.support.chat import conversations, documents_of, smol, tiny_model, write_chat
from tests.support.ranks import run_processes
from tests.transformers.jobs import forget_accelerate

ROWS = 12


def finetune(name, model, batch_size, killed_in=None):
    """Run the example. Each batch goes into a file, because a killed job returns nothing."""
    real_step = Trainer.training_step

    def training_step(trainer, model, inputs, *args):
        step = trainer.state.global_step
        if step == killed_in:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        torch.save(dict(inputs), f"{name}-{step}-{trainer.args.process_index}.pt")
        return real_step(trainer, model, inputs, *args)

    forget_accelerate()
    flags = f"--samestep config.json --model {model} --output_dir {name} --per_device_train_batch_size {batch_size}"
    flags += " --num_train_epochs 1 --save_steps 2 --logging_steps 1 --use_cpu --disable_tqdm true"
    with mock.patch.object(Trainer, "training_step", training_step):
        return [entry["loss"] for entry in chat_finetune.main(flags.split()).state.log_history if "loss" in entry]


def step_of(name, step):
    batches = [torch.load(path) for path in sorted(Path().glob(f"{name}-{step}-*.pt"))]
    return {key: torch.cat([batch[key] for batch in batches]) for key in ("input_ids", "labels", "position_ids")}


@torch.no_grad()
def token_losses(model, batch):
    """The loss of each token that has a label, in the batch's order."""
    labels = batch["labels"][:, 1:]
    inputs = {key: batch[key] for key in ("input_ids", "position_ids", "attention_mask") if key in batch}
    hidden = model.model(**inputs, use_cache=False).last_hidden_state[:, :-1][labels != -100]
    return torch.nn.functional.cross_entropy(model.lm_head(hidden), labels[labels != -100], reduction="none")


def test_it_has_trls_loss_and_after_a_kill_goes_on_with_the_same_steps_on_another_rank_count(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(write_chat(tmp_path, ROWS) | {"pack": {"seq_length": 96}}))
    if not (name := os.environ.get("CHAT_MODEL")):
        tiny_model().save_pretrained(name := "tiny")
    losses = finetune("unbroken", name, 2)
    with pytest.raises(AssertionError, match=r"exit codes \[-9, -9\]"):
        run_processes(2, finetune, "broken", name, 1, 2, timeout=900)
    assert finetune("broken", name, 2) == pytest.approx(losses, rel=1e-3)
    for step in range(len(losses)):
        torch.testing.assert_close(step_of("broken", step), step_of("unbroken", step), rtol=0, atol=0)
    seen = [tuple(each["input_ids"]) for step in range(len(losses)) for each in documents_of(step_of("broken", step))]
    assert len(set(seen)) == ROWS <= len(seen) < ROWS + 3

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    first = step_of("unbroken", 0)
    ours = token_losses(model, first)
    args = trl.SFTConfig("trl", use_cpu=True, bf16=False, assistant_only_loss=True, max_length=96)
    rows = datasets.Dataset.from_list(conversations(ROWS))
    theirs = trl.SFTTrainer(model, args, train_dataset=rows, processing_class=smol())
    prepared = {tuple(row["input_ids"]): row for row in theirs.train_dataset}
    batch = theirs.data_collator([prepared[tuple(each["input_ids"])] for each in documents_of(first)])
    torch.testing.assert_close(ours, token_losses(model, batch), rtol=1e-4, atol=1e-4)
    assert losses[0] == pytest.approx(theirs.compute_loss(model, batch).item(), rel=1e-4)
