"""Files whose rows are their own numbers, and what a plain loader makes of them."""

import json
from itertools import islice

from datasets import load_dataset

import samestep

FILES = {"a.jsonl": range(7), "b.jsonl": range(7, 30), "c.jsonl": range(30, 50)}
SMALL_ROUNDS = {"lanes": 2, "shuffle_buffer": 8}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"path": "json", "data_files": str(path)}


def numbers(folder, **options):
    """A section over FILES."""
    for name, rows in FILES.items():
        write_rows(folder / name, ({"number": number, "labels": number} for number in rows))
    return {"data": {"numbers": {"path": "json", "data_files": str(folder / "?.jsonl")}}, **SMALL_ROUNDS, **options}


def deepspeed_config(section, batch=6, **more):
    return {"train_batch_size": batch, "samestep": section, **more}


def stream(entry):
    return load_dataset("json", data_files=entry["data_files"], split="train", streaming=True)


def train(section, sizes, state=None):
    """The numbers in steps of these sizes, and the state after each, from a loader that is built in code."""
    options = {name: value for name, value in section.items() if name != "data"}
    entries = {name: (stream(entry), entry.get("weight", 1)) for name, entry in section["data"].items()}
    data = samestep.mix(entries) if len(entries) > 1 else next(iter(entries.values()))[0]
    steps, states = [], []
    with samestep.Loader(data, 1, **options | {"repeat": True}) as loader:
        if state:
            loader.load_state_dict(state)
        batches = iter(loader)
        for size in sizes:
            loader.configure(grad_accum_steps=size)
            steps.append([batch["number"].item() for batch in islice(batches, size)])
            states.append(loader.state_dict())
    return steps, states


def shown(report):
    """The numbers in each step of a report from `show`."""
    return [[sample["documents"][0]["values"]["number"] for sample in step["samples"]] for step in report["steps"]]
