"""Logs each source's training loss, which is read off what the script's `forward_step` returns."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from samestep.loader.losses import SourceLosses, means
from samestep.megatron.iterators import TrainIterator
from samestep.megatron.run import Run


def log_each_source(run: Run, names: list[str]) -> None:
    """Wrap Megatron's `train_step` and `training_log`. All ranks must call this, because all add up the losses."""
    from megatron.training import training

    losses = SourceLosses(names)
    for name, wrapper in (("train_step", partial(_train_step, losses)), ("training_log", partial(_log, run, losses))):
        current = getattr(training, name)
        wrapped: Any = partial(wrapper, getattr(current, "without_samestep", current))
        wrapped.without_samestep = wrapped.args[-1]
        setattr(training, name, wrapped)


def _train_step(losses: SourceLosses, original: Callable[..., Any], forward_step: Any, *args: Any, **more: Any) -> Any:
    def step(data_iterator: Any, *step_args: Any, **kwargs: Any) -> Any:
        ours = getattr(data_iterator, "iterable", None)
        position = ours.loader.position if isinstance(ours, TrainIterator) else None
        output, loss_func = forward_step(data_iterator, *step_args, **kwargs)
        # The loader stays where it is when the rerun state machine repeats a batch, which so counts once.
        if isinstance(ours, TrainIterator) and ours.loader.position != position:
            _record(losses, ours, output, loss_func)
        return output, loss_func

    return original(step, *args, **more)


@torch.no_grad()
def _record(losses: SourceLosses, iterator: TrainIterator, output: Any, loss_func: Any) -> None:
    """Only the last stage's output is a loss per token. Megatron's scripts bind the mask to their loss function."""
    if not (isinstance(output, torch.Tensor) and output.ndim == 2 and output.is_floating_point()):
        return
    sources, whole = iterator.loader.sources, iterator.loss_mask
    masks = [*getattr(loss_func, "args", ())[:1], whole]
    mask = next((each for each in masks if isinstance(each, torch.Tensor) and each.numel() == output.numel()), None)
    # Samples that were joined into one row and then cut for context parallelism cannot be told apart.
    is_uncut = getattr(whole, "shape", None) == (len(sources), output.numel() // len(sources))
    if mask is not None and (len(output) == len(sources) or is_uncut):
        mask = mask.to(output.device, non_blocking=output.is_cuda).reshape(len(sources), -1).float()
        losses.add(sources, (output.reshape(mask.shape).float() * mask).sum(1), mask.sum(1))


def _log(run: Run, losses: SourceLosses, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from megatron.training import get_tensorboard_writer, get_wandb_writer, print_rank_last

    result = original(*args, **kwargs)
    iteration = kwargs["iteration"] if "iteration" in kwargs else args[3]
    if iteration % run["log_interval"]:
        return result
    totals = torch.tensor(losses.drain(), device="cuda")
    dist.all_reduce(totals)
    figures = {f"{name}/lm loss": loss for name, loss in means(losses.names, totals.cpu().numpy()).items()}
    if figures:
        line = "".join(f" {name}: {loss:.6E} |" for name, loss in figures.items())
        print_rank_last(f" training loss per source at iteration {iteration} |{line}")
    if writer := get_tensorboard_writer():
        for name, loss in figures.items():
            writer.add_scalar(name, loss, iteration)
    if wandb := get_wandb_writer():
        wandb.log(figures, iteration)
    return result
