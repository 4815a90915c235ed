"""Runs Trainer's evaluation loop over samestep's batches, whose padding must not count."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from samestep.hooks.accelerator.mesh import follow_mesh
from samestep.loader.base import BaseLoader
from samestep.transformers.evaluation import Evaluation
from samestep.transformers.validation import Validation

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class EvaluationMixin(_Base):  # type: ignore[misc]
    validation_labels: int | None = None
    """While the model gets a batch of validation data: the number of its labels."""

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataloader, Validation):
            return dataloader.run(partial(EvaluationMixin.evaluation_loop, self), *args, **kwargs)
        if isinstance(dataloader, BaseLoader) and dataloader.collates_rows:
            follow_mesh(self.accelerator, dataloader, self.get_tp_size())
            dataloader.configure(micro_batch_size=self.args.eval_batch_size, grad_accum_steps=1)
            dataloader = Evaluation(self.accelerator, dataloader, None)
        if not isinstance(dataloader, Evaluation):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        options, averages = self.args, self.args.average_tokens_across_devices
        # Seq2SeqTrainer has set one that keeps the padding.
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=options.eval_use_gather_object
        )
        if dataloader.loader.topology.size == options.world_size > 1:
            options.average_tokens_across_devices = False  # It would count the tokens of other ranks' padding.
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            options.average_tokens_across_devices = averages
        return output._replace(num_samples=dataloader.loader.position)

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        count = super()._get_num_items_in_batch(*args, **kwargs)
        if count is None or self.validation_labels is None:
            return count
        # Trainer's own count has the other ranks' padding, and for some causal models each row's first token.
        return torch.full_like(count, max(self.validation_labels, 1) / max(self.args.n_gpu, 1), dtype=torch.float32)
