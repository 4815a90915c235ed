"""What the scripts share. None of them names samestep. A step has six samples, and the first launch is killed."""

import os
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.kills import kill, note

ACCUMULATION = 6 // int(os.environ["WORLD_SIZE"])
ROWS = [{"input_ids": torch.tensor([n, n + 1]), "labels": torch.tensor([n, n + 1])} for n in range(24)]


def model():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))


def trains_on(step, batch):
    if step == 5 and "--kill" in sys.argv:
        kill()
    note(Path("notes"), step, batch["input_ids"].tolist())
