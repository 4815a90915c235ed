"""Brings a table to the stream's columns. Only a type that the user declared may change a value."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from functools import partial
from types import NoneType
from typing import Any

import pyarrow as pa
from datasets import Features, Json, List, Value
from datasets.features.features import require_decoding
from datasets.table import table_cast
from datasets.utils.json import json_encode_field

from samestep.errors import DataError
from samestep.rows.columns import untyped
from samestep.rows.objects import as_numbers, is_objects, objects
from samestep.rows.spans import is_list
from samestep.rows.tables import kind_of

CAST_ERRORS = (TypeError, ValueError, NotImplementedError, OverflowError)
_UNTYPED_MEMBERS = ("json", "jsn", "json.gz", "mp", "msg", "msgpack", "cbor")
_GUESSED_FROM_TEXT = ("null", "bool", "int64", "uint64", "float64", "string", "large_string", "timestamp[s]")
_as_json = partial(json.dumps, ensure_ascii=False)
_unless_json = partial(json_encode_field, json_field_path=[])
REMEDY = "Make the files agree, or declare `features`, or keep only the columns that you need (`columns` in a config)."


def merged(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """A schema that fits all of these. Where a column has no common type, it gets the first one."""
    fields: dict[str, pa.Field] = {}
    for field in (field for schema in schemas for field in schema):
        both = [pa.schema([fields.get(field.name, field)]), pa.schema([field])]
        try:
            fields[field.name] = pa.unify_schemas(both, promote_options="permissive")[0]
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            continue
    return pa.schema(fields.values())


def has_unknown_type(kind: pa.DataType) -> bool:
    """Whether a part of this type comes from nothing but nulls or empty lists."""
    return pa.types.is_null(kind) or any(has_unknown_type(kind.field(index).type) for index in range(kind.num_fields))


def features_of(schema: pa.Schema) -> Any:
    """A type that `datasets` has no feature for, such as a map, counts as unknown. Its values are read all the same."""
    features: dict[str, Any] = {}
    for field in schema:
        try:
            features |= Features.from_arrow_schema(pa.schema([field], schema.metadata))
        except CAST_ERRORS:
            features[field.name] = Value("null")
    return Features(features)


def is_guess(format_name: str, column: str, feature: Any) -> bool:
    """Whether a builder's feature says no more than what its first rows held, unlike an image or a card's label."""
    if format_name in ("arrow", "parquet"):
        return not require_decoding(feature, ignore_decode_attribute=True)
    if isinstance(feature, dict):
        return all(is_guess(format_name, column, each) for each in feature.values())
    if type(feature) is List and feature.length == -1:
        return is_guess(format_name, column, feature.feature)
    is_text = format_name in ("csv", "json") or (format_name == "webdataset" and column.endswith(_UNTYPED_MEMBERS))
    return is_text and feature in [*map(Value, _GUESSED_FROM_TEXT), Json()]


def require_known_column(names: list[str], schema: pa.Schema) -> None:
    if not set(names) & set(schema.names):
        raise DataError(f"It has the columns {names}, and none of the data set's columns {schema.names}. {REMEDY}")


def conform(table: pa.Table, schema: pa.Schema, *, keep_others: bool) -> pa.Table:
    """`table` in this schema, with nulls for a missing column. A column that the cast would change keeps its type."""
    if table.schema == schema:
        return table.replace_schema_metadata(schema.metadata)
    require_known_column(table.column_names, schema)
    fields, columns = [], []
    for field in schema:
        column = table[field.name] if field.name in table.column_names else pa.nulls(len(table))
        if column.null_count == len(column) or _keeps_values(column.type, field.type):
            with suppress(*CAST_ERRORS):
                column = _cast(column, field, schema)
        fields.append(field if column.type == field.type else untyped(field.name, column.type))
        columns.append(column)
    for name in table.column_names if keep_others else ():
        if name not in schema.names:
            columns.append(objects(table[name].to_pylist()))
            fields.append(untyped(name, columns[-1].type, optional=True))
    return pa.Table.from_arrays(columns, schema=pa.schema(fields, schema.metadata))


def cast(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The columns of a declared schema, cast as `datasets` casts them, with nulls for a missing one."""
    if table.schema == schema:
        return pa.Table.from_arrays(table.columns, schema=schema)
    require_known_column(table.column_names, schema)
    columns = []
    for field in schema:
        column = table[field.name] if field.name in table.column_names else pa.nulls(len(table))
        try:
            columns.append(_cast_any(column, field, schema))
        except CAST_ERRORS as error:
            raise DataError(
                f"Its column {field.name!r} does not fit the declared type {field.type} ({str(error)[:300]}). "
                "Declare another type, or none."
            ) from None
    return pa.Table.from_arrays(columns, schema=schema)


def cast_where_possible(table: pa.Table, schema: pa.Schema, *, to_json: bool = False) -> pa.Table:
    """Casts each of the schema's columns that fits its type, as format 1 did. Only `to_json` makes values text."""
    for field in schema:
        if (place := table.schema.get_field_index(field.name)) >= 0 and (
            to_json or "arrow.json" not in str(field.type)
        ):
            column = table.column(place)
            with suppress(*CAST_ERRORS):
                if column.null_count == len(column) or kind_of(field.type) not in (None, "text", ["text"]):
                    column = _cast_any(column, field, schema, _as_json)
            if column.type == field.type:
                table = table.set_column(place, field, column)
    return table


def for_format(table: pa.Table, *, is_table: bool) -> pa.Table:
    """Prepares columns of objects for `with_format`, which needs one type for each. JSON text is the last resort."""
    for place, field in enumerate(table.schema):
        if is_objects(field):
            column = _as_unsigned(as_numbers(table.column(place)))
            if is_table and is_objects(column):
                try:
                    column = pa.array(values := column.to_pylist())
                except CAST_ERRORS:
                    column = pa.array([None if value is None else json.dumps(value, default=str) for value in values])
            table = table.set_column(place, field.with_type(column.type), column)
    return table


def _as_unsigned(column: Any) -> Any:
    """Integers that are too large for int64, such as hashes, in uint64 if that holds them."""
    if is_objects(column) and set(map(type, values := column.to_pylist())) - {NoneType} == {int}:
        with suppress(*CAST_ERRORS):
            return pa.array(values, pa.uint64())
    return column


def _cast(column: Any, field: pa.Field, schema: pa.Schema) -> Any:
    if column.type == field.type:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), field.type)
    return table_cast(pa.table({field.name: column}), pa.schema([field], schema.metadata))[field.name]


def _cast_any(column: Any, field: pa.Field, schema: pa.Schema, encode: Callable[[Any], Any] = _unless_json) -> Any:
    if column.type == field.type or not (is_objects(column) or "arrow.json" in str(field.type)):
        with suppress(*CAST_ERRORS):
            return _cast(column, field, schema)
    values = [_prepared(value, field.type, encode) for value in column.to_pylist()]
    try:
        column = pa.array(values)
    except (OverflowError, pa.ArrowInvalid):
        if "uint64" not in str(field.type):
            raise
        column = pa.array(values, field.type)
    return _cast(column, field, schema)


def _prepared(value: Any, kind: pa.DataType, encode: Callable[[Any], Any]) -> Any:
    """A Python value in a form that Arrow can cast to a declared type."""
    if value is None or (value != value and not pa.types.is_floating(kind)):  # pandas writes NaN for a missing value.
        return None
    if kind == pa.json_():
        return encode(value)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {field.name: _prepared(value.get(field.name), field.type, encode) for field in kind}
    if isinstance(value, list) and is_list(kind):
        return [_prepared(item, kind.value_type, encode) for item in value]
    if isinstance(value, str) and pa.types.is_timestamp(kind):
        return datetime.fromisoformat(value)
    if isinstance(value, int | float | dict | list) and (pa.types.is_string(kind) or pa.types.is_large_string(kind)):
        return _as_json(value)
    return float(value) if isinstance(value, int) and pa.types.is_floating(kind) else value


def _keeps_values(found: pa.DataType, wanted: pa.DataType) -> bool:
    """Whether a checked cast either gives equal values or fails."""
    types = pa.types
    if found == wanted or types.is_null(found):
        return True
    if types.is_dictionary(found):
        return _keeps_values(found.value_type, wanted)
    if types.is_struct(found) and types.is_struct(wanted):
        return all(field.name in wanted.names and _keeps_values(field.type, wanted[field.name].type) for field in found)
    if types.is_floating(found):
        return bool(types.is_floating(wanted) and found.bit_width <= wanted.bit_width)
    if types.is_timestamp(found):
        return bool(types.is_timestamp(wanted) and found.tz == wanted.tz)
    for family in (
        (types.is_integer,),
        (types.is_string, types.is_large_string, types.is_string_view),
        (types.is_binary, types.is_large_binary, types.is_binary_view),
        (types.is_list, types.is_large_list, types.is_fixed_size_list),
    ):
        if any(test(found) for test in family) and any(test(wanted) for test in family):
            return not types.is_nested(found) or _keeps_values(found.value_type, wanted.value_type)
    return False
