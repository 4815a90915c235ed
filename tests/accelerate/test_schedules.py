"""Accelerate steps a schedule once per rank. The oracle is the same script with a stock DataLoader."""

import deepspeed
import pytest
import torch
from accelerate import DeepSpeedPlugin
from accelerate.utils import DummyScheduler
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from transformers import get_scheduler

import samestep
from samestep import ConfigError
from tests.accelerate.test_accelerate import fresh
from tests.support.ranks import run_processes
from tests.transformers.jobs import Model, table

EPOCHS = 3
DECAYS = {
    "polynomial": lr_scheduler.PolynomialLR,
    "torch's cosine": lambda optimizer, steps: lr_scheduler.CosineAnnealingLR(optimizer, steps, eta_min=0.1),
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 1.0, steps),
    "linear": lambda optimizer, steps: get_scheduler("linear", optimizer, 2, steps),
    "cosine": lambda optimizer, steps: get_scheduler("cosine", optimizer, 2, steps),
}
OTHERS = {
    "constant": lambda optimizer, steps: get_scheduler("constant_with_warmup", optimizer, steps // EPOCHS),
    "stairs": lambda optimizer, steps: lr_scheduler.StepLR(optimizer, steps // EPOCHS),
    "restarts": lambda optimizer, steps: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, steps // EPOCHS),
    "cycles": lambda optimizer, steps: lr_scheduler.CyclicLR(optimizer, 0.1, 1.0, steps // EPOCHS // 2),
}


def rates(kind, sized, make=lr_scheduler.PolynomialLR, **options):
    """The learning rate of each step. `sized` says where the schedule's total comes from."""
    if make is DummyScheduler:
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        auto = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
        config = {"train_micro_batch_size_per_gpu": 2, "scheduler": {"type": "WarmupDecayLR", "params": auto}}
        options = {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=config | {"zero_optimization": {"stage": 0}})}
    accelerator, model = fresh(**options), Model()
    loader = DataLoader(table(24), 2)
    loader = {"stock": loader, "foreign": samestep.prepare(loader), "own": samestep.Loader(table(24), 2)}[kind]
    if sized == "after":
        loader = accelerator.prepare(loader)
    steps = {"before": len(loader), "after": 2 * len(loader), "fixed": 12}[sized] * EPOCHS
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, make(optimizer, steps))
    found = []
    for _ in range(EPOCHS):
        for batch in loader:
            found.append(optimizer.param_groups[0]["lr"])
            accelerator.backward(model(batch["number"], batch["labels"])["loss"])
            optimizer.step()
            schedule.step()
    assert len(list(loader)) == 6, "a pass without training may follow the schedule's end"
    return found


def schedules_on_two_ranks():
    stock = pytest.approx(rates("stock", "before"))
    for kind in "own", "foreign":
        assert rates(kind, "after") == stock
        assert rates(kind, "before", step_scheduler_with_optimizer=False) == stock
    for make in [*DECAYS.values(), *OTHERS.values(), DummyScheduler]:
        assert rates("own", "fixed", make) == rates("stock", "before", make)
    for kind, make in [("foreign", DECAYS["linear"]), *(("own", make) for make in [*DECAYS.values(), DummyScheduler])]:
        with pytest.raises(ConfigError, match="ends too soon"):
            rates(kind, "before", make)


def test_a_schedule_is_the_stock_one_or_an_error():
    run_processes(2, schedules_on_two_ranks)
