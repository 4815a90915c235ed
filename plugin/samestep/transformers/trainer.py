"""A Trainer that reads through samestep. It and its two mixins override the private methods of Trainer."""

import inspect
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import transformers
from torch.utils.data import DataLoader

from samestep.config.model import SECTION, Config, has_section, parse_config, read_config
from samestep.errors import ConfigError
from samestep.hooks.accelerator.mesh import follow_mesh
from samestep.hooks.balancing import fit_to_models
from samestep.hooks.borders import drops_mask, is_causal, keep_borders, requires_borders
from samestep.hooks.framework import Launch
from samestep.hooks.validation import NO_VALIDATION
from samestep.loader.base import BaseLoader
from samestep.loader.loader import Loader
from samestep.releases import require_releases
from samestep.rows.collate import AfterCollate
from samestep.transformers.balanced import check_collator, check_loss
from samestep.transformers.evaluation_loop import EvaluationMixin
from samestep.transformers.framework import FRAMEWORK
from samestep.transformers.loaders import LoadersMixin
from samestep.transformers.losses import LossWatcher
from samestep.transformers.packed import check_trainer, is_known_collator
from samestep.transformers.progress import Progress
from samestep.transformers.saved import KEY
from samestep.transformers.trl import any_template, is_ours, stand_in, trl_classes
from samestep.transformers.validation import Validation


class TrainerMixin(LoadersMixin, EvaluationMixin):
    """Put this before a Trainer class in a list of bases: `class Mine(TrainerMixin, Seq2SeqTrainer)`.

    The options are the `"samestep"` section of the Trainer's DeepSpeed config, or else the `samestep` keyword:
    a dict, a `Config` or the path of a JSON file.
    """

    _progress: Progress | None = None
    _watcher: LossWatcher | None = None
    _stand_in: Any = None
    train_dataset: Any
    eval_dataset: Any

    def __init__(
        self, *args: Any, samestep: dict[str, Any] | Config | str | os.PathLike[str] | None = None, **kwargs: Any
    ) -> None:
        require_releases("transformers", "accelerate")
        if trl_classes(self):
            self._construct_trl(samestep, args, kwargs)
        else:
            super().__init__(*args, **kwargs)
        self.samestep_config = _choose_config(samestep, next(iter(self._deepspeed_documents()), {}))
        config, data = self.samestep_config, self.train_dataset
        is_named = config.holdout or any(each.holdout or each.validation for each in (config.data or {}).values())
        if not (is_named or (isinstance(data, BaseLoader) and data.has_validation)):
            self._require_eval_dataset()

    def _construct_trl(self, keyword: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        bases = type(self).__mro__
        signatures = (list(inspect.signature(cls).parameters) for cls in bases[bases.index(TrainerMixin) + 1 :])
        given = dict(zip(next(each for each in signatures if "train_dataset" in each), args, strict=False)) | kwargs
        deepspeed = getattr(given.get("args"), "hf_deepspeed_config", None)
        self.samestep_config = _choose_config(keyword, deepspeed.config if deepspeed else {})
        self._stand_in = stand_in(self, self.samestep_config, given)
        if self._stand_in is None:
            super().__init__(*args, **kwargs)
        else:
            with any_template(self.samestep_config, given.get("args")):
                super().__init__(**given | {"train_dataset": self._stand_in})
            self.train_dataset = given.get("train_dataset")

    def _validate_args(self) -> None:
        """Trainer insists on `max_steps` for data without a length, and on an `eval_dataset`. We need neither."""
        given = self.train_dataset, self.eval_dataset
        self.train_dataset, self.eval_dataset = None, () if self.eval_dataset is None else self.eval_dataset
        try:
            super()._validate_args()
        finally:
            self.train_dataset, self.eval_dataset = given

    def _require_eval_dataset(self) -> None:
        if self.eval_dataset is None and self.args.eval_strategy not in (None, "no"):
            raise ConfigError(
                f"eval_strategy is set, but there is nothing to evaluate on. {NO_VALIDATION}, pass an eval_dataset, or "
                'set eval_strategy="no".'
            )

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's tokenizing, for the data that samestep does not tokenize."""
        if self._stand_in is not None and (
            dataset is self._stand_in or self.samestep_config.tokenizer or is_ours(dataset)
        ):
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        if self.samestep_config.data is not None:
            return self._get_dataloader(None, "Training", self._train_batch_size, is_training=True)
        return super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is None and self.eval_dataset is None:
            # The loader that has trained comes first, because its state says which rows are held out.
            has_data = self.samestep_config.data is not None or self.train_dataset is not None
            loader = self._progress.loader if self._progress else has_data and self._training_loader()
            if loader and loader.has_validation:
                return Validation(self, loader)
        return super().get_eval_dataloader(eval_dataset)

    def _inner_training_loop(
        self, batch_size: Any = None, args: Any = None, resume_from_checkpoint: Any = None, **kwargs: Any
    ) -> Any:
        with ExitStack() as undo:

            def batches() -> Any:
                del self.__dict__["get_train_dataloader"]
                progress = self._begin(resume_from_checkpoint)
                undo.callback(progress.loader.close)
                self._watch_losses(progress.loader, undo)
                # First, so that every other callback sees the true epoch, and can save a checkpoint.
                self.callback_handler.callbacks.insert(0, progress)
                undo.callback(self.remove_callback, progress)
                return progress.train_dataloader

            # On the instance and for the loop's one call, since a subclass may override the method.
            self.__dict__["get_train_dataloader"] = batches
            undo.callback(self.__dict__.pop, "get_train_dataloader", None)
            self._hide_section(undo)
            return super()._inner_training_loop(batch_size, args, resume_from_checkpoint, **kwargs)

    def _training_loader(self) -> BaseLoader:
        config = self.samestep_config
        loader: BaseLoader = (
            self.get_train_dataloader() if config.data is None else TrainerMixin.get_train_dataloader(self)
        )
        if isinstance(loader, DataLoader):
            loader = self._build(config, loader, None, {})
        elif not isinstance(loader, BaseLoader):
            raise ConfigError(
                f"get_train_dataloader() returned a {type(loader).__name__}, whose place samestep cannot save. "
                "Return a DataLoader or a samestep loader."
            )
        follow_mesh(self.accelerator, loader, self.get_tp_size())
        if requires_borders(loader):  # A finished loader may have a collate_fn, or come from a subclass.
            check_trainer(self)
            keep_borders(self.model, loader)
        if loader.balance:
            check_loss(self)
            if is_causal(self.model) and not self.compute_loss_func:
                self._loss_shifts_labels = True  # Trainer goes by the model's name, and counts too many for GPT-2.
        known = isinstance(loader.collate_fn, AfterCollate) or (
            loader is not self.train_dataset and is_known_collator(self.data_collator)
        )
        fit_to_models(loader, [self.model], known, drops_mask(self.accelerator))
        if loader.balance and not loader.pack and loader is not self.train_dataset:
            check_collator(self.data_collator)
        return loader

    def _begin(self, checkpoint: str | None) -> Progress:
        config, loader = self.samestep_config, self._training_loader()
        loader.around = None  # Trainer counts the steps, also if the loader went through accelerator.prepare.
        if self._progress and self._progress.loader is loader:
            loader.seek(0)
        dataset = self.train_dataset if config.data is None else None
        self._progress = Progress(loader, self.args.gradient_accumulation_steps, dataset)
        if checkpoint is not None:
            self._progress.resume(Path(checkpoint), self.args.ignore_data_skip, config)
        return self._progress

    def _watch_losses(self, loader: BaseLoader, undo: ExitStack) -> None:
        if isinstance(loader, Loader) and len(loader.source_names) > 1 and self.args.logging_strategy != "no":
            loader.source_losses.drain()  # An earlier train() may have ended between two logs.
            self._watcher = LossWatcher(loader, self.model)
            undo.callback(setattr, self, "_watcher", None)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self._watcher and self._progress and self._progress.origins):
            return super().training_step(model, inputs, *args, **kwargs)
        with self._watcher.watching(model, self._progress.origins.popleft(), inputs):
            return super().training_step(model, inputs, *args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        # Here all ranks take part, whereas a script may call log() on one.
        if self._watcher and self.control.should_log:
            self._watcher.collect()
        return super()._maybe_log_save_evaluate(*args, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        progress = self._progress
        if progress is None:
            return super().set_initial_training_values(args, dataloader)
        config = self.samestep_config
        drop_last = config.drop_last if "drop_last" in config.model_fields_set else args.dataloader_drop_last
        steps = progress.max_steps(args, drop_last)
        loader = progress.loader
        step_size = loader.global_batch_size if loader.joins_passes else self.get_total_train_batch_size(args)
        # Trainer's loop is told that each epoch lasts until training ends. The callback ends it where the data does.
        is_done = progress.first_step >= progress.last_step(progress.first_step, steps)
        epochs, examples = 0 if is_done else sys.maxsize, progress.rows or steps * step_size
        return epochs, steps, examples, steps * step_size, step_size, steps * args.gradient_accumulation_steps, steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """The epochs and the batches that Trainer skips. The loader is at its place already."""
        epochs, batches = super()._init_training_state(*args, **kwargs)
        if self._progress is None and batches:
            raise ConfigError(
                f"{type(self).__name__} replaces Trainer's training loop, so samestep cannot resume its data. Call "
                "super()._inner_training_loop()."
            )
        return epochs, 0

    def _load_callback_state(self) -> None:
        self.state.stateful_callbacks.pop(KEY, None)  # Trainer would warn that it has no callback of this name.
        super()._load_callback_state()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._progress:
            stats = self._progress.loader.stats() | (self._watcher.take() if self._watcher else {})
            logs.update({f"{KEY}/{name}": value for name, value in stats.items() if name != "epoch"})
        super().log(logs, *args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as undo:
            self._hide_section(undo)
            super().save_model(*args, **kwargs)

    def _deepspeed_documents(self) -> list[dict[str, Any]]:
        """The DeepSpeed config that counts, and its copies."""
        if not self.is_deepspeed_enabled:
            return []
        plugin = self.accelerator.state.deepspeed_plugin
        holders = getattr(plugin, "dschf", None), getattr(self.args, "hf_deepspeed_config", None)
        documents = [plugin.deepspeed_config, self.args.deepspeed, *(each.config for each in holders if each)]
        return [document for document in documents if isinstance(document, dict)]

    def _hide_section(self, undo: ExitStack) -> None:
        """Any credentials in it would be logged, and saved in DeepSpeed's checkpoint and in training_args.bin."""
        for document in self._deepspeed_documents():
            if SECTION in document:
                undo.callback(document.__setitem__, SECTION, document.pop(SECTION))


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, whose step N trains on the same samples after any restart, on any number of ranks."""


def _choose_config(keyword: Any, deepspeed_document: dict[str, Any]) -> Config:
    if isinstance(keyword, str | os.PathLike):
        config = read_config(Path(keyword))
    else:
        config = parse_config({} if keyword is None else keyword)
    if has_section(deepspeed_document):
        given, config = config, parse_config(deepspeed_document[SECTION])
        if keyword is not None and given != config:
            raise ConfigError(
                f'The {SECTION}= keyword and the DeepSpeed config\'s "{SECTION}" section differ. Keep one.'
            )
    FRAMEWORK.check(config, Launch(deepspeed_document))
    return config
