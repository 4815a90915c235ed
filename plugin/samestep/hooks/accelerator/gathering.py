"""Tells Accelerate where an epoch ends and which samples are padding."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from accelerate.utils import recursively_apply

from samestep.errors import ConfigError
from samestep.hooks.accelerator import internals
from samestep.loader.base import BaseLoader
from samestep.rows.nested import join


@dataclass(eq=False)
class LatestBatch:
    """What Accelerate is told about the latest batch of a running loader."""

    loader: BaseLoader
    end_of_dataloader: bool = False
    real_samples: int | None = None

    @property
    def remainder(self) -> int:
        return self.real_samples or 0


@contextmanager
def announce(accelerator: Any, loader: BaseLoader) -> Iterator[LatestBatch]:
    """Make a loader the one that `accumulate` and `gather_for_metrics` go by."""
    latest = LatestBatch(loader)
    internals.add_running_loader(accelerator, latest)
    try:
        yield latest
    finally:
        internals.remove_running_loader(accelerator, latest)


def mend_gathering(accelerator: Any) -> None:
    """Replace `gather_for_metrics`, which expects all padding on the last ranks and counts a sample once per peer."""
    accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator)


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    def gather(values: Any) -> Any:
        if latest.loader.balance and getattr(values, "ndim", 1):  # The stock way needs batches of one size.
            return latest.loader.gather(values)
        with suppress(ConfigError):  # Such as for a mean loss, which has no entry per sample.
            return join([latest.loader.gather(values)], values, latest.real_samples)
        return stock(values)

    stock = partial(type(accelerator).gather_for_metrics, accelerator, use_gather_object=use_gather_object)
    latest = accelerator.gradient_state.active_dataloader
    if not isinstance(latest, LatestBatch) or (
        latest.real_samples is None
        and latest.loader.topology.size == accelerator.num_processes
        and not latest.loader.balance
    ):
        return stock(input_data)
    try:
        recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    # To Accelerate a list of tensors is several results. To the loader it is one entry per sample.
    return gather(input_data) if use_gather_object else recursively_apply(gather, input_data)
