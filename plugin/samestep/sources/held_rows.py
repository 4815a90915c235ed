"""Indexed data with a `holdout`: the rows that are left for training, and those that are held out."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from samestep.errors import ConfigError, StateError
from samestep.order.arrays import Ints
from samestep.order.keys import key, permute
from samestep.rows import Rows
from samestep.sources import Indexed

HOLDOUT, _AMONG = "holdout", "rows among which the holdout was chosen"


class _Some(Indexed):
    """Some rows of a source, in their order."""

    def __init__(self, source: Indexed, count: int, among: int) -> None:
        self._source, self._count, self._among = source, count, among
        self.pure, self.recognises_itself = source.pure, source.recognises_itself
        if source.fetch_one:
            self.fetch_one = self._fetch_one

    def fetch(self, indices: Ints) -> Rows:
        return self._source.fetch(self.stored_rows(indices))

    def batch(self, indices: Ints) -> Any:
        return self._source.batch(self.stored_rows(indices))

    def to_rows(self, table: pa.Table) -> list[Any]:
        return self._source.to_rows(table)

    def identity(self) -> dict[str, Any]:
        return self._source.identity() | {"length": len(self), HOLDOUT: self._count, _AMONG: self._among}

    @cached_property
    def _held(self) -> Ints:
        """They depend on no seed, so runs with other seeds can be compared."""
        return np.sort(permute(np.arange(self._count), self._among, key(HOLDOUT)))

    def _fetch_one(self, index: int) -> Any:
        assert self._source.fetch_one
        return self._source.fetch_one(int(self.stored_rows(np.array([index]))[0]))


class _Held(_Some):
    def __len__(self) -> int:
        return self._count

    def stored_rows(self, indices: Ints) -> Ints:
        return self._held[indices]


class _Unheld(_Some):
    def __len__(self) -> int:
        return len(self._source) - self._count

    def stored_rows(self, indices: Ints) -> Ints:
        return indices + self._kept_before.searchsorted(indices, side="right")

    def held_out(self) -> Indexed:
        return _Held(self._source, self._count, self._among)

    def matches(self, identity: dict[str, Any]) -> bool:
        return identity.get(HOLDOUT) == self._count and self._source.matches(self._of_source(identity))

    def continues(self, identity: dict[str, Any]) -> bool:
        return identity.get(HOLDOUT) == self._count and self._source.continues(self._of_source(identity))

    def go_on_from(self, identity: dict[str, Any]) -> None:
        """Data that has grown keeps the rows that were held out at its first length."""
        if not (isinstance(among := identity.get(_AMONG), int) and self._count < among <= len(self._source)):
            raise StateError("The state is damaged: its holdout does not fit the data. Use another checkpoint.")
        self._among = among
        for name in ("_held", "_kept_before"):
            self.__dict__.pop(name, None)

    @cached_property
    def _kept_before(self) -> Ints:
        return self._held - np.arange(self._count)

    def _of_source(self, identity: dict[str, Any]) -> dict[str, Any]:
        own = {name: value for name, value in identity.items() if name not in (HOLDOUT, _AMONG)}
        return own | {"length": own["length"] + self._count} if isinstance(own.get("length"), int) else own


def holding_out(source: Indexed, count: int) -> Indexed:
    """The source without so many of its rows."""
    if count >= len(source):
        raise too_few_rows(count, "the data", len(source))
    return _Unheld(source, count, len(source)) if count else source


def too_few_rows(count: int, name: str, rows: int) -> ConfigError:
    return ConfigError(f"The holdout is {count:,} rows, but {name} has only {rows:,}. Lower it.")
