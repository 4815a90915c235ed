"""Runs a few nodes of `datasets` on rows that samestep has read."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from samestep.rows import Rows
from samestep.runtime.faults import is_damage
from samestep_adapters.datasets import internals
from samestep_adapters.datasets.internals import Node, kind
from samestep_adapters.datasets.parts.pieces import compact
from samestep_adapters.datasets.parts.salvage import CutShort, count_good


def run(
    chain: Sequence[Node], as_tables: bool, rows: Rows, first_index: int = 0, verdicts: list[Any] | None = None
) -> Rows:
    """`rows` after a chain of nodes, given from the top down. Only the top one may run user code.

    If that is a filter, `verdicts` gets its verdict on each row.
    """
    node = _over(chain, rows)
    known = {name for each in chain[1:2] for name in getattr(each, "names", ())} - {internals.FILTER_MASK}
    if kind(node) == "map" and node.remove_columns and known and known <= set(node.remove_columns):
        # `remove_columns=data.column_names` means all of them, also the keys that only these rows have.
        names = set().union(*rows) if isinstance(rows, list) else rows.column_names
        node.remove_columns = list({*node.remove_columns, *names})
    if getattr(node, "with_indices", False):
        node.function = _with_offset(node.function, first_index)
    if kind(node) == "filter" and verdicts is not None and not inspect.iscoroutinefunction(node.function):
        node.function = functools.partial(_recording, node.function, node.batched, verdicts)
    found: list[Any] = []
    try:
        with internals.own_event_loops(node):
            found.extend(internals.items(node, as_tables))
        return compact(found) if as_tables else found
    except Exception as error:
        if not is_damage(error) or kind(node) not in ("map", "filter") or internals.column_change(node) is not None:
            raise
        start, stop = _unseen(chain, rows)
        rest = run(chain, as_tables, rows[start:stop], first_index + start) if start < stop else []
        raise CutShort(compact([*found, rest] if as_tables else [found, rest]), error) from None


def _over(chain: Sequence[Node], rows: Rows) -> Node:
    node = internals.fed(chain[-1], [[rows]])
    for upper in reversed(chain[:-1]):
        node = internals.with_children(upper, [node])
    return node


def _unseen(chain: Sequence[Node], rows: Rows) -> tuple[int, int]:
    """The range of good rows that never reached the top node's function, because a later one could not be decoded."""
    top, *passive = chain
    if not passive or (good := count_good(functools.partial(run, passive, False), rows)) == len(rows):
        return 0, 0
    given: list[Any] = []
    with contextlib.suppress(Exception):
        given.extend(internals.items(_over(passive, rows), False))
    batch_size = (top.batch_size if (top.batch_size or 0) > 0 else len(rows)) if top.batched else 1
    return len(given) // batch_size * batch_size, good


def _recording(function: Callable[..., Any], batched: bool, verdicts: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    mask = result[internals.FILTER_MASK]
    if isinstance(result, pa.Table):
        verdicts += map(bool, mask.to_pylist())
    elif not batched:
        verdicts.append(bool(mask))
    elif isinstance(mask, list | tuple) or hasattr(mask, "tolist"):
        verdicts += map(bool, mask.tolist() if hasattr(mask, "tolist") else mask)
    return result


def _with_offset(function: Callable[..., Any], offset: int) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        *inputs, indices = args
        shifted = [index + offset for index in indices] if isinstance(indices, list) else indices + offset
        return function(*inputs, shifted, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    return call_async if inspect.iscoroutinefunction(function) else call
