"""Conversations in one JSONL file, from the file to packed batches with assistant-only labels."""

import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks import corpora
from benchmarks.setting import FOLDER, MICRO_BATCH, SEQ_LENGTH, SHRINK
from benchmarks.timing import Case, Clock, one_pass
from samestep import Loader, Pack, tokenize

ROWS = 100_000 // SHRINK
tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def _write(folder):
    """One to three exchanges of log-normal length, cut from the raw text."""
    lines = (line for path in corpora.files("text") for line in Path(path).read_text("utf-8").splitlines())
    text, random = "".join(json.loads(line)["text"] for line in lines), np.random.default_rng(0)

    def message(role, median):
        start = random.integers(len(text))
        return {"role": role, "content": text[start : start + 1 + int(random.lognormal(np.log(median), 0.8))]}

    with (folder / "all.jsonl").open("w") as whole, (folder / "fifth.jsonl").open("w") as fifth:
        for number in range(ROWS):
            turns = [("user", 120), ("assistant", 400)] * random.integers(1, 4)
            line = json.dumps({"messages": [message(*turn) for turn in turns]}) + "\n"
            whole.write(line)
            fifth.write(line * (number % 5 == 0))


def prepare():
    return corpora.made("chat", _write)


def _samestep(name):
    data = datasets.load_dataset("json", data_files=str(prepare() / name), split="train", streaming=True)
    return Loader(tokenize(data, tokenizer), MICRO_BATCH, pack=Pack(SEQ_LENGTH))


def _trl():
    """Only up to its first batch, by which it has prepared everything."""
    sizes = {"hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes), dtype=torch.float32)
    folder = tempfile.mkdtemp(dir=FOLDER)
    options = {"max_length": SEQ_LENGTH, "packing": True, "assistant_only_loss": True, "max_steps": 1}
    arguments = trl.SFTConfig(folder, per_device_train_batch_size=MICRO_BATCH, use_cpu=True, bf16=False, **options)
    trainer, clock = trl.SFTTrainer, Clock()
    data = datasets.load_dataset("json", data_files=str(prepare() / "all.jsonl"), split="train", cache_dir=folder)
    next(iter(trainer(model, arguments, train_dataset=data, processing_class=tokenizer).get_train_dataloader()))
    figures = clock.read()
    shutil.rmtree(folder)
    return figures | {"first_seconds": figures["seconds"]}


CASES = {
    "samestep": Case(partial(one_pass, partial(_samestep, "all.jsonl")), 2),
    "fifth": Case(partial(one_pass, partial(_samestep, "fifth.jsonl")), 1),
    "trl": Case(_trl, 1, limit_seconds=1800),
}
