"""Gives packed samples to a transformers model in the form in which attention stays within each document."""

from collections.abc import Callable, Collection
from typing import Any

import torch
import transformers

from samestep.hooks.borders import check_model, check_parallelism, flash_borders, pretrained_models, uses_flash
from samestep.rows.borders import borders_lost
from samestep.rows.collate import collate


def check_trainer(trainer: Any) -> None:
    """Refuse a Trainer whose model would not get the borders, or could not use them."""
    check_parallelism(trainer.accelerator)
    for model in pretrained_models(trainer.model)[:1]:
        check_model(model)
        if trainer.args.n_gpu > 1 and uses_flash(model):
            raise borders_lost(
                "With several GPUs in one process, nn.DataParallel cuts up the borders that flash attention needs",
                "Start one process per GPU, with torchrun or accelerate launch.",
            )


class PackedCollator:
    """A Trainer's collator, made fit for packed samples. Only `columns` are kept, if they are given."""

    def __init__(self, collator: Callable[[list[Any]], Any], columns: Collection[str] | None, model: Any) -> None:
        self._collator = collate if _only_pads_and_labels(collator) else collator
        self._columns = None if _is_trls(collator) else columns
        outer = pretrained_models(model)[:1]
        self._caches = any(getattr(each.config.get_text_config(), "use_cache", False) for each in outer)
        self._flash = any(map(uses_flash, outer))

    def __call__(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        if self._columns is not None:
            samples = [{name: each[name] for name in each if name in self._columns} for each in samples]
        if _is_trls(self._collator):
            samples = list(map(_for_trl, samples))
        # A model looks for borders in position_ids only if it has neither a padding mask nor a cache.
        batch = {
            name: each for name, each in self._collator(samples).items() if name != "attention_mask" or each.ndim > 2
        }
        if self._caches:
            batch["use_cache"] = False
        if self._flash and "position_ids" in batch:
            batch = flash_borders(batch["position_ids"]) | batch
        return batch


def is_known_collator(collator: Any) -> bool:
    """Whether a collator is known to give just the tokens and labels of a causal language model."""
    return _only_pads_and_labels(collator) or _is_trls(collator)


def only_stacks(collator: Any) -> bool:
    return collator is transformers.default_data_collator or type(collator) is transformers.DefaultDataCollator


def _is_trls(collator: Any) -> bool:
    """Whether this is the collator of TRL's SFTTrainer."""
    bases = type(collator).__mro__
    return any(cls.__module__.startswith("trl.") and cls.__name__ == "DataCollatorForLanguageModeling" for cls in bases)


def _for_trl(sample: dict[str, torch.Tensor]) -> dict[str, Any]:
    """TRL's collator takes lists, and makes position_ids from the documents' lengths."""
    lengths = flash_borders(sample["position_ids"])["cu_seq_lens_q"].diff()
    return {name: values.tolist() for name, values in (sample | {"seq_lengths": lengths}).items()}


def _only_pads_and_labels(collator: Any) -> bool:
    """Packing has done both, and such a collator's labels would reach across documents."""
    if type(collator) is transformers.DataCollatorForLanguageModeling:
        return not collator.mlm
    return only_stacks(collator) or type(collator) in (
        transformers.DataCollatorWithPadding,
        transformers.DataCollatorWithFlattening,
        transformers.DataCollatorForSeq2Seq,
    )
