"""Gathers results such as logits. Tensors stay on their device, and go through the job's own process group."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samestep.runtime.exchange import Exchange
from samestep.runtime.torch_internals import group_of


class _Absent(NamedTuple):
    """Stands for a tensor in the pickle that the ranks exchange first."""

    shape: tuple[int, ...]


def gather_values(exchange: Exchange, members: tuple[int, ...], values: Any) -> list[Any]:
    """Every rank's values. What is no tensor, or has no process group for its device, travels as a pickle."""
    taken: list[torch.Tensor] = []

    def take(value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided or not group_of(members, value.device):
            return value
        taken.append(value)
        return _Absent(tuple(value.shape))

    outline = _map_leaves(values, take)
    answers = exchange.all_gather((outline, [(each.device.type, each.dtype, each.nbytes) for each in taken]))
    outlines, lists = zip(*answers, strict=True)
    if len({tuple(each[:2] for each in tensors) for tensors in lists}) > 1:
        return exchange.all_gather(values)  # The ranks' tensors differ in number or kind, so no collective fits.
    gathered = [_all_gather(own, [each[n][2] for each in lists], members) for n, own in enumerate(taken)]

    def filled(rank: int) -> Any:
        tensors = (each[rank] for each in gathered)
        return _map_leaves(outlines[rank], lambda x: next(tensors).view(x.shape) if type(x) is _Absent else x)

    return list(map(filled, range(exchange.size)))


def _all_gather(own: torch.Tensor, sizes: list[int], members: tuple[int, ...]) -> list[torch.Tensor]:
    """Each rank's tensor, flat. They travel as bytes, because no backend takes every dtype."""
    padded = own.new_empty(max(*sizes, own.itemsize), dtype=torch.uint8)
    padded[: own.nbytes].view(own.dtype).view(own.shape).copy_(own.detach())
    parts = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(parts, padded, group_of(members, own.device))
    return [part[:size].view(own.dtype) for part, size in zip(parts, sizes, strict=True)]


def _map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """A list is a leaf, because it has an entry for each sample."""
    if isinstance(value, Mapping):
        return {name: _map_leaves(item, change) for name, item in value.items()}
    if isinstance(value, tuple) and type(value) is not _Absent:
        return tuple(_map_leaves(item, change) for item in value)
    return change(value)
