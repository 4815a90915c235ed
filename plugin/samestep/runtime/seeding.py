"""Lets user code draw from the global random generators without disturbing training."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

A = TypeVar("A")
R = TypeVar("R")


def seed_generators(seed: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generator with a 64-bit key."""
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)


def generator_states() -> tuple[Any, ...]:
    """The states of the three generators."""
    numpy: Any = np.random.get_state(legacy=False)
    if numpy["bit_generator"] == "MT19937":
        numpy["state"]["key"] = numpy["state"]["key"].tolist()  # NumPy reads a list much faster than an array.
    return random.getstate(), numpy, torch.get_rng_state()


def set_generator_states(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


def have_moved(before: tuple[Any, ...], after: tuple[Any, ...]) -> bool:
    """Whether anything was drawn between two results of `generator_states`."""
    return before[0] != after[0] or repr(before[1]) != repr(after[1]) or not torch.equal(before[2], after[2])


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Put the three generators back as they were on leaving."""
    states = generator_states()
    try:
        yield
    finally:
        set_generator_states(states)


def seeded_call(seed: int, function: Callable[[A], R], argument: A) -> R:
    """`function(argument)` under freshly seeded generators, which are put back afterwards."""
    with borrowed_generators():
        seed_generators(seed)
        return function(argument)
