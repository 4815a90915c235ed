"""Brings a file's table to the stream's schema without changing a value."""

from collections.abc import Iterable

import pyarrow as pa
from datasets.table import table_cast

from samestep.errors import DataError

REMEDY = "Make the files agree, or declare `features`, or keep only the columns that you need (`columns` in a config)."


def merged(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """A schema that fits all of these. Where none does the earlier type stays, and the later file fails when read."""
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


def refuse_other_columns(names: Iterable[str], schema: pa.Schema) -> None:
    if other := [name for name in names if name not in schema.names]:
        raise DataError(f"It has the columns {other}, but the data set's columns are {schema.names}. {REMEDY}")


def conform(table: pa.Table, schema: pa.Schema, *, declared: bool) -> pa.Table:
    """`table` with this schema, null where a column is missing. Only a declared type may change a value."""
    if table.schema == schema:
        return table.replace_schema_metadata(schema.metadata)
    table = table.select([name for name in schema.names if name in table.column_names])
    if not table.num_columns:
        raise DataError(f"It has none of the data set's columns {schema.names}. {REMEDY}")
    for name, column in zip(table.column_names, table.columns, strict=True):
        wanted = schema.field(name).type
        if not (declared or column.null_count == len(column) or _keeps_values(column.type, wanted)):
            raise DataError(f"Its column {name!r} holds {column.type}, but the data set's holds {wanted}. {REMEDY}")
        if column.null_count == len(column):
            table = table.set_column(table.column_names.index(name), name, pa.nulls(len(table), wanted))
    try:
        return table_cast(table, schema)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise DataError(f"Its values do not fit the data set's types ({error}). {REMEDY}") from None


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
