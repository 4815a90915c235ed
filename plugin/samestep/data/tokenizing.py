"""Turns raw text into token ids while it is read."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date, time, timedelta
from numbers import Number
from typing import Any

import pyarrow as pa

from samestep.data.encoders import Encoder, open_encoder
from samestep.data.opening import open_stream
from samestep.errors import DataError
from samestep.sources import Piece, Rows, Stream

IDS = "input_ids"


def tokenize(data: Any, tokenizer: Any, *, column: str = "text") -> "Tokenized":
    """`data` as a stream whose rows hold `input_ids` in place of the text `column`.

    `tokenizer` is a hub name, a folder or a loaded transformers tokenizer. The ids are those of `tokenizer(text)`,
    followed by the end-of-document token unless the tokenizer adds it itself. Other columns stay if they hold single
    values. Lists are dropped, since packing would take them for aligned with the ids.
    """
    return Tokenized(open_stream(data), open_encoder(tokenizer), column)


class Tokenized(Stream):
    """A stream of documents as token ids, with the units, rows and marks of the stream of their text."""

    def __init__(self, texts: Stream, encoder: Encoder, column: str) -> None:
        self._texts, self._encoder, self._column = texts, encoder, column
        self.units, self.shuffled, self.endless, self.pure = texts.units, texts.shuffled, texts.endless, texts.pure
        self.marks_fit_any_size = texts.marks_fit_any_size

    def decode(self, ids: Any) -> str:
        """The text of a list, array or tensor of ids, with its special tokens."""
        return self._encoder.decode([int(each) for each in ids])

    def identity(self) -> dict[str, Any]:
        return {**self._texts.identity(), "tokenizer": self._encoder.digest, "text_column": self._column}

    def read(self, unit: int, mark: Any, *, size: int, pass_index: int) -> Iterator[Piece]:
        for piece in self._texts.read(unit, mark, size=size, pass_index=pass_index):
            if not len(piece.rows):
                yield piece
            elif isinstance(piece.rows, list):
                yield Piece(self._from_rows(piece.rows, unit), piece.mark)
            else:
                yield Piece(self._from_table(piece.rows, unit), piece.mark)

    def unit_name(self, unit: int) -> str:
        return self._texts.unit_name(unit)

    def shuffled_by(self, seed: int) -> Stream:
        return Tokenized(self._texts.shuffled_by(seed), self._encoder, self._column)

    def locate(self, unit: int, row: int, pass_index: int) -> tuple[str, int]:
        return self._texts.locate(unit, row, pass_index)

    def files(self) -> Sequence[tuple[str, str]]:
        return self._texts.files()

    def first_rows(self) -> Rows:
        return self._texts.first_rows()

    def _from_table(self, table: pa.Table, unit: int) -> pa.Table:
        if self._column not in table.column_names:
            raise self._no_column(table.column_names, unit)
        kept = {
            field.name: values
            for field, values in zip(table.schema, table.columns, strict=True)
            if field.name != self._column
            and not (pa.types.is_nested(field.type) or isinstance(field.type, pa.BaseExtensionType))
        }
        return pa.table({**kept, IDS: self._encode(table[self._column].to_pylist(), unit)})

    def _from_rows(self, rows: list[Any], unit: int) -> list[Any]:
        # Python rows stay Python rows: Arrow would cast, or refuse, a column whose type differs from row to row.
        rows = [row if isinstance(row, Mapping) else {self._column: row} for row in rows]
        for row in rows:
            if self._column not in row:
                raise self._no_column(list(row), unit)
        ids = self._encode([row[self._column] for row in rows], unit)
        values, ends = ids.values.to_numpy(), ids.offsets.to_numpy()
        return [
            {name: value for name, value in row.items() if name != self._column and _is_single(value)}
            | {IDS: values[start:stop].tolist()}
            for row, start, stop in zip(rows, ends[:-1], ends[1:], strict=True)
        ]

    def _encode(self, texts: list[Any], unit: int) -> pa.ListArray:
        for text in texts:
            if not isinstance(text, str):
                found = "no value" if text is None else f"a {type(text).__name__}"
                raise DataError(
                    f"A row of {self.unit_name(unit)} has {found} in the column {self._column!r}, where the tokenizer "
                    "needs text. Filter such rows out, or name another text column."
                )
        return self._encoder.encode(texts)

    def _no_column(self, names: list[Any], unit: int) -> DataError:
        return DataError(
            f"A row of {self.unit_name(unit)} has no column {self._column!r} to tokenize, only {names!r:.300}. "
            'Name the text column: "text_column" in a config, or column= of tokenize().'
        )


def _is_single(value: Any) -> bool:
    return (
        value is None
        or isinstance(value, str | bytes | Number | date | time | timedelta)
        or getattr(value, "ndim", None) == 0
    )
