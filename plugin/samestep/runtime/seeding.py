"""Lets user code draw from the global random generators without disturbing training."""

import pickle
import random
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch


def seed_generators(seed: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generator, and that of the GPU in use, with a 64-bit key."""
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)
    if gpu := _gpu_generator():
        gpu.manual_seed(seed)


def borrowing_call[R](function: Callable[..., R], *arguments: Any) -> R:
    """`function(*arguments)`, after which the global generators are put back as they were."""
    return _restoring(_GLOBAL, partial(function, *arguments))


def seeded_call[R](seed: int, function: Callable[..., R], *arguments: Any) -> R:
    """`function(*arguments)` under freshly seeded generators, which are put back afterwards."""

    def call() -> R:
        seed_generators(seed)
        return function(*arguments)

    return borrowing_call(call)


class PrivateGenerators:
    """States of the global generators, and of those among `others`, for user code that runs a bit at a time."""

    def __init__(self, others: Iterable[Any] = ()) -> None:
        self._accessors = [*_GLOBAL, *filter(None, map(_accessor, others))]
        self.states = _read(self._accessors)

    def call[R](self, function: Callable[..., R], *arguments: Any) -> R:
        """`function(*arguments)`, with the generators going on from `states`. Other code does not notice it."""

        def call() -> R:
            _write(self._accessors, self.states)
            try:
                return function(*arguments)
            finally:
                self.states = _read(self._accessors)

        return _restoring(self._accessors, call)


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


def _gpu_generator() -> torch.Generator | None:
    """User code draws from it under a default device of `cuda`, and `torch.manual_seed` seeds it too."""
    return torch.cuda.default_generators[torch.cuda.current_device()] if torch.cuda.is_initialized() else None


def _read_gpu() -> torch.Tensor | None:
    return gpu.get_state() if (gpu := _gpu_generator()) else None


def _write_gpu(state: torch.Tensor | None) -> None:
    if state is not None and (gpu := _gpu_generator()):
        gpu.set_state(state)


_GLOBAL = [
    *filter(None, map(_accessor, (random, np.random, torch.default_generator))),
    _Accessor(_read_gpu, _write_gpu),
]


def _restoring[R](accessors: list[_Accessor], function: Callable[[], R]) -> R:
    """This is no context manager, because Ctrl-C can stop an `__exit__` before its first line."""
    states = _read(accessors)
    try:
        try:
            return function()
        finally:
            _write(accessors, states)
    except BaseException:
        _write(accessors, states)  # The exception may be an interrupt that cut the first restore short.
        raise


def _read(accessors: list[_Accessor]) -> list[Any]:
    return [accessor.read() for accessor in accessors]


def _write(accessors: list[_Accessor], states: list[Any]) -> None:
    for accessor, state in zip(accessors, states, strict=True):
        accessor.write(state)
