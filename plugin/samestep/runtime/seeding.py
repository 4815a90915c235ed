"""Lets user code draw from the global random generators without disturbing training."""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

A = TypeVar("A")
R = TypeVar("R")


def seed_generators(seed: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generator with a 64-bit key."""
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def borrowed_generators(seed: int | None = None) -> Iterator[None]:
    """Seed the three generators, if there is a `seed`, and put them back as they were on leaving."""
    outside = PrivateGenerators()
    try:
        if seed is not None:
            seed_generators(seed)
        yield
    finally:
        outside.restore(outside.states)


def seeded_call(seed: int, function: Callable[[A], R], argument: A) -> R:
    """`function(argument)` under freshly seeded generators, which are put back afterwards."""
    with borrowed_generators(seed):
        return function(argument)


class PrivateGenerators:
    """States of the global generators, and of those among `others`, for user code that runs a bit at a time."""

    def __init__(self, others: Iterable[Any] = ()) -> None:
        self._accessors = list(filter(None, map(_accessor, (random, np.random, torch.default_generator, *others))))
        self.states = self._read()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Inside the block the generators go on from `states`. Outside they do not notice it."""
        outside = self._read()
        try:
            self.restore(self.states)
            yield
        finally:
            self.states = self._read()
            self.restore(outside)

    def restore(self, states: list[Any]) -> None:
        """Put the generators themselves into these states."""
        for accessor, state in zip(self._accessors, states, strict=True):
            accessor.write(state)

    def _read(self) -> list[Any]:
        return [accessor.read() for accessor in self._accessors]


def comparable_state(value: Any) -> bytes | None:
    """Bytes that change whenever something is drawn from `value`. None if it is no random generator."""
    return comparable([accessor.read()]) if (accessor := _accessor(value)) else None


def comparable(states: list[Any]) -> bytes:
    """States of generators in a form that `==` can compare."""
    return pickle.dumps([state.numpy() if isinstance(state, torch.Tensor) else state for state in states])


class _Accessor(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]


def _accessor(value: Any) -> _Accessor | None:
    """How to read and write the state of `value`, if it is a random generator."""
    if value is random or type(value) is random.Random:
        return _Accessor(value.getstate, value.setstate)
    if value is np.random or isinstance(value, np.random.RandomState):
        return _Accessor(partial(value.get_state, legacy=False), value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _Accessor(partial(getattr, bits, "state"), partial(setattr, bits, "state"))
    if isinstance(value, torch.Generator):
        return _Accessor(value.get_state, value.set_state)
    return None
