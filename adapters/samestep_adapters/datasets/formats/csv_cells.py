"""Gives the cells of a CSV file their values. Only a column of numbers or of booleans has any but text."""

import math
import re
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from samestep.rows.objects import exact
from samestep_adapters.datasets import internals

# A leading zero marks a code, such as a postcode, and a plus sign before several digits a phone number.
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,999})|\+[0-9]")
_DECIMAL = re.compile(r"(?!\+[0-9]+$)[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_LEADING_ZEROS = re.compile(r"^(?:\+|(-))?0*(?=[0-9])")
_INFINITY = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
_SHORT_NUMBERS = {pa.int64(): r"^-?(0|[1-9][0-9]{0,17})$", pa.float64(): r"^-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?$"}


class Cells:
    """Reads the cells of one column, by the options of `pandas.read_csv`."""

    def __init__(self, config: Any, name: str, *, as_format_1: bool) -> None:
        """Format 1 took "007" for a number, and "NA" for no value also among text."""
        self._config, self._as_format_1 = config, as_format_1
        asked = config.na_values.get(name) if isinstance(config.na_values, dict) else config.na_values
        asked = asked if isinstance(asked, list | tuple | set) else [] if asked is None else [asked]
        words = {*map(str, asked), *(str(float(each)) for each in asked if isinstance(each, int))}
        self.missing_text = (words | {""} if config.keep_default_na else words) if config.na_filter else set()
        self.missing = self.missing_text | (
            internals.NA_WORDS if config.keep_default_na and config.na_filter else set()
        )
        """The cells that stand for no value among numbers. Among text, words such as NA are text."""
        if as_format_1:
            self.missing_text = self.missing
        self._booleans = dict.fromkeys(["True", "TRUE", "true", *(config.true_values or ())], True)
        self._booleans |= dict.fromkeys(["False", "FALSE", "false", *(config.false_values or ())], False)

    def type_of(self, cells: set[str]) -> pa.DataType:
        """The type of a column that has these cells."""
        if not (cells := cells - self.missing):
            return pa.string()
        kinds = set()
        for cell in cells:
            if (kind := type(self._number(cell))) is str:
                return pa.bool_() if cells <= self._booleans.keys() else pa.string()
            kinds.add(kind)
        return pa.float64() if float in kinds else pa.int64()

    def read(self, cells: list[str], kind: pa.DataType) -> pa.Array:
        """A cell that is not of the column's type stays the text that it is."""
        texts = pa.array(cells, pa.string())
        missing = pa.array(list(self.missing_text if kind == pa.string() else self.missing), pa.string())
        if (is_missing := pc.is_in(texts, missing)).true_count:
            texts = pc.if_else(is_missing, None, texts)
        if kind == pa.string():
            return texts
        if kind == pa.bool_():
            return exact([self._booleans.get(cell, cell) for cell in texts.to_pylist()])
        is_usual = self._config.decimal == "." and not self._config.thousands
        if is_usual and not pc.match_substring_regex(texts, _SHORT_NUMBERS[kind]).false_count:
            return texts.cast(kind)
        wanted = int if kind == pa.int64() else float
        return exact([None if cell is None else _if_equal(wanted, self._number(cell)) for cell in texts.to_pylist()])

    def _number(self, cell: str) -> int | float | str:
        digits = cell.strip().replace(self._config.thousands or "", "")
        if self._config.decimal != ".":
            digits = digits.replace(".", "?").replace(self._config.decimal, ".")
        if self._as_format_1:
            digits = _LEADING_ZEROS.sub(r"\1", digits)
        if _INTEGER.fullmatch(digits):
            return int(digits)
        is_float = (_DECIMAL.fullmatch(digits) and math.isfinite(float(digits))) or _INFINITY.fullmatch(digits)
        return float(digits) if is_float else cell


def _if_equal(wanted: type, value: Any) -> Any:
    """CSV has no types: "2" and "2.0" fit any column of numbers."""
    with suppress(ValueError, OverflowError):
        if wanted(value) == value:
            return wanted(value)
    return value
