"""Rewrites a chain of nodes so that tables stay whole where `datasets` would go row by row."""

from datasets import Features

from samestep_adapters.datasets import internals
from samestep_adapters.datasets.internals import Node, kind


def simplified(node: Node) -> Node:
    """A chain that gives the same rows."""
    node = internals.with_children(node, [simplified(child) for child in internals.children(node)])
    if kind(node) == "format" and not (node.formatting and node.formatting.format_type):
        node.ex_iterable = _without(node.ex_iterable, "rebatch")
    if (change := internals.column_change(node)) is None:
        return node
    below = _without(node.ex_iterable, "rebatch")
    features = below.features if kind(below) == "format" else None
    below = _without(_without(below, "format"), "rebatch")
    if not below.iter_arrow:
        return node
    if features and kind(below) == "leaf" and features == _read_features(below):
        # Columns that go need not be read.
        kept = [name for name in features if change.get(name, name) is not None]
        if 0 < len(kept) < len(features):
            below, features = internals.selected(below, kept), Features({name: features[name] for name in kept})
    return internals.ChangedColumns(internals.formatted(below, features), change)


def _without(node: Node, unwanted: str) -> Node:
    """The node beneath, if this one is of the unwanted kind and gets tables."""
    return node.ex_iterable if kind(node) == unwanted and node.ex_iterable.iter_arrow else node


def _read_features(leaf: Node) -> Features | None:
    builder = internals.builder_of(leaf)
    return builder.info.features if internals.format_of(builder) else None
