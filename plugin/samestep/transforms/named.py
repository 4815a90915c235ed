"""Finds transforms by name, among the entry points of `samestep.transforms`."""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from samestep.checks import suggest
from samestep.errors import AdapterError, ConfigError
from samestep.order.arrays import Ints
from samestep.registry import load_entry_point
from samestep.rows import Rows
from samestep.rows.tables import as_list
from samestep.transforms.transform import BadRow, Transform, Transformed

GROUP = "samestep.transforms"


def transform(data: Any, name: str, /, **arguments: Any) -> Transformed:
    """`data` as a stream whose rows have gone through the installed transform of this name, such as "fim"."""
    return Transformed(data, make_transform(name, arguments, {}))


def find_transform(name: str) -> Any:
    """A subclass of `Transform`, or a function of a row. Only this entry point is loaded."""
    from importlib.metadata import entry_points

    points = entry_points(group=GROUP)
    if not (named := list(points.select(name=name))):
        known = suggest(name, points.names) if points else "Not even samestep's own are there, so reinstall it."
        raise ConfigError(f"No installed package has the transform {name!r}. {known}")
    if len({point.value for point in named}) > 1:
        rivals = " and ".join(repr(point.value) for point in named)
        raise AdapterError(f"{rivals} are both installed as the transform {name!r}. Uninstall one.")
    return load_entry_point(named[0], _require_transform)


def make_transform(name: str, arguments: Mapping[str, Any], offered: Mapping[str, Any]) -> Transform:
    """What a config has `offered`, such as its tokenizer, goes to a class that has a parameter of that name."""
    found = find_transform(name)
    signature, is_class = inspect.signature(found), isinstance(found, type)
    if is_class:
        offers = {each: value for each, value in offered.items() if each in signature.parameters and value is not None}
        arguments = {**offers, **arguments}
    try:
        signature.bind(*[] if is_class else [{}], **arguments)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[not is_class :]) or "none"
        raise ConfigError(f"The transform {name!r} has the wrong arguments: {error}. It takes: {known}.") from None
    made: Transform = found(**arguments) if is_class else RowFunction(name, found, arguments)
    return made


class RowFunction(Transform):
    """`function(row, **arguments)` gives the new row, or None to leave the row out."""

    pure = False

    def __init__(self, name: str, function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        self._name, self._function, self._arguments = name, function, arguments
        try:
            self._written = json.dumps(dict(arguments), sort_keys=True)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"The arguments of the transform {name!r} must be JSON values: {error}.") from None

    def identity(self) -> dict[str, Any]:
        return {"transform": self._name, "arguments": self._written}

    def apply(self, rows: Rows) -> Rows:
        return self.traced(rows)[0]

    def traced(self, rows: Rows) -> tuple[Rows, Ints | None]:
        # A copy, since data in memory would otherwise be changed again in every pass.
        given = (dict(row) if isinstance(row, dict) else row for row in as_list(rows))
        results = [self._function(row, **self._arguments) for row in given]
        for result in results:
            if not isinstance(result, Mapping | None):
                problem = f"gives a {type(result).__name__} in the transform {self._name!r}, and not a dict or None."
                raise BadRow(0, problem, damaged=False)
        return [row for row in results if row is not None], np.flatnonzero([row is not None for row in results])


def _require_transform(found: Any) -> Any:
    if not (issubclass(found, Transform) if isinstance(found, type) else callable(found)):
        raise TypeError("it must name a function of a row, or a subclass of Transform")
    return found
