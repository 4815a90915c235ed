"""Small real DeepSpeed jobs. Each row is its own number, so a step's samples are a list of numbers."""

import copy
import sys
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from pathlib import Path
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.checkpoint import ds_to_universal
from deepspeed.runtime.dataloader import RepeatingLoader
from torch import nn

import samestep

# run_processes preloads what is imported here, which saves each rank seconds.
for slow in ("samestep.loader.loader", "datasets", "transformers.trainer"):
    import_module(slow)

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Its JIT build takes a minute.

ROWS, WIDTH, SEED = 50, 8, 7
NUMBERS = [(torch.tensor(number), torch.tensor(number)) for number in range(ROWS)]


class Numbers:
    """The same rows as a stream with no length."""

    def __iter__(self):
        return iter(NUMBERS)


class Model(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.drop = nn.Embedding(ROWS, WIDTH), nn.Dropout(dropout)
        self.up, self.down, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, ROWS)

    def mix(self, hidden):
        return self.down(self.up(hidden).tanh())

    def forward(self, inputs, labels):
        return nn.functional.cross_entropy(self.head(self.drop(self.mix(self.embed(inputs)))).float(), labels)


def config(section=None, *, batch=12, micro=2, **more):
    return {
        "train_batch_size": batch,
        "train_micro_batch_size_per_gpu": micro,
        "optimizer": {"type": "Adam", "params": {"lr": 0.05, "torch_adam": True}},
        "samestep": {"seed": SEED, **(section or {})},
        **more,
    }


def initialize(settings=None, data=NUMBERS, model=Model, **more):
    deepspeed.init_distributed()
    torch.manual_seed(0)
    settings = settings or config()
    if isinstance(settings, dict) and "optimizer" in settings:  # DeepSpeed 0.18 takes torch_adam out of it.
        settings = settings | {"optimizer": copy.deepcopy(settings["optimizer"])}
    engine, _, loader, _ = samestep.deepspeed.initialize(model=model(), config=settings, training_data=data, **more)
    return engine, loader


@dataclass
class Step:
    batches: list
    """This rank's micro-batches."""
    loss: float


def train(engine, loader, until, after_step=lambda engine: None):
    """The usual loop. The engine alone decides where a step ends."""
    steps, batches, losses = [], [], []
    for inputs, labels in RepeatingLoader(loader):
        before, loss = engine.global_steps, engine(inputs, labels)
        engine.backward(loss)
        engine.step()
        batches.append(inputs.tolist())
        losses.append(loss.item())
        if engine.global_steps > before:
            steps.append(Step(batches, sum(losses) / len(losses)))
            batches, losses = [], []
            after_step(engine)
            if engine.global_steps == until:
                return steps


def unbroken_and_resumed(folder, build, save_at=5, until=8, loop=train):
    """The steps of an unbroken run, after a check that a second engine repeats those after `save_at` bit for bit."""
    engine, loader = build()
    steps = loop(engine, loader, save_at)
    engine.save_checkpoint(str(folder))
    generator = torch.get_rng_state()  # DeepSpeed leaves the generators to the script.
    steps += loop(engine, loader, until)
    engine, loader = build()
    engine.load_checkpoint(str(folder))
    torch.set_rng_state(generator)
    assert loop(engine, loader, until) == steps[save_at:]
    return steps


def resume(folder, build, until=8, loop=train):
    engine, loader = build()
    assert engine.load_checkpoint(str(folder))[0]
    return loop(engine, loader, until)


def convert_to_universal(folder, tag, *flags):
    if dist.get_rank() == 0:
        words = ["", f"--input_folder={Path(folder, tag)}", f"--output_folder={Path(folder, 'universal')}", *flags]
        with mock.patch.object(sys, "argv", [*words, "--num_extract_workers=1", "--num_merge_workers=1"]):
            ds_to_universal.main(ds_to_universal.parse_arguments())
    dist.barrier()


def samples(ranks):
    """Each step's samples, put together from the data-parallel ranks' steps."""
    return [
        [number for batches in zip(*(step.batches for step in steps), strict=True) for b in batches for number in b]
        for steps in zip(*ranks, strict=True)
    ]


def losses(ranks):
    return [sum(step.loss for step in steps) / len(steps) for steps in zip(*ranks, strict=True)]


def order(sizes, data=NUMBERS, start=0):
    """Steps of these sizes, cut from what one plain loader yields without DeepSpeed."""
    with samestep.Loader(data, 1, seed=SEED, repeat=True, topology=samestep.Topology.simulated(0, 1)) as loader:
        numbers = islice((inputs.item() for inputs, _ in loader), start, None)
        return [list(islice(numbers, size)) for size in sizes]
