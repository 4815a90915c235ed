"""The chat guide, with a tiny model and SmolLM2's tokenizer. CHAT_MODEL names another model."""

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
from tests.support.chat import documents_of, smol, tiny_model
from tests.support.guides import follow
from tests.support.ranks import run_processes
from tests.transformers.jobs import forget_accelerate


def finetune(name, arguments, killed_in=None):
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
    flags = [*arguments, "--disable_tqdm", "true"]
    with mock.patch.object(Trainer, "training_step", training_step):
        return [entry["loss"] for entry in chat_finetune.main(flags).state.log_history if "loss" in entry]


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


def conversations_in(name, steps):
    return [tuple(each["input_ids"]) for step in steps for each in documents_of(step_of(name, step))]


def test_the_guide_has_trls_loss_resumes_on_another_rank_count_and_takes_in_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if not (name := os.environ.get("CHAT_MODEL")):
        tiny_model().save_pretrained(name := "tiny")
    guide, model = follow("guide-chat.md"), ["--model", name]
    start, resume = next(guide), next(guide)
    assert (Path(chat_finetune.__file__), 1) == (start.script, resume.ranks)
    rows = [json.loads(line) for line in Path("corpus/chat/weekdays.jsonl").read_text().splitlines()]
    losses = finetune("unbroken", [*resume.arguments, *model, "--output_dir", "unbroken"])
    with pytest.raises(AssertionError, match=r"exit codes \[-9, -9\]"):
        run_processes(start.ranks, finetune, "broken", start.arguments + model, 2, timeout=900)
    assert finetune("broken", resume.arguments + model) == pytest.approx(losses, rel=1e-3)
    for step in range(len(losses)):
        torch.testing.assert_close(step_of("broken", step), step_of("unbroken", step), rtol=0, atol=0)
    seen = conversations_in("broken", range(len(losses)))
    assert len(set(seen)) == len(rows) <= len(seen) < len(rows) + 3

    steps = len(finetune("broken", next(guide).arguments + model))
    both = len(rows) + len(Path("corpus/chat/sums.jsonl").read_text().splitlines())
    second_pass = conversations_in("broken", range(steps))[len(rows) :]
    assert len(set(second_pass[:both])) == both
    assert list(guide) == []

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    first = step_of("unbroken", 0)
    ours = token_losses(model, first)
    args = trl.SFTConfig("trl", use_cpu=True, bf16=False, assistant_only_loss=True, max_length=128)
    theirs = trl.SFTTrainer(model, args, train_dataset=datasets.Dataset.from_list(rows), processing_class=smol())
    prepared = {tuple(row["input_ids"]): row for row in theirs.train_dataset}
    batch = theirs.data_collator([prepared[tuple(each["input_ids"])] for each in documents_of(first)])
    torch.testing.assert_close(ours, token_losses(model, batch), rtol=1e-4, atol=1e-4)
    assert losses[0] == pytest.approx(theirs.compute_loss(model, batch).item(), rel=1e-4)
