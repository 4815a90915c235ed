"""Adds up a model's losses for each source. The sums stay on the model's device until someone asks for them."""

from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray

from samestep.errors import ConfigError
from samestep.order.arrays import Ints
from samestep.rows.labels import IGNORED_LABEL
from samestep.runtime.exchange import Exchange

_CHUNK = 2**24
"""How many logits are turned into float32 at a time."""

type Totals = NDArray[np.float64]
"""A line for each source: the sum of its losses, and the number of its labels."""


class Origins(NamedTuple):
    """Where the samples of one batch come from."""

    sources: list[str | None]
    labels: Any
    """The batch's, on the CPU."""
    label_counts: Ints | None = None
    """Those of each sample that is no padding, if the samples were measured."""


class SourceLosses:
    """The losses that this rank has recorded, and the totals over all ranks that `take` has not given yet."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.is_in_use = False
        """True once a collection has found losses. It is the same on all ranks."""
        self._own: torch.Tensor | None = None
        self._untaken: Totals = np.zeros((len(names), 2))

    @torch.no_grad()
    def record(self, origins: Origins, values: Any, targets: Any = None) -> None:
        """See `Loader.record_loss`."""
        if not isinstance(values, torch.Tensor) or not values.is_floating_point() or values.ndim not in (1, 2, 3):
            raise ConfigError(
                "record_loss() takes a tensor of logits, of a loss per token or of a loss per sample, but got "
                f"{_describe(values)}. A batch's mean loss cannot be split by source: pass the model's logits."
            )
        given, samples = targets is not None, len(origins.sources)
        if not given and is_tokens(origins.labels):
            # Moved before it is cut, because only the batch's own memory may be pinned.
            targets = origins.labels.to(values.device, non_blocking=values.is_cuda)[:, 1:]
        if given and is_tokens(targets) and values.ndim == 1 and len(values) == targets.numel():
            values = values.view(targets.shape)
        if values.ndim == 1 and len(values) == samples:
            counts = _counts_per_sample(origins, targets).to(values.device, non_blocking=values.is_cuda)
            return self.add(origins.sources, torch.where(counts > 0, values.float() * counts, 0), counts)
        if values.ndim == 3 and not given and targets is not None and values.shape[:2] == origins.labels.shape:
            targets = torch.nn.functional.pad(targets, (0, 1), value=IGNORED_LABEL)
        if not is_tokens(targets) or values.shape[:2] != targets.shape:
            raise ConfigError(
                f"record_loss() got {_describe(values)} for {samples} samples, whose "
                f"{'targets' if given else 'labels'} are {_describe(targets if given else origins.labels)}. Pass a "
                "causal model's logits, or the losses of labels[:, 1:]. For any other logits or losses per token, "
                "pass targets=, with the label of each at its own place."
            )
        if len(targets) != samples:
            _require_split(origins, targets)
        if values.ndim == 3:
            _require_classes(targets if given else origins.labels, values.shape[-1])
        targets = targets.to(values.device, non_blocking=values.is_cuda)
        counted = targets >= 0
        losses = torch.where(counted, _cross_entropy(values, targets) if values.ndim == 3 else values.float(), 0)
        if len(targets) == samples:
            return self.add(origins.sources, losses.sum(1), counted.sum(1))
        if len(set(origins.sources)) == 1:
            return self.add(origins.sources[:1], losses.sum()[None], counted.sum()[None])
        # The rows were joined. Each sample's labels follow those of the one before, and padding comes last.
        assert origins.label_counts is not None
        counts = torch.from_numpy(origins.label_counts).to(values.device, non_blocking=values.is_cuda)
        owners = torch.bucketize(counted.flatten().cumsum(0), counts.cumsum(0))
        sums = losses.new_zeros(len(counts) + 1).index_add_(0, owners, losses.flatten())
        return self.add(origins.sources[: len(counts)], sums[:-1], counts)

    def add(self, sources: list[str | None], sums: torch.Tensor, counts: torch.Tensor) -> None:
        """Count each sample's summed loss and its labels."""
        device, size = sums.device, len(self.names)
        dtype = torch.float32 if device.type == "mps" else torch.float64
        if self._own is None:
            with torch.inference_mode(False):
                self._own = torch.zeros(size + 1, 2, dtype=dtype, device=device)  # The last line is for padding.
        places = torch.from_numpy(np.array([size if name is None else self.names.index(name) for name in sources]))
        lines = torch.stack([sums.detach().to(dtype), counts.to(dtype)], 1).to(self._own.device)
        self._own.index_add_(0, places.to(self._own.device, non_blocking=self._own.is_cuda), lines)

    def drain(self) -> Totals:
        """This rank's totals since the last call. It waits for the device."""
        own, self._own = self._own, None
        return np.zeros_like(self._untaken) if own is None else own[:-1].cpu().numpy().astype(np.float64)

    def collect(self, exchange: Exchange) -> dict[str, float]:
        """For a hook's log: the means over all ranks since the last collection. `take` still counts these losses."""
        totals = np.sum(exchange.all_gather(self.drain().tolist()), axis=0)
        self._untaken += totals
        self.is_in_use |= bool(totals[:, 1].any())
        return means(self.names, totals)

    def take(self, exchange: Exchange) -> dict[str, float]:
        """The means over all ranks since the last call."""
        self.collect(exchange)
        totals, self._untaken = self._untaken, np.zeros_like(self._untaken)
        return means(self.names, totals)


def means(names: list[str], totals: Totals) -> dict[str, float]:
    """The mean loss of each source that has labels."""
    return {name: loss / count for name, (loss, count) in zip(names, totals.tolist(), strict=True) if count}


def _cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    if logits.is_contiguous():
        rows = [(logits.flatten(0, 1), targets.flatten())]
    else:  # Flattening would copy them.
        rows = list(zip(logits, targets, strict=True))
    size = max(_CHUNK // logits.shape[-1], 1)
    losses = [
        torch.nn.functional.cross_entropy(part.float(), wanted.long().clamp(min=0), reduction="none")
        for row, labels in rows
        for part, wanted in zip(row.split(size), labels.split(size), strict=True)
    ]
    return torch.cat(losses).view(targets.shape)


def _counts_per_sample(origins: Origins, targets: Any) -> torch.Tensor:
    samples = len(origins.sources)
    if not is_tokens(targets):
        return torch.ones(samples, device="cpu")
    if len(targets) == samples:
        counts: torch.Tensor = (targets >= 0).sum(1)
        return counts
    if origins.label_counts is None:
        raise ConfigError("The collate_fn has joined the samples, so record_loss() needs a loss per token, or logits.")
    return torch.from_numpy(np.pad(origins.label_counts, (0, samples - len(origins.label_counts))))


def _require_classes(labels: torch.Tensor, classes: int) -> None:
    """On a GPU, a label without a logit would end the process. Labels that are there already are not waited for."""
    if labels.is_cpu and labels.numel() and (largest := int(labels.max())) >= classes:
        raise ConfigError(
            f"record_loss() got logits for {classes} classes, but the batch has the label {largest}. Pass the logits "
            "of the whole vocabulary, or the loss of each token."
        )


def _require_split(origins: Origins, targets: torch.Tensor) -> None:
    """Refuse joined samples of several sources unless their own numbers of labels tell where each one ends."""
    if len(set(origins.sources)) == 1:
        return
    if origins.label_counts is not None:
        labels = targets if targets.is_cpu or not is_tokens(origins.labels) else origins.labels[:, 1:]
        found, expected = int((labels >= 0).sum()), int(origins.label_counts.sum())
        if found == expected or (found > expected and None in origins.sources):
            return
    raise ConfigError(
        f"The batch's {len(origins.sources)} samples were made into {len(targets)} rows, and record_loss() cannot tell "
        'which labels belong to which. Leave the joining to "pack" or "balance", and do not change the labels.'
    )


def is_tokens(labels: Any) -> TypeGuard[torch.Tensor]:
    """Whether these are rows of label ids."""
    return isinstance(labels, torch.Tensor) and labels.ndim == 2 and not labels.is_floating_point()


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of the shape {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
