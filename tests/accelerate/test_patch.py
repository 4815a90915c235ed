"""A plain `accelerator.prepare(loader)` ties the loader, whatever was imported when."""

import subprocess
import sys

import pytest
from accelerate import Accelerator

import samestep
from samestep.hooks.accelerator.internals import PREPARING
from tests.accelerate.test_accelerate import fresh

SCRIPTS = {
    "samestep first": """
import sys, samestep
loader = samestep.Loader(range(24), 2)
assert "accelerate" not in sys.modules
from accelerate import Accelerator
Accelerator(cpu=True, gradient_accumulation_steps=3).prepare(loader)
""",
    "samestep within the call": """
import torch
from accelerate import Accelerator
def make():
    import samestep
    return samestep.Loader(range(24), 2)
_, loader = Accelerator(cpu=True, gradient_accumulation_steps=3).prepare(torch.nn.Linear(1, 1), make())
""",
}


@pytest.mark.parametrize("order", SCRIPTS)
def test_prepare_ties_a_loader_in_any_order_of_imports(order):
    code = SCRIPTS[order] + "print(loader.grad_accum_steps)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split()[-1] == "3"


def test_accelerate_still_has_the_methods_that_are_wrapped():
    assert [name for name in PREPARING if not hasattr(Accelerator, name)] == []


def test_nothing_but_prepare_ties_a_loader():
    accelerator, loader = fresh(gradient_accumulation_steps=3), samestep.Loader(range(24), 2)
    assert not any("__class__" in vars(cls) for cls in type(loader).__mro__[:-1])
    accelerator.register_for_checkpointing(loader)
    assert loader.grad_accum_steps == 1
    assert accelerator.prepare(loader).grad_accum_steps == 3
