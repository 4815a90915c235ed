"""Conversations, and what transformers and TRL make of them."""

import json
import random
from functools import cache
from importlib.resources import files
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from samestep.transforms.encoders import open_tokenizer

_kept = []
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}},
    },
}


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(number, **arguments):
    return {"id": f"call{number:05}", "type": "function", "function": {"name": "weather", "arguments": arguments}}


def result(number, text):
    return {"role": "tool", "tool_call_id": f"call{number:05}", "name": "weather", "content": text}


@cache
def smol():
    _kept.append(open_tokenizer(SMOL))  # Otherwise each test builds its encoder again.
    return AutoTokenizer.from_pretrained(SMOL)


def tiny_model(vocabulary=49152):
    """Its weights are large, so that a token's loss depends on its context."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, initializer_range=0.5, **sizes))


@cache
def trl_templates():
    """Stock templates by their names, and those with generation tags by names that end in "_training"."""
    paths = (path for path in (files("trl") / "chat_templates").iterdir() if path.name.endswith(".jinja"))
    return dict(sorted((path.name.removesuffix(".jinja"), path.read_text("utf-8")) for path in paths))


def labelled(messages, template="smollm2_training", tokenizer=None, **arguments):
    """The ids and labels that transformers makes with one of TRL's tagged templates."""
    made = (tokenizer or smol()).apply_chat_template(
        messages, chat_template=trl_templates()[template], return_assistant_tokens_mask=True, **arguments
    )
    ids = made["input_ids"]
    labels = [token if mask else -100 for token, mask in zip(ids, made["assistant_masks"], strict=True)]
    return {"input_ids": ids, "labels": labels}


def conversations(count, seed=0):
    """Rows of one to three exchanges, of uneven lengths. No two are the same."""
    draw = random.Random(seed)

    def turns(number):
        for turn in range(draw.randint(1, 3)):
            yield user(f"Question {number}.{turn}:" + " why" * draw.randrange(6))
            yield assistant(f"Answer {number}.{turn}:" + " because" * draw.randrange(9))

    return [{"messages": [system("Be brief."), *turns(number)]} for number in range(count)]


def write_jsonl(path, rows):
    """An entry of a config's data."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"path": "json", "data_files": str(path)}


def write_chat(folder, count):
    """The section of configs/chat.json, with conversations in this folder as its data."""
    section = json.loads((Path(__file__).parents[2] / "configs/chat.json").read_text())["samestep"]
    return section | {"data": {"chat": write_jsonl(folder / "chat.jsonl", conversations(count))}}


def is_trls(document, count):
    """Whether a document has the ids and labels that TRL gives one of the first conversations."""
    return document in _all_labelled(count)


@cache
def _all_labelled(count):
    return [labelled(row["messages"]) for row in conversations(count)]


def documents_of(batch):
    """The ids and labels of each document of a packed batch that has a label, so without the padding."""
    ids, labels, positions = (batch[name].flatten().tolist() for name in ("input_ids", "labels", "position_ids"))
    starts = [place for place, position in enumerate(positions) if position == 0]
    found = [{"input_ids": ids[a:b], "labels": labels[a:b]} for a, b in zip(starts, [*starts[1:], None], strict=True)]
    return [each for each in found if set(each["labels"]) != {-100}]
