"""Tells the types that `datasets` guessed from the first rows of a file from those that the user declared."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from datasets import Features, Json, List, Value
from datasets.features.features import require_decoding

from samestep.rows.tables import as_list
from samestep_adapters.datasets import internals
from samestep_adapters.datasets.formats.schemas import cast, for_format
from samestep_adapters.datasets.internals import Node, children, kind, walk

_TYPED_FORMATS, _TEXT_FORMATS = ("arrow", "parquet"), ("csv", "json")
_UNTYPED_MEMBERS = ("json", "jsn", "json.gz", "mp", "msg", "msgpack", "cbor")
# `string` is not among them: casting to it is how users make the ids of several data sets agree.
_GUESSABLE = [*map(Value, ("null", "bool", "int64", "uint64", "float64", "large_string", "timestamp[s]")), Json()]


class Declared(Features):  # type: ignore[misc]
    """The features of some columns. The other columns pass unchanged."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Declared, (dict(self),)

    def encode_example(self, example: Any) -> Any:
        return example | super().encode_example(self._own(example))

    def decode_example(self, example: Any, token_per_repo_id: Any = None) -> Any:
        return example | super().decode_example(self._own(example), token_per_repo_id)

    def decode_batch(self, batch: Any, token_per_repo_id: Any = None) -> Any:
        return batch | super().decode_batch(self._own(batch), token_per_repo_id)

    def decode_column(self, column: Any, column_name: str, token_per_repo_id: Any = None) -> Any:
        return super().decode_column(column, column_name, token_per_repo_id) if column_name in self else column

    def _own(self, row: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in row.items() if name in self}


def declared(features: Any, below: Node) -> Any:
    """`features` without those that were guessed for the files beneath."""
    if not any(map(_format_if_guessed, walk(below))):
        return features
    guesses, regrouped = list(_guesses(below)), has_hidden_guesses(below)
    return Declared(
        {
            name: feature
            for name, feature in (features or {}).items()
            if (name, feature) not in guesses and not (regrouped and _is_guessable(feature))
        }
    )


def without_guesses(node: Node) -> Node:
    """A node that gives the same rows, but casts nothing to a guessed type."""
    if kind(node) == "format" and isinstance(kept := declared(node.features, node.ex_iterable), Declared):
        return Uncast(node, kept)
    return node


def has_hidden_guesses(node: Node) -> bool:
    """Whether joining data sets made `datasets` guess types, which no node records, for CSV, JSON or a map of them."""
    if kind(node) == "map" and internals.column_change(node) is None:
        return False
    if kind(node) not in ("concatenate", "interleave", "zip"):
        return any(map(has_hidden_guesses, children(node)))
    return any(
        _format_if_guessed(each) in _TEXT_FORMATS
        for child in children(node)
        if not any(_guesses(child))
        for each in walk(child)
    ) or any(map(has_hidden_guesses, children(node)))


class Uncast(internals.Formatted):  # type: ignore[misc]
    """Casts the declared columns, adds the known ones that are missing, and leaves all else as it is."""

    def __init__(self, node: Node, kept: Declared) -> None:
        super().__init__(node.ex_iterable, node.formatting, kept, node.token_per_repo_id, node.force_convert_to_python)
        self.names, self._is_typed = list(node.features or ()), node.is_typed
        self._schema, self._decodes = kept.arrow_schema, require_decoding(kept)
        self._format = node.formatting.format_type if node.formatting else None

    is_typed = property(lambda self: self._is_typed)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        if self.ex_iterable.iter_arrow and not (self._format or self._decodes):
            return ((key, row) for key, table in self._iter_arrow() for row in as_list(table))
        missing = {} if self.ex_iterable.is_typed else dict.fromkeys(self.names)
        return ((key, missing | row) for key, row in super().__iter__())

    def _iter_arrow(self) -> Iterator[tuple[Any, pa.Table]]:
        return ((key, self.fitted(table)) for key, table in self.ex_iterable.iter_arrow())

    def fitted(self, table: pa.Table) -> pa.Table:
        for name in self.names:
            if table.schema.get_field_index(name) < 0:
                table = table.append_column(name, pa.nulls(len(table)))
        if self._schema:
            typed = cast(table, self._schema)
            for field, column in zip(typed.schema, typed.columns, strict=True):
                table = table.set_column(table.schema.get_field_index(field.name), field, column)
        if table.column_names[: len(self.names)] != self.names:
            table = table.select([*self.names, *(name for name in table.column_names if name not in self.names)])
        return for_format(table, is_table=self.formatting.is_table) if self._format else table


def is_guess(format_name: str, column: str, feature: Any) -> bool:
    """Whether a builder's feature says no more than what its first rows held, unlike an image or a card's label."""
    if format_name in _TYPED_FORMATS:
        return not require_decoding(feature, ignore_decode_attribute=True)
    is_member = format_name == "webdataset" and column.endswith(_UNTYPED_MEMBERS)
    return (format_name in _TEXT_FORMATS or is_member) and _is_guessable(feature, nested=True)


def _format_if_guessed(node: Node) -> str:
    """The format of a leaf whose features, if it has any, were guessed."""
    builder: Any = internals.builder_of(node) if kind(node) == "leaf" else None
    name = internals.format_of(builder)
    if name in _TYPED_FORMATS + _TEXT_FORMATS:
        return name if builder.config.features is None and internals.has_own_reader(builder) else ""
    return name if name == "webdataset" else ""


def _guesses(node: Node) -> Iterator[tuple[str, Any]]:
    """The guessed features, under the names that they have above a node."""
    if name := _format_if_guessed(node):
        for column, feature in (internals.builder_of(node).info.features or {}).items():
            if is_guess(name, column, feature):
                yield column, feature
    change = node.change if kind(node) == "columns" else internals.column_change(node)
    if kind(node) != "map" or change is not None:
        for child in children(node):
            yield from (((change or {}).get(column) or column, feature) for column, feature in _guesses(child))


def _is_guessable(feature: Any, nested: bool = False) -> bool:
    if isinstance(feature, dict):
        return all(_is_guessable(each, True) for each in feature.values())
    if type(feature) is List and feature.length == -1:
        return _is_guessable(feature.feature, True)
    return feature in _GUESSABLE or (nested and feature == Value("string"))
