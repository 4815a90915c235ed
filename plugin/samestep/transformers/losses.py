"""Takes each source's training loss from what the model returns, whatever `compute_loss` then makes of it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from samestep.errors import ConfigError
from samestep.hooks.borders import pretrained_models
from samestep.hooks.validation import shifts_labels
from samestep.loader.loader import Loader
from samestep.loader.losses import Origins, is_tokens
from samestep.rows.tokens import TOKENS


class LossWatcher:
    """A forward hook that records the first usable output of each training batch."""

    def __init__(self, loader: Loader, model: Any) -> None:
        self._loader, self._model, self._hook = loader, model, torch.compiler.disable(self._after_forward)
        self._origins: Origins | None = None
        self._shifts: bool | None = None
        self._figures: dict[str, float] = {}
        configs = [each.config.get_text_config(decoder=True) for each in pretrained_models(model)[:1]]
        self._vocabulary = max((getattr(config, "vocab_size", None) or 0 for config in configs), default=0)

    @contextmanager
    def watching(self, wrapped: Any, origins: Origins, batch: Any) -> Iterator[None]:
        """`wrapped` is the model as Trainer calls it. Between steps it has no hook, so it can be copied or pickled."""
        with ExitStack() as undo:
            if is_tokens(origins.labels):
                if self._shifts is None:
                    self._shifts = shifts_labels(self._model, batch.get(TOKENS), origins.labels)
                self._origins = origins
                undo.enter_context(wrapped.register_forward_hook(self._hook))
            yield

    def collect(self) -> None:
        """Add up all ranks' losses since the last call, for `take`."""
        losses = self._loader.source_losses.collect(self._loader.exchange)
        self._figures = {f"{name}/loss": loss for name, loss in losses.items()}

    def take(self) -> dict[str, float]:
        figures, self._figures = self._figures, {}
        return figures

    def _after_forward(self, module: Any, args: Any, output: Any) -> None:
        if (origins := self._origins) is None or not isinstance(output, Mapping):
            return
        logits, log_probs = output.get("logits"), output.get("log_probs")  # TRL's fused head gives only the latter.
        # Under tensor parallelism a rank may have only its part of the vocabulary.
        if type(logits) is torch.Tensor and logits.ndim == 3 and logits.shape[-1] >= self._vocabulary:
            values = logits
        elif type(log_probs) is torch.Tensor and log_probs.ndim == 2:
            values = -log_probs.detach()
        else:
            return
        try:
            self._loader.source_losses.record(origins, values, None if self._shifts else origins.labels)
        except ConfigError:
            return  # The output does not line up with the labels, as under context parallelism or prompt tuning.
        self._origins = None
