"""Stand-ins for the features and the cast of `datasets`, which apply only the types that the user declared."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
from datasets import Features
from datasets.features.features import require_decoding
from datasets.formatting import get_formatter

from samestep.rows.objects import is_objects
from samestep.rows.tables import as_list
from samestep_adapters.datasets import internals
from samestep_adapters.datasets.formats.schemas import CAST_ERRORS, cast, cast_where_possible, for_format
from samestep_adapters.datasets.internals import Node


class Declared(Features):  # type: ignore[misc]
    """The features of some columns, and the guesses that apply to some others. The rest pass unchanged."""

    where_possible: dict[str, Any]
    """Features that are applied to the values that fit them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Declared, (dict(self),), vars(self)

    def __bool__(self) -> bool:
        """`datasets` does not encode rows under features that are false."""
        return bool(len(self) or self.where_possible)

    def encode_example(self, example: Any) -> Any:
        for name in self.where_possible.keys() & example.keys():
            with suppress(*CAST_ERRORS, AttributeError):
                example = example | Features({name: self.where_possible[name]}).encode_example({name: example[name]})
        return example | super().encode_example(self._own(example))

    def decode_example(self, example: Any, token_per_repo_id: Any = None) -> Any:
        return example | super().decode_example(self._own(example), token_per_repo_id)

    def decode_batch(self, batch: Any, token_per_repo_id: Any = None) -> Any:
        return batch | super().decode_batch(self._own(batch), token_per_repo_id)

    def decode_column(self, column: Any, column_name: str, token_per_repo_id: Any = None) -> Any:
        return super().decode_column(column, column_name, token_per_repo_id) if column_name in self else column

    def _own(self, row: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in row.items() if name in self}


class DeclaredCast(internals.OwnCast):
    """A format node that casts the declared columns, adds the known ones that are missing, and does no more."""

    def __init__(self, node: Node, kept: Declared, names: list[str]) -> None:
        super().__init__(node.ex_iterable, node.formatting, kept, node.token_per_repo_id, node.force_convert_to_python)
        self.names, self._is_typed = names, node.is_typed
        self._schema, self._decodes = kept.arrow_schema, require_decoding(kept)
        self._format = node.formatting.format_type if node.formatting else None

    is_typed = property(lambda self: self._is_typed)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        if self.ex_iterable.iter_arrow and not (self._format or self._decodes):
            return ((key, row) for key, table in self.ex_iterable.iter_arrow() for row in as_list(self.fitted(table)))
        if self.ex_iterable.iter_arrow and self._format and not self.formatting.is_table:
            return self._as_tensors()
        missing = {} if self.ex_iterable.is_typed else dict.fromkeys(self.names)
        return ((key, missing | row) for key, row in super().__iter__())

    def _as_tensors(self) -> Iterator[tuple[Any, Any]]:
        """Objects are formatted one by one. NumPy would turn 1 beside "a" into text, and refuse uneven lists."""
        features = None if self.ex_iterable.is_typed else self.features
        formatter = get_formatter(self._format, features=features, token_per_repo_id=self.token_per_repo_id)
        for key, table in self._iter_arrow():
            names, uneven = table.column_names, [field.name for field in table.schema if is_objects(field)]
            batch = formatter.format_batch(table.drop_columns(uneven))
            batch |= {name: map(formatter.recursive_tensorize, table[name].to_pylist()) for name in uneven}
            for values in zip(*(batch[name] for name in names), strict=True):
                yield key, dict(zip(names, values, strict=True))

    def fitted(self, table: pa.Table) -> pa.Table:
        for name in self.names:
            if table.schema.get_field_index(name) < 0:
                table = table.append_column(name, pa.nulls(len(table)))
        if self.features.where_possible:
            table = cast_where_possible(table, Features(self.features.where_possible).arrow_schema, to_json=True)
        if self._schema:
            typed = cast(table, self._schema)
            for field, column in zip(typed.schema, typed.columns, strict=True):
                table = table.set_column(table.schema.get_field_index(field.name), field, column)
        if table.column_names[: len(self.names)] != self.names:
            table = table.select([*self.names, *(name for name in table.column_names if name not in self.names)])
        return for_format(table, is_table=self.formatting.is_table) if self._format else table
