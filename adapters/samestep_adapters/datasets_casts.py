"""Notes which features a script has cast to. `datasets` keeps no trace of a cast to the type that it had guessed.

This runs as soon as both libraries are imported, so it imports nothing heavy.
"""

import copy
from typing import Any

from samestep.imports import patch_function

_MARK = "declared_by_cast"


def install(module: Any) -> None:
    """Wrap `cast` and `cast_column` of `datasets.IterableDataset`. Their results stay equal to the stock ones."""
    if not hasattr(getattr(module, "IterableDataset", None), "cast_column"):
        return  # A project may have a package of its own by this name.
    patch_function(module.IterableDataset, "cast", _cast)
    patch_function(module.IterableDataset, "cast_column", _cast_column)


def _cast(stock: Any, data: Any, features: Any) -> Any:
    return stock(data, _marked(features))


def _cast_column(stock: Any, data: Any, column: str, feature: Any) -> Any:
    return stock(data, column, _marked(feature))


def is_cast(feature: Any) -> bool:
    if isinstance(feature, dict):
        return any(map(is_cast, feature.values()))
    return is_cast(feature.feature) if hasattr(feature, "feature") else hasattr(feature, _MARK)


def _marked(feature: Any) -> Any:
    """A copy with a mark on each innermost feature, since `datasets` rebuilds the lists and dicts around those."""
    if isinstance(feature, dict):
        return type(feature)({name: _marked(each) for name, each in feature.items()})
    feature = copy.copy(feature)
    if hasattr(feature, "feature"):
        feature.feature = _marked(feature.feature)
    elif hasattr(feature, "__dict__"):
        setattr(feature, _MARK, True)
    return feature
