"""Batches columns of integers as `default_data_collator` does, without turning each token into a Python object."""

from collections.abc import Collection
from typing import Any

import pyarrow as pa
import torch

from samestep.errors import DataError
from samestep.rows.spans import is_list

_RENAMED = {"label", "label_ids"}


def integer_columns(dataset: Any, wanted: Collection[str] | None) -> list[str]:
    """The `wanted` columns of a `datasets` data set, or all of them. Empty unless they are known to hold integers."""
    schema = getattr(getattr(dataset, "features", None), "arrow_schema", None)
    form = getattr(dataset, "format", {"type": None, "columns": None})
    if schema is None or form["type"] not in (None, "torch"):
        return []
    names = [name for name in form["columns"] or schema.names if wanted is None or name in wanted]
    kinds = (kind.value_type if is_list(kind := schema.field(name).type) else kind for name in names)
    return names if all(map(pa.types.is_integer, kinds)) and not _RENAMED & {*names} else []


def only_columns(names: list[str], batch: dict[str, Any]) -> dict[str, Any]:
    for name in names:
        if not isinstance(batch[name], torch.Tensor):
            raise DataError(f"The column {name!r} has rows of unequal length, or nulls. Pass a data_collator.")
    return {name: batch[name] for name in names}
