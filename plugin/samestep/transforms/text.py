"""Turns raw text into token ids while it is read."""

from collections.abc import Mapping
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa

from samestep.rows import Rows
from samestep.rows.labels import MASKS
from samestep.rows.objects import as_numbers
from samestep.rows.spans import Spans, is_list, is_number, spans_of
from samestep.transforms.encoders import Encoder
from samestep.transforms.metadata import with_metadata
from samestep.transforms.transform import BadRow, Transform

IDS = "input_ids"
_PER_TOKEN = ("labels", *MASKS)


class CheckIds(Transform):
    """Refuses ids outside a vocabulary, which would otherwise fail in the model's embedding with no word of a file."""

    keeps_columns = True

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def identity(self) -> dict[str, Any]:
        return {}

    def apply(self, rows: Rows) -> Rows:
        spans = ids_of(rows) or ids_of(_with_ids(rows))
        for ids in spans.arrays if spans else ():
            if len(ids) and (ids.min() < 0 or ids.max() >= self._vocab_size):
                problem = (
                    f"has the id {ids[(ids < 0) | (ids >= self._vocab_size)][0]}, which is outside the vocabulary of "
                    f'{self._vocab_size:,}. Check which tokenizer made the file, and the "dtype" of bare tokens. If '
                    'the model has more ids, set the source\'s "vocab_size".'
                )
                raise BadRow(0, problem, damaged=False)
        return rows


class KeepIds(CheckIds):
    """For a source that is tokenized already. The tokenizer has no part in its rows, so none in its identity."""

    def identity(self) -> dict[str, Any]:
        return {"ids_column": IDS}


def ids_of(rows: Rows) -> Spans | None:
    """None unless every row has a list of numbers in `input_ids`."""
    if not isinstance(rows, list):
        return spans_of(rows[IDS]) if IDS in rows.column_names else None
    with suppress(KeyError, IndexError, TypeError, ValueError):
        arrays = [np.asarray(row[IDS], np.int64) for row in rows]
        return Spans.of(np.concatenate(arrays, axis=None), np.array(list(map(len, arrays))))
    return None


def _with_ids(rows: Rows) -> Rows:
    if isinstance(rows, list):
        return [row for row in rows if isinstance(row, Mapping) and row.get(IDS) is not None]
    return rows.select([IDS]).drop_null() if IDS in rows.column_names else rows


class TokenizeText(Transform):
    def __init__(self, encoder: Encoder, column: str) -> None:
        self.encoder, self._column = encoder, column

    def identity(self) -> dict[str, Any]:
        return {"tokenizer": self.encoder.digest, "text_column": self._column}

    def apply(self, rows: Rows) -> Rows:
        return self.with_ids(rows, self.encoder.encode(self.checked_texts(rows)))

    def with_ids(self, rows: Rows, ids: pa.Array) -> Rows:
        """The rows with these ids in place of their text."""
        return with_metadata({IDS: ids}, self._named(rows), without=[self._column])

    def checked_texts(self, rows: Rows) -> list[str]:
        texts = self._texts_of(self._named(rows))
        for number, flaw in enumerate(map(_flaw, texts)):
            if flaw:
                problem = (
                    f"has {flaw} in the column {self._column!r}, where the tokenizer needs text. Repair such rows or "
                    "filter them out, or name another text column."
                )
                # With no text at all, the column is more likely the wrong one than damaged.
                raise BadRow(number, problem, damaged=any(text is None or isinstance(text, str) for text in texts))
        return texts

    def _named(self, rows: Rows) -> Rows:
        if isinstance(rows, list):
            return [row if isinstance(row, Mapping) else {self._column: row} for row in rows]
        return rows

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
                'Name the column of text or messages: "text_column" in a config, or column= of tokenize().'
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
