"""Turns raw text into token ids while it is read."""

from collections.abc import Mapping
from datetime import date, time, timedelta
from numbers import Number
from typing import Any

import pyarrow as pa

from samestep.rows import Rows
from samestep.rows.columns import is_untyped, untyped
from samestep.rows.labels import MASKS
from samestep.rows.objects import ABSENT, as_numbers, is_objects, objects
from samestep.rows.spans import is_list, is_number
from samestep.transforms.encoders import Encoder, open_encoder
from samestep.transforms.transform import BadRow, Transform, Transformed

IDS = "input_ids"
_PER_TOKEN = ("labels", *MASKS)


def tokenize(data: Any, tokenizer: Any, *, column: str = "text") -> "Tokenized":
    """`data` as a stream whose rows hold `input_ids` in place of the text `column`.

    `tokenizer` is a hub name, a folder or a loaded transformers tokenizer. The ids are those of `tokenizer(text)`,
    followed by the end-of-document token unless the tokenizer adds it itself. Other columns stay if they hold single
    values. Lists are dropped, since packing would take them for aligned with the ids. Labels and loss masks with one
    number per token are an error.
    """
    return Tokenized(data, Tokenize(open_encoder(tokenizer), column))


class Tokenized(Transformed):
    """A stream of documents as token ids."""

    transform: "Tokenize"

    def decode(self, ids: Any) -> str:
        """The text of a list, array or tensor of ids, with its special tokens."""
        return self.transform.encoder.decode([int(each) for each in ids])


class Tokenize(Transform):
    def __init__(self, encoder: Encoder, column: str) -> None:
        self.encoder, self._column = encoder, column

    def identity(self) -> dict[str, Any]:
        return {"tokenizer": self.encoder.digest, "text_column": self._column}

    def apply(self, rows: Rows) -> Rows:
        if isinstance(rows, list):
            rows = [row if isinstance(row, Mapping) else {self._column: row} for row in rows]
        texts = self._texts_of(rows)
        for number, flaw in enumerate(map(_flaw, texts)):
            if flaw:
                problem = (
                    f"has {flaw} in the column {self._column!r}, where the tokenizer needs text. Repair such rows or "
                    "filter them out, or name another text column."
                )
                # With no text at all, the column is more likely the wrong one than damaged.
                raise BadRow(number, problem, damaged=any(text is None or isinstance(text, str) for text in texts))
        return self._with_ids(rows, texts)

    def _texts_of(self, rows: Rows) -> list[Any]:
        """The text column, once the columns have been checked."""
        if isinstance(rows, list):
            names = list(dict.fromkeys(name for row in rows for name in row))
            lists = [name for name in _PER_TOKEN if name in names and any(_has_numbers(row.get(name)) for row in rows)]
        else:
            names = rows.column_names
            kinds = {name: as_numbers(rows[name]).type for name in _PER_TOKEN if name in names}
            lists = [name for name, kind in kinds.items() if is_list(kind) and is_number(kind.value_type)]
        if self._column not in names:
            problem = (
                f"has no column {self._column!r} to tokenize, only {names!r:.300}. "
                'Name the text column: "text_column" in a config, or column= of tokenize().'
            )
            raise BadRow(0, problem, damaged=False)
        if lists:
            problem = (
                f"has a list {lists[0]!r}, which cannot be matched to newly made tokens, so all of the text would be "
                "trained on. Tokenize in a map of your own, or remove that column."
            )
            raise BadRow(0, problem, damaged=False)
        if isinstance(rows, list):
            return [row.get(self._column) for row in rows]
        try:
            return list(rows[self._column].to_pylist())
        except UnicodeDecodeError:
            # Arrow does not check text as it reads it. This turns the bad bytes into what `_flaw` finds.
            values = rows[self._column].cast(pa.large_binary()).to_pylist()
            return [None if value is None else value.decode(errors="surrogateescape") for value in values]

    def _kept(self, field: pa.Field, column: Any) -> tuple[pa.Field, Any] | None:
        """A column beside the text, without what is no single value."""
        if field.name in (self._column, IDS):
            return None
        is_single = not (pa.types.is_nested(field.type) or isinstance(field.type, pa.BaseExtensionType))
        if not is_untyped(field):
            return (field, column) if is_single else None
        if is_objects(field):
            cells = zip(column.to_pylist(), column.is_valid().to_pylist(), strict=True)
            column = objects([value if is_there and _is_single(value) else ABSENT for value, is_there in cells])
        elif not is_single:
            column = objects([ABSENT] * len(column))
        # Other rows may hold single values there, or lack the column.
        return untyped(field.name, column.type, optional=True), column

    def _with_ids(self, rows: Rows, texts: list[str]) -> Rows:
        ids = self.encoder.encode(texts)
        if not isinstance(rows, list):
            others = [found for each in zip(rows.schema, rows.columns, strict=True) if (found := self._kept(*each))]
            fields, columns = zip(*others, (pa.field(IDS, ids.type), ids), strict=True)
            return pa.Table.from_arrays(list(columns), schema=pa.schema(fields))
        # Python rows stay Python rows: Arrow would cast, or refuse, a column whose type differs from row to row.
        values, ends = ids.values.to_numpy(), ids.offsets.to_numpy()
        return [
            {name: value for name, value in row.items() if name != self._column and _is_single(value)}
            | {IDS: values[start:stop].tolist()}
            for row, start, stop in zip(rows, ends[:-1], ends[1:], strict=True)
        ]


def _flaw(text: Any) -> str | None:
    """What keeps a value from being tokenized, if anything."""
    if not isinstance(text, str):
        return "no value" if text is None else f"a value of the type {type(text).__name__}"
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        found = ascii(text[error.start])
        return f"half of a surrogate pair or a byte that is not UTF-8 ({found} at character {error.start})"
    return None


def _has_numbers(value: Any) -> bool:
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return is_sequence and len(value) > 0 and (isinstance(value[0], Number) or hasattr(value[0], "ndim"))


def _is_single(value: Any) -> bool:
    return (
        value is None
        or isinstance(value, str | bytes | Number | date | time | timedelta)
        or getattr(value, "ndim", None) == 0
    )
