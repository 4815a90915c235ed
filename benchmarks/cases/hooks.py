"""DeepSpeed and Trainer on a model of one weight: through samestep's hook, and as they are with a bare Loader."""

import tempfile
from functools import partial

import deepspeed
import torch
import transformers

import samestep.deepspeed
import samestep.transformers
from benchmarks import peers
from benchmarks.corpora import ROWS_PER_FILE
from benchmarks.ranks import on_ranks
from benchmarks.setting import MICRO_BATCH
from benchmarks.timing import Case, Clock
from samestep import Loader

FILES = 2
STEPS = FILES * ROWS_PER_FILE // MICRO_BATCH
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first.


class OneWeight(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.steps = torch.nn.Parameter(torch.zeros(1)), 0

    def forward(self, input_ids, id=None):
        self.steps += 1
        return {"loss": (self.weight * input_ids[0, 0]).sum()}


class BareTrainer(transformers.Trainer):
    def get_train_dataloader(self):
        return Loader(self.train_dataset, MICRO_BATCH)


def _deepspeed(model, data, *, hook):
    config = {"train_batch_size": MICRO_BATCH}
    shared = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.0)}
    if hook:
        config["samestep"] = {}
        engine, _, loader, _ = samestep.deepspeed.initialize(config=config, training_data=data, **shared)
    else:
        engine, loader = deepspeed.initialize(config=config, **shared)[0], Loader(data, MICRO_BATCH)
    for batch in loader:
        engine.backward(engine(**batch)["loss"])
        engine.step()


def _trainer(model, data, *, hook):
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=MICRO_BATCH,
            max_steps=STEPS,
            optim="sgd",
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        (samestep.transformers.Trainer if hook else BareTrainer)(model, arguments, train_dataset=data).train()


def _measure(train, hook):
    model, clock = OneWeight(), Clock()
    train(model, peers.stream("rows", FILES), hook=hook)
    assert model.steps == STEPS
    return {"step_us": clock.read()["cpu_seconds"] / STEPS * 1e6}


def _in_group(hook):
    return on_ranks(1, partial(_measure, _deepspeed, hook))[0]


CASES = {
    "deepspeed": Case(partial(_in_group, hook=True)),
    "deepspeed_bare": Case(partial(_in_group, hook=False)),
    "trainer": Case(partial(_measure, _trainer, hook=True)),
    "trainer_bare": Case(partial(_measure, _trainer, hook=False)),
}
