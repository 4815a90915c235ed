"""Notes which features a script has cast to. `datasets` keeps no trace of a cast to the type that it had guessed.

This runs as soon as both libraries are imported, so it imports nothing else.
"""

import copy
import functools
from typing import Any

_MARK = "declared_by_cast"


def install(module: Any) -> None:
    """Wrap `cast` and `cast_column` of `datasets.IterableDataset`. Their results stay equal to the stock ones."""
    kind = module.IterableDataset
    stock_cast, stock_cast_column = kind.cast, kind.cast_column

    @functools.wraps(stock_cast)
    def cast(data: Any, features: Any) -> Any:
        return stock_cast(data, _marked(features))

    @functools.wraps(stock_cast_column)
    def cast_column(data: Any, column: str, feature: Any) -> Any:
        return stock_cast_column(data, column, _marked(feature))

    kind.cast, kind.cast_column = cast, cast_column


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
