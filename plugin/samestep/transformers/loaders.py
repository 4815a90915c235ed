"""Builds a samestep loader wherever Trainer would build a DataLoader."""

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import transformers
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler
from transformers import trainer_pt_utils
from transformers.trainer_utils import RemoveColumnsCollator, has_length

from samestep.config.build import build_loader
from samestep.config.model import Config
from samestep.errors import ConfigError
from samestep.hooks.accelerator.mesh import topology_of
from samestep.hooks.borders import pretrained_models, requires_borders
from samestep.hooks.framework import Launch
from samestep.loader.base import BaseLoader
from samestep.order.weights import Mix
from samestep.rows.borders import KeepsPositions
from samestep.rows.collate import AfterCollate
from samestep.rows.labels import MASKS, collate_checked
from samestep.transformers.balanced import model_inputs, needs_no_collator
from samestep.transformers.evaluation import Evaluation, for_evaluation
from samestep.transformers.framework import FRAMEWORK
from samestep.transformers.integers import integer_columns, only_columns
from samestep.transformers.masks import WithMasks, shown_columns, with_masks
from samestep.transformers.packed import PackedCollator, check_trainer

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class LoadersMixin(_Base):  # type: ignore[misc]
    samestep_config: Config

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        args, config, sampler = self.args, self.samestep_config, None
        # Trainer's own sampler for evaluation may sort by length, and the predictions then match no rows.
        asks = is_training or type(self)._get_eval_sampler is not transformers.Trainer._get_eval_sampler
        if asks and sampler_fn and has_length(dataset) and not isinstance(dataset, IterableDataset | BaseLoader):
            sampler = sampler_fn(dataset)
        plain = sampler is None or _is_plain(sampler, len(dataset))
        if not is_training:
            if not plain:
                return super()._get_dataloader(dataset, description, batch_size, sampler_fn, False, dataloader_key)
            config, dataset = for_evaluation(config, dataset)
        data, collator = dataset, self._get_collator_with_removed_columns(self.data_collator, description=description)
        if _is_table(dataset) and not config.tokenizer:
            bare = dataset if config.pack else self._remove_unused_columns(dataset, description=description)
            if (masked := with_masks(dataset, bare)) is None:
                data, dataset, collator = bare, bare, self.data_collator
            else:
                data, dataset = WithMasks(masked, bare), masked
                if shown_columns(bare) != bare.column_names:
                    collator = RemoveColumnsCollator(self.data_collator, shown_columns(bare))

        workers = {
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory and args.device.type != "cpu",
        }
        if not plain:
            batching = {"sampler": sampler, "batch_size": batch_size, "drop_last": args.dataloader_drop_last}
            if isinstance(sampler, trainer_pt_utils.BatchRebalanceSampler):
                batching = {"batch_sampler": sampler}
            dataloader = DataLoader(
                dataset,
                collate_fn=partial(collate_checked, collator),
                persistent_workers=args.dataloader_persistent_workers,
                prefetch_factor=args.dataloader_prefetch_factor,
                multiprocessing_context=args.dataloader_multiprocessing_context,
                **workers,
                **batching,
            )
            return self._build(config, dataloader, None, {"split_batches": self.accelerator.split_batches})

        in_order = type(sampler) is SequentialSampler or (
            sampler is None and args.train_sampling_strategy == "sequential"
        )
        endless = {"repeat": True} if isinstance(dataset, Mix) else {}
        loader = self._build(config, data, batch_size, workers | endless, in_order=in_order)
        if loader.collate_fn is None:
            if loader.pack:
                loader.change_settings(collate_fn=self._packed_collator(loader))
            elif loader.balance and needs_no_collator(self.data_collator, self.model):
                loader.change_settings(collate_fn=AfterCollate(partial(model_inputs, self._used_columns())))
            elif not (config.data or config.tokenizer) and (names := self._integer_columns(dataset)):
                loader.change_settings(collate_fn=AfterCollate(partial(only_columns, names)))
            else:
                loader.change_settings(collate_fn=collator)
        return loader if is_training else Evaluation(self.accelerator, loader, dataset)

    def _build(
        self, config: Config, data: Any, batch_size: int | None, defaults: dict[str, Any], *, in_order: bool = False
    ) -> Any:
        """The loader of any data. With no `batch_size`, a DataLoader's sampler decides, as under a stock Trainer."""
        if config.pack and config.pack.require_borders:
            check_trainer(self)
        topology = topology_of(self.accelerator, self.get_tp_size())
        if batch_size and self.accelerator.split_batches:
            if batch_size % topology.size:
                raise ConfigError(f"split_batches cannot cut batches of {batch_size} into {topology.size} equal parts.")
            batch_size //= topology.size
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return build_loader(
            config,
            data,
            micro_batch_size=batch_size,
            grad_accum_steps=1,
            topology=topology,
            defaults=FRAMEWORK.defaults(config, Launch(seed=seed, in_order=in_order)) | defaults,
        )

    def _integer_columns(self, dataset: Any) -> list[str]:
        if self.data_collator is not transformers.default_data_collator:
            return []
        if not set(MASKS).isdisjoint(getattr(dataset, "column_names", None) or ()):
            return []
        return integer_columns(dataset, self._used_columns())

    def _used_columns(self) -> list[str] | None:
        self._set_signature_columns_if_needed()
        return self._signature_columns if self.args.remove_unused_columns else None

    def _packed_collator(self, loader: BaseLoader) -> Callable[[list[Any]], Any]:
        columns, required = self._used_columns(), requires_borders(loader)
        if columns is not None and required and pretrained_models(self.model):
            columns = [*columns, "position_ids"]  # A subclass may list only the columns that its own data has.
        collator = PackedCollator(self.data_collator, columns, self.model)
        return KeepsPositions(collator) if required and (columns is None or "position_ids" in columns) else collator


def _is_plain(sampler: Any, rows: int) -> bool:
    """Whether a sampler only says that the rows come in order, or shuffled."""
    if type(sampler) is RandomSampler:
        return not sampler.replacement and sampler.generator is None and len(sampler) == rows
    return type(sampler) is SequentialSampler and len(sampler) == rows


def _is_table(data: Any) -> bool:
    return "datasets" in sys.modules and isinstance(data, sys.modules["datasets"].Dataset)
