"""Runs a foreign sampler so that any of its passes can be had again."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import Sampler

from samestep.foreign.adapters import LoaderParts, SamplerInfo, resume
from samestep.foreign.dealing import holds_indices
from samestep.order.keys import key
from samestep.rows.digest import digest
from samestep.runtime.seeding import PrivateGenerators, seed_generators
from samestep.sources.copies import copied

_FIRST_CHUNK, _LARGEST_CHUNK = 16, 1024


class SamplerRun:
    """A sampler with private states of the global generators, and of those that it holds itself."""

    def __init__(self, parts: LoaderParts, info: SamplerInfo, seed: int, set_data_epoch: Callable[[int], None]) -> None:
        self._parts, self._stateless, self._seed, self._set_data_epoch = parts, info.stateless, seed, set_data_epoch
        self._family = _family(parts.sampler)
        held = [value for each in self._family for value in _attributes(each).values()]
        self._generators = PrivateGenerators(held)
        self._shares_generator = parts.generator is not None and any(each is parts.generator for each in held)
        self._first_states = self._generators.states
        self._first_attributes = [] if info.stateless else [self._copy(_attributes(each)) for each in self._family]
        self._due: int | None = 0
        """The pass that the sampler would yield next. None while it is inside one."""
        self._begun: int | None = None
        self._counted: dict[int, int] = {}
        """The yields of the pass that was read to its end last. By then `len(sampler)` may be that of the next."""

    def length(self, pass_index: int) -> int | None:
        """`len(sampler)` in a pass, if it has one."""
        if self._begun != pass_index:
            self.begin(pass_index)
        states = self._generators.states
        try:
            return self._counted.get(pass_index, self._generators.call(len, self._parts.sampler))
        except (TypeError, NotImplementedError):
            return None
        finally:
            self._generators.states = states  # Asking must not change the order.

    def begin(self, pass_index: int) -> None:
        """Bring the sampler to the start of a pass."""
        if self._begun == self._due == pass_index:
            return
        if not self._stateless:
            if self._due is None or self._due > pass_index:
                self._rewind()
            for earlier in range(self._due or 0, pass_index):
                for _ in self.chunks(earlier):
                    pass
        self._set_data_epoch(pass_index)
        self._generators.call(self._set_epoch, pass_index)
        self._begun = self._due = pass_index

    def chunks(self, pass_index: int, yields: int = 0, samples: int | None = None) -> Iterator[list[Any]]:
        """A pass after its first `yields`, several yields at a time. With `samples`, the adapter may jump there."""
        self.begin(pass_index)
        self._due, self._counted = None, {}
        # Some samplers clear and refill the list or array that they have yielded.
        rest = map(copied, self._generators.call(self._open, pass_index, yields, samples))
        size = _FIRST_CHUNK
        while True:
            chunk: list[Any] = self._generators.call(list, islice(rest, size))
            yields += len(chunk)
            if len(chunk) < size:
                break
            yield chunk
            size = min(2 * size, _LARGEST_CHUNK)
        self._due, self._counted = pass_index + 1, {pass_index: yields}
        yield chunk

    def abandon(self) -> None:
        """The sampler may have been stopped at any instant, so the next pass is reached from the first."""
        self._due = self._begun = None

    def _set_epoch(self, pass_index: int) -> None:
        seed_generators(key(self._seed, "sampler", pass_index))
        for each in reversed(self._family):
            if hasattr(each, "set_epoch"):
                each.set_epoch(pass_index)

    def _open(self, pass_index: int, yields: int, samples: int | None) -> Iterator[Any]:
        # A DataLoader takes its workers' seed from its generator, and so moves a sampler that has the same one.
        if self._shares_generator and not (pass_index and self._parts.persistent_workers):
            torch.empty((), dtype=torch.int64).random_(generator=self._parts.generator)
        rest = None if samples is None else resume(self._parts.sampler, pass_index, samples)
        return islice(self._parts.sampler, yields, None) if rest is None else rest

    def _rewind(self) -> None:
        for each, attributes in zip(self._family, self._first_attributes, strict=True):
            _attributes(each).clear()
            _attributes(each).update(self._copy(attributes))
        self._generators.states, self._due, self._begun = self._first_states, 0, None

    def _copy(self, value: Any) -> Any:
        """A copy of the containers that a sampler may shuffle in place. All else is shared."""
        if value is self._parts.dataset:
            return value
        if type(value) is dict:
            return {name: self._copy(item) for name, item in value.items()}
        if type(value) is list:
            nested = value and isinstance(value[0], list | dict | np.ndarray)
            return [self._copy(item) for item in value] if nested else value.copy()
        return value.copy() if type(value) is np.ndarray and value.flags.writeable else value


def _attributes(obj: Any) -> dict[str, Any]:
    return getattr(obj, "__dict__", {})


def _family(sampler: Any) -> list[Any]:
    """The sampler and those that it wraps, outermost first."""
    family = [sampler]
    for each in family:
        for name, value in _attributes(each).items():
            wrapped = isinstance(value, Sampler) or (name in ("sampler", "batch_sampler") and value is not None)
            if wrapped and not any(value is known for known in family):
                family.append(value)
    return family


def digest_of_yields(yields: Any) -> str:
    return xxhash.xxh3_64_hexdigest(repr(_plain(yields)).encode())


def _plain(value: Any) -> Any:
    """Indices in a form whose `repr` is the same in every process and release."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if holds_indices(value):
        return [_plain(item) for item in value]
    return value if isinstance(value, int | float | str | slice) else digest([value])
