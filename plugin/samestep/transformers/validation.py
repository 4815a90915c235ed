"""Has Trainer's evaluation go through each source's validation data."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np
from transformers.trainer_utils import EvalLoopOutput

from samestep.errors import ConfigError
from samestep.hooks.borders import drops_mask
from samestep.hooks.validation import count_labels, sum_over_ranks
from samestep.loader.base import BaseLoader
from samestep.loader.losses import Totals, means
from samestep.runtime.seeding import borrowing_call
from samestep.transformers.evaluation import Evaluation


class Validation:
    """Stands in for the loader of `evaluate()`, which so logs once and calls its callbacks once."""

    def __init__(self, trainer: Any, training: BaseLoader) -> None:
        if drops_mask(trainer.accelerator):
            raise ConfigError(
                "Under context parallelism (cp_size) a rank has only a part of each batch's loss, so the sources' "
                "validation loss would be wrong. Pass an eval_dataset, or use another kind of parallelism."
            )
        self._trainer, self._training = trainer, training

    def run(self, loop: Callable[..., Any], *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """`loop` is Trainer's `evaluation_loop`. Its own loss is a mean over batches, so it is replaced."""
        trainer, metrics, total, samples = self._trainer, dict[str, float](), np.zeros(2), 0
        size = trainer.args.eval_batch_size
        for name, loader in borrowing_call(self._training.validation, size).items():
            prefix = f"{metric_key_prefix}_{name}"
            batches = Evaluation(trainer.accelerator, loader, None)
            output, own = self._counted(partial(loop, batches, *args, metric_key_prefix=prefix, **kwargs), batches)
            with closing(loader):
                totals = sum_over_ranks(loader, own)
            unwanted = f"{prefix}_loss", f"{prefix}_model_preparation_time"
            metrics |= {key: value for key, value in output.metrics.items() if key not in unwanted}
            metrics |= means([f"{prefix}_loss"], totals[None])
            total, samples = total + totals, samples + output.num_samples
        return EvalLoopOutput(None, None, means([f"{metric_key_prefix}_loss"], total[None]) | metrics, samples)

    def _counted(self, loop: Callable[[], Any], batches: Evaluation) -> tuple[Any, Totals]:
        """The loop's output, and this rank's summed loss and number of labels."""
        trainer, own, stock = self._trainer, np.zeros(2), self._trainer.prediction_step

        def prediction_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            labels = trainer.validation_labels = count_labels(trainer.model, inputs, batches.counted_samples)
            result = stock(model, inputs, *args, **kwargs)
            if labels and batches.counted_samples and result[0] is not None:
                own[:] += float(result[0]) * labels, labels
            return result

        with ExitStack() as undo:
            if "prediction_step" in vars(trainer):
                undo.callback(setattr, trainer, "prediction_step", stock)
            else:
                undo.callback(delattr, trainer, "prediction_step")
            undo.callback(setattr, trainer, "validation_labels", None)
            averages = trainer.args.average_tokens_across_devices
            undo.callback(setattr, trainer.args, "average_tokens_across_devices", averages)
            trainer.prediction_step, trainer.args.average_tokens_across_devices = prediction_step, False
            return borrowing_call(loop), own
