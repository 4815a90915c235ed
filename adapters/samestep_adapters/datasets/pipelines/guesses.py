"""Tells the types that `datasets` guessed from the first rows from those that the user declared.

`datasets` does not record which is which. So a type counts as declared if it differs from what would be guessed, or if
the script has cast to it.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
from datasets.features.features import require_decoding

from samestep.runtime.seeding import seeded_call
from samestep_adapters.datasets import internals
from samestep_adapters.datasets.formats.csv_files import SEPARATORS
from samestep_adapters.datasets.formats.schemas import is_guess
from samestep_adapters.datasets.internals import Node, children, kind, walk
from samestep_adapters.datasets.pipelines.casts import Declared, DeclaredCast
from samestep_adapters.datasets_casts import is_cast

_JOINS = ("concatenate", "interleave", "zip")


class Guesses:
    """The guesses in one data set."""

    def __init__(self, root: Node, *, applied: bool) -> None:
        """`applied` asks for the casts to the guesses that format 1 made."""
        self._applied = applied
        # Format 1 held uneven values as JSON text, which shows only in a function under `with_format`.
        formats = (node.formatting.format_type for node in walk(root) if kind(node) == "format" and node.formatting)
        self._holds_json = applied and any(formats)
        # Joining data sets makes `datasets` guess the types of an input that has none, such as CSV or a map's result.
        # No node keeps that guess, so it is made again. If a shuffle has split the input, from its first file.
        self._at_joins: dict[tuple[int, int], Any] = {}
        for join in reversed([node for node in walk(root) if kind(node) in _JOINS]):
            for node in sorted(filter(_reads_guessed_files, children(join)), key=_first_file):
                if not (_input_key(node) in self._at_joins or node.is_typed or any(self._above(node))):
                    self._at_joins[_input_key(node)] = _from_first_rows(node)

    @property
    def any_at_joins(self) -> bool:
        return bool(self._at_joins)

    def declared(self, features: Any, below: Node) -> Any:
        """`features` without those that were guessed for the rows of a node."""
        if not _reads_guessed_files(below):
            return features
        guesses = list(self._above(below))
        guessed = {
            name: each for name, each in (features or {}).items() if (name, each) in guesses and not is_cast(each)
        }
        as_json = {name: each for name, each in guessed.items() if self._holds_json and require_decoding(each)}
        kept = Declared({name: each for name, each in (features or {}).items() if name not in guessed} | as_json)
        kept.where_possible = as_json | {
            name: each for name, each in guessed.items() if self._applied and not require_decoding(each)
        }
        return kept

    def removed_from(self, node: Node) -> Node:
        """A node that gives the same rows, but casts nothing to a guessed type."""
        if kind(node) == "format" and isinstance(kept := self.declared(node.features, node.ex_iterable), Declared):
            # `datasets` takes a header with another separator than its `sep` for a single column.
            headers = {name for found in self._at_joins.values() if len(found) == 1 for name in found}
            headers = {name for name in headers if not set(name).isdisjoint(SEPARATORS)}
            return DeclaredCast(node, kept, [name for name in node.features or () if name not in headers])
        return node

    def _above(self, node: Node) -> Iterator[tuple[str, Any]]:
        """The guessed features, under the names that they have above a node."""
        if name := _format_if_guessed(node):
            features = internals.builder_of(node).info.features or {}
            yield from ((column, each) for column, each in features.items() if is_guess(name, column, each))
        elif kind(node) in _JOINS:
            yield from self._joined(children(node))
        elif (change := internals.column_change(node)) is not None or kind(node) != "map":
            for child in children(node):
                yield from (((change or {}).get(column) or column, each) for column, each in self._above(child))

    def _joined(self, inputs: list[Node]) -> Iterator[tuple[str, Any]]:
        columns: dict[str, list[Any]] = {}
        for node in inputs:
            for name, feature in list(self._above(node)) or self._at_joins.get(_input_key(node), {}).items():
                if feature not in columns.setdefault(name, []):
                    columns[name].append(feature)
        for name, features in columns.items():
            # `datasets` refuses to join types that disagree, so there the user has cast the column.
            with suppress(ValueError):
                yield from ((name, each) for each in [internals.joined_feature(features), *features])


def _from_first_rows(node: Node) -> Any:
    # Where no guess is possible, the user has declared all types.
    with suppress(pa.ArrowException, TypeError, ValueError):
        return seeded_call(0, internals.guess_features, node)
    return {}


def _input_key(node: Node) -> tuple[int, int]:
    """The same for all shards of one input of a join. Joining copies the builders, so each input has its own."""
    builders = (id(internals.builder_of(each)) for each in walk(node) if _format_if_guessed(each))
    return next(builders, 0), sum(kind(each) == "map" and internals.column_change(each) is None for each in walk(node))


def _first_file(node: Node) -> list[str]:
    return internals.paths_of(next(filter(_format_if_guessed, walk(node))))[:1]


def _reads_guessed_files(node: Node) -> bool:
    return any(map(_format_if_guessed, walk(node)))


def _format_if_guessed(node: Node) -> str:
    """The format of a leaf whose features, if it has any, were guessed."""
    builder: Any = internals.builder_of(node) if kind(node) == "leaf" else None
    name = internals.format_of(builder)
    if name in ("arrow", "csv", "json", "parquet"):
        return name if builder.config.features is None and internals.has_own_reader(builder) else ""
    return name if name == "webdataset" else ""
