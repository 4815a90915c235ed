"""Seeds the global generators for each call of user code, and hides that from training.

Saving and restoring Python's and NumPy's generators takes several times as long as fetching a small batch, yet most
data sets and training loops never draw from them. So they are watched, and handled only once they have moved.
"""

import ctypes
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from samestep.seeding import seed_generators


class Watch:
    """Tells cheaply whether Python's or NumPy's generator has moved, by reading the objects that hold their states."""

    def __init__(self) -> None:
        self._python: Any = random.random.__self__  # type: ignore[attr-defined]
        # Holding the objects keeps their memory valid. It is only ever read.
        self._objects = self._python, np.random.random_sample.__self__, np.random.get_bit_generator()  # type: ignore[attr-defined]
        self._views = [
            (ctypes.c_char * (type(each).__basicsize__ - object.__basicsize__)).from_address(
                id(each) + object.__basicsize__
            )
            for each in self._objects
        ]

    def look(self) -> tuple[Any, ...]:
        """A value that changes with every draw."""
        python, numpy, bits = self._views
        return python.raw, numpy.raw, bits.raw, self._python.gauss_next


class Guard:
    """Calls a function as if under `borrowed_generators` and `seed_generators`.

    A function that must not run twice, as one that changes its argument, is not `repeatable`, and is always seeded.
    """

    def __init__(self, repeatable: bool = True) -> None:
        self._watch = Watch()
        self._seen: tuple[Any, ...] = ()
        self._saved: tuple[Any, Any] = (None, None)
        self._draws: bool | None = None if repeatable else True

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, (not self._draws,)  # A spawned worker must watch its own memory.

    def call(self, seed: int, function: Callable[[Any], Any], argument: Any) -> Any:
        """`function(argument)`. It runs twice in at most one call: where it draws after having drawn nothing."""
        if self._watch.look() != self._seen:
            self._save()
        generator = torch.default_generator
        saved = generator.get_state()
        try:
            if self._draws is False:
                generator.manual_seed(seed)
                result = function(argument)
                if self._watch.look() == self._seen:
                    return result
                self._draws = True
            seed_generators(seed)
            seeded = self._watch.look()
            result = function(argument)
            self._draws = self._draws or self._watch.look() != seeded
            self._restore()
            return result
        except BaseException:
            self._restore()
            raise
        finally:
            generator.set_state(saved)

    def _save(self) -> None:
        self._watch = Watch()  # NumPy's bit generator may have been replaced.
        numpy: Any = np.random.get_state(legacy=False)
        if numpy["bit_generator"] == "MT19937":
            numpy["state"]["key"] = numpy["state"]["key"].tolist()  # NumPy reads a list much faster than an array.
        self._saved, self._seen = (random.getstate(), numpy), self._watch.look()

    def _restore(self) -> None:
        random.setstate(self._saved[0])
        np.random.set_state(self._saved[1])
