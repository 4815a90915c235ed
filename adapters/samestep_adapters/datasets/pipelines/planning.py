"""Rebuilds a chain of `datasets` nodes from parts, split into units wherever that leaves the rows the same."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from samestep.errors import ConfigError
from samestep.order.keys import key
from samestep.rows import Rows
from samestep.sources import Visit
from samestep_adapters.datasets import internals
from samestep_adapters.datasets.formats.leaves import Leaves
from samestep_adapters.datasets.internals import Node, children, kind, walk
from samestep_adapters.datasets.parts import Format1, Part
from samestep_adapters.datasets.parts.orders import EACH_ROW_ONCE, Buffered, Interleaved, Swapped, Zipped
from samestep_adapters.datasets.parts.pieces import compact
from samestep_adapters.datasets.parts.steps import (
    Changed,
    Concatenated,
    Emptied,
    Joined,
    Mapped,
    Repeated,
    Replayed,
    Sliced,
)
from samestep_adapters.datasets.pipelines import running
from samestep_adapters.datasets.pipelines.casts import DeclaredCast
from samestep_adapters.datasets.pipelines.guesses import Guesses
from samestep_adapters.datasets.pipelines.simplifying import simplified
from samestep_adapters.datasets.storage.hub import Commits

_PASSIVE = ("format", "rebatch", "select", "columns")
"""The nodes that run no user code and keep every row."""


@dataclass(frozen=True)
class _Needs:
    """What the nodes above ask of a node."""

    tables: bool
    in_order: bool = False
    """They depend on the order of all rows, so the node must be one unit that has plain iteration's order."""
    picked_by: str = ""
    """The `take` or `skip` above, if any."""
    may_end: bool = True
    """Nothing follows these rows, so an endless repeat can be left to the loader."""
    columns: list[str] | None = None
    """The only columns that they use, where that is known."""


class PartBuilder:
    """Plans one data set, and notes what it has left to the loader."""

    def __init__(self, root: Node, format_1: Format1 | None, commits: Commits) -> None:
        self._only_dropped = format_1 is Format1.LOST_ROWS
        self.shuffled = self.endless = False
        self.guesses = Guesses(root, applied=format_1 is Format1.ROWS_AND_VALUES)
        self._leaves = Leaves(sum(node.num_shards for node in walk(root) if kind(node) == "leaf"), format_1, commits)
        # A shuffle's order depends on whether it gets tables or rows, so nothing may change where one is kept.
        self._keeps_shuffle = any(kind(each) == "shuffle" for top in _topmost_in_order(root) for each in walk(top))
        self.root = root if self._keeps_shuffle else simplified(root)

    def plan(self, root: Node) -> Part:
        """The parts for `self.root`, or for a format node over it."""
        # A shuffle must get what it gets in plain iteration, which asks for tables only through a last format node.
        tables = bool(root.iter_arrow) and (kind(root) == "format" or not self._keeps_shuffle)
        return self._plan(root, _Needs(tables))

    def _plan(self, node: Node, needs: _Needs) -> Part:
        part = self._part(node, needs)
        # The CSV rows that format 1 lost are read on their own. A step such as skip() would then pick other rows, and
        # might train on held-out ones, so it gives none.
        if self._only_dropped and (_needs_order(node) or (kind(node) == "leaf" and part.label != "csv")):
            return Emptied(part)
        return part

    def _part(self, node: Node, needs: _Needs) -> Part:
        match kind(node):
            case "leaf":
                leaf = self._leaves.open(node, needs.columns, in_order=needs.in_order, shuffled=self.shuffled)
                return Joined(leaf) if needs.in_order else leaf
            case "format" | "rebatch" | "select" | "columns":
                return self._passive(node, needs)
            case "map" | "filter" if not getattr(node, "is_batch_accumulate_arrow_table_function", False):
                return self._mapped(node, needs)
            case "shuffle":
                return self._shuffle(node, needs)
            case "interleave shards":
                return self._plan(internals.shards_interleaved(node), needs)
            case "interleave" if children(node):
                return self._interleave(node, needs)
            case "concatenate" | "interleave":
                return self._concatenate(node, needs)
            case "repeat":
                return self._repeat(node, needs)
            case "take" | "skip":
                child = self._plan(node.ex_iterable, replace(needs, in_order=True, picked_by=kind(node)))
                return Sliced(child, 0, max(node.n, 0)) if kind(node) == "take" else Sliced(child, node.n, None)
            case "zip":
                return Zipped(self._in_order(node, needs), functools.partial(_zip, node, needs.tables))
        return self._other(node, needs)

    def _in_order(self, node: Node, needs: _Needs) -> list[Part]:
        return [self._plan(child, replace(_below(node, needs), in_order=True)) for child in children(node)]

    def _chain(self, top: Node, needs: _Needs) -> tuple[list[Node], Part]:
        """A node with the passive ones beneath it, and the part that feeds them."""
        chain, needs = [top], _below(top, needs)
        while kind(node := chain[-1].ex_iterable) in _PASSIVE:
            chain.append(node)
            needs = _below(node, needs)
        return list(map(self.guesses.removed_from, chain)), self._plan(node, needs)

    def _passive(self, node: Node, needs: _Needs) -> Part:
        if kind(node) == "rebatch" and node.ex_iterable.iter_arrow:
            return self._plan(node.ex_iterable, needs)
        # A node that gets tables can run alone. One that gives rows must run with the nodes that batch them.
        alone = needs.tables and node.ex_iterable.iter_arrow
        if alone:
            chain, child = [self.guesses.removed_from(node)], self._plan(node.ex_iterable, _below(node, needs))
        else:
            chain, child = self._chain(node, needs)
        run = functools.partial(running.run, chain, needs.tables)
        if alone and isinstance(chain[0], DeclaredCast):
            return Changed(child, chain[0].fitted)
        if alone and kind(node) == "format":
            schema = node.features.arrow_schema if node.features else None
            return Changed(child, functools.partial(_unless_it_fits, schema, run))
        return Changed(child, run)

    def _mapped(self, node: Node, needs: _Needs) -> Part:
        chain, child = self._chain(node, replace(needs, in_order=needs.in_order or _needs_order(node)))
        batch_size = (node.batch_size if (node.batch_size or 0) > 0 else None) if node.batched else 1
        run = functools.partial(running.run, chain, needs.tables)
        if internals.column_change(node) is not None:
            return Changed(child, run)
        return Mapped(child, run, batch_size, kind(node) if not node.batched else f"{kind(node)}({batch_size})")

    def _shuffle(self, node: Node, needs: _Needs) -> Part:
        if needs.in_order and _is_seeded(node.generator, needs, "shuffle"):
            child, table_rows = self._plan(node.ex_iterable, needs), None
            if internals.BEFORE_5_1:
                return Swapped(child, node.buffer_size, node.generator)
            if needs.tables:
                table_rows = next(each.batch_size for each in walk(node) if kind(each) == "rebatch")
                if kind(node.ex_iterable) == "rebatch":
                    child = Interleaved([child], EACH_ROW_ONCE, table_rows)  # Cuts the tables as `datasets` does.
            return Buffered(child, node.buffer_size, node.generator, table_rows)
        self.shuffled = True
        if _is_seeded(node.generator, needs, "shuffle") and any(_topmost_in_order(node.ex_iterable)):
            # Here the order and grouping of the shards decide which rows there are. Only the buffer can go.
            below = node.ex_iterable
            groups = children(internals.shards_interleaved(below)) if kind(below) == "interleave shards" else [below]
            return Concatenated([self._plan(group, replace(needs, may_end=len(groups) == 1)) for group in groups])
        return self._plan(internals.unshuffled(node), needs)

    def _interleave(self, node: Node, needs: _Needs) -> Part:
        first = children(node)[0]
        turn_rows = first.batch_size if needs.tables and kind(first) == "rebatch" else 1
        if (probabilities := getattr(node, "probabilities", None)) is None:
            return Interleaved(self._in_order(node, needs), node.stopping_strategy, turn_rows)
        seeded = _is_seeded(node.generator, needs, "interleave_datasets")
        generator = node.generator if seeded else np.random.default_rng(0)
        return Interleaved(self._in_order(node, needs), node.stopping_strategy, turn_rows, probabilities, generator)

    def _concatenate(self, node: Node, needs: _Needs) -> Part:
        shuffled = self.shuffled and not needs.in_order
        parts = [self._plan(child, replace(_below(node, needs), may_end=False)) for child in children(node)]
        if shuffled:
            # A shuffle inside a shuffled concatenation cannot be undone, since it was cut into single shards.
            parts.sort(key=lambda part: key(repr([list(each.files()) for each in part.walk()])))
        return Joined(Concatenated(parts)) if needs.in_order else Concatenated(parts)

    def _repeat(self, node: Node, needs: _Needs) -> Part:
        if node.num_times is not None:
            repeated = Repeated(self._plan(node.ex_iterable, needs), node.num_times)
            return Joined(repeated) if needs.in_order else repeated
        if needs.in_order or not needs.may_end:
            return Joined(self._plan(node.ex_iterable, replace(needs, in_order=True)), endless=True)
        self.endless = True
        return self._plan(node.ex_iterable, needs)

    def _other(self, node: Node, needs: _Needs) -> Part:
        parts = self._in_order(node, needs)

        def start(unit: int, size: int, seed: int) -> Iterator[Any]:
            size = getattr(node, "batch_size", None) or size
            inputs = [
                (each.rows for each in part.read(Visit(0), None, size, key(seed, i))) for i, part in enumerate(parts)
            ]
            return internals.items(internals.fed(node, inputs), needs.tables)

        name = parts[0].name if parts else lambda unit: type(node).__name__
        return Replayed(start, name, needs.tables, 1, "other", children=parts)


def _below(node: Node, needs: _Needs) -> _Needs:
    """What a node asks of its children, given what is asked of it."""
    match kind(node):
        case "select":
            return replace(needs, columns=list(node.column_names))
        case "rebatch":
            return replace(needs, tables=needs.tables and bool(node.ex_iterable.iter_arrow))
        case "format" | "columns":
            return replace(needs, tables=bool(node.ex_iterable.iter_arrow), columns=None)
        case "map" | "filter":
            return replace(needs, tables=bool(node.iter_arrow), columns=None)
    return replace(needs, columns=None)


def _needs_order(node: Node) -> bool:
    if kind(node) in ("map", "filter"):
        joins_rows = node.drop_last_batch or (node.batch_size or 0) <= 0 or internals.makes_batches(node)
        return bool(node.with_indices or (node.batched and joins_rows))
    return kind(node) in ("take", "skip", "interleave", "zip", "other")


def _topmost_in_order(node: Node) -> Iterator[Node]:
    if _needs_order(node):
        yield node
    else:
        for child in children(node):
            yield from _topmost_in_order(child)


def _is_seeded(generator: Any, needs: _Needs, call: str) -> bool:
    bits = getattr(generator, "bit_generator", None)
    # Without a seed, NumPy takes 128 bits from the operating system.
    seeded = isinstance(bits, np.random.PCG64) and np.max(getattr(bits.seed_seq, "entropy", 0)) < 1 << 64
    if needs.picked_by and not seeded:
        raise ConfigError(
            f"{call}() has no seed, so the {needs.picked_by}() after it picks other rows in every process and after "
            f"every restart. Pass {call}(seed=...) with a number below 2**64."
        )
    return bool(seeded)


def _unless_it_fits(schema: Any, cast: Callable[[Rows], Rows], table: Any) -> Rows:
    return table if schema is None or table.schema == schema else cast(table)


def _zip(node: Node, as_tables: bool, runs: list[Rows]) -> Rows:
    found = list(internals.items(internals.fed(node, [[rows] for rows in runs]), as_tables))
    return compact(found) if as_tables else found
