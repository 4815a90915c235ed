"""Small real Trainer jobs. Each row is its own number, so a step's samples are a list of numbers."""

import gc
from dataclasses import dataclass

import datasets
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState
from torch import nn

from samestep.transformers import Trainer

ROWS = 22

# transformers 5.17 loads the optimizer of several CPU ranks onto "cpu:0", which torch does not know.
torch.serialization.register_package(11, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None)


def table(rows=ROWS):
    numbers = list(range(rows))
    length = [1 + number * 7 % 5 for number in numbers]
    return datasets.Dataset.from_dict(
        {"number": numbers, "labels": numbers, "length": length, "note": [f"row {number}" for number in numbers]}
    )


def stream(rows=ROWS):
    return table(rows).to_iterable_dataset(num_shards=3)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.drop, self.head = nn.Embedding(64, 8), nn.Dropout(0.3), nn.Linear(8, 64)
        self.seen = []

    def forward(self, number, labels):
        if self.training:
            self.seen.append(number.tolist())
        return {"loss": nn.functional.cross_entropy(self.head(self.drop(self.embed(number))), labels), "echo": number}


def forget_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def arguments(folder, **options):
    gc.freeze()  # Each train() collects garbage several times, which otherwise takes longer than these jobs.
    defaults = {
        "use_cpu": True,
        "disable_tqdm": True,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.05,
        "logging_steps": 1,
        "save_steps": 1,
    }
    return transformers.TrainingArguments(str(folder), **defaults | options)


def trainer(folder, data, *, cls=Trainer, init=None, **options):
    made = cls(model=Model(), args=arguments(folder, **options), train_dataset=data, **init or {})
    made.remove_callback(transformers.PrinterCallback)
    return made


@dataclass
class Run:
    steps: list
    """The samples of each step that was run, over all ranks, in the loader's order."""
    logs: list
    """The log entries of those steps."""

    @property
    def samples(self):
        return [number for step in self.steps for number in step]

    def logged(self, name):
        return [entry[name] for entry in self.logs]


def train(made, resume=None):
    model = made.model
    model.seen.clear()
    made.train(resume_from_checkpoint=str(resume) if resume and resume is not True else resume)
    steps = steps_of(model.seen, made.args.gradient_accumulation_steps)
    logs = [entry for entry in made.state.log_history if "loss" in entry]
    return Run(steps, logs[len(logs) - len(steps) :])


def steps_of(batches, per_step):
    """This rank's batches joined with the other ranks'."""
    ranks = [batches]
    if dist.is_initialized():
        ranks = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, batches)
    joined = [[number for batch in each for number in batch] for each in zip(*ranks, strict=True)]
    return [
        [number for each in joined[at : at + per_step] for number in each] for at in range(0, len(joined), per_step)
    ]


def assert_continues(unbroken, resumed, step, *, same_losses=True):
    assert resumed.steps == unbroken.steps[step:]
    assert resumed.logged("epoch") == unbroken.logged("epoch")[step:]
    if same_losses:
        assert resumed.logged("loss") == unbroken.logged("loss")[step:]
