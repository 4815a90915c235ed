"""Puts samestep's loaders behind the data set provider that `pretrain()` takes."""

import inspect
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import nullcontext
from operator import length_hint
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from samestep.config.build import build_loader
from samestep.config.model import Config, read_config
from samestep.errors import ConfigError
from samestep.foreign.adapters import loader_adapter
from samestep.hooks.framework import Launch
from samestep.hooks.validation import NO_VALIDATION
from samestep.loader.base import BaseLoader
from samestep.megatron.batches import TokenRows
from samestep.megatron.checkpoints import LoadedCheckpoint, save_with_checkpoints, why_no_state_fits
from samestep.megatron.framework import FRAMEWORK
from samestep.megatron.iterators import BatchIterator, TrainIterator
from samestep.megatron.losses import log_each_source
from samestep.megatron.run import Run, topology
from samestep.megatron.validation import ValidationIterator, evaluate_each_source
from samestep.order.weights import Mix
from samestep.runtime.waiting import all_ranks_waiting
from samestep.sources import Indexed
from samestep.sources.opening import open_data

Provider = Callable[..., tuple[Any, Any, Any]]

_READING = {"num_workers", "pin_memory", "read_retries", "timeout"}
_SHAPING = {"tokenizer", "pack", "seed", "lanes", "shuffle_buffer"}


def add_arguments(parser: ArgumentParser) -> ArgumentParser:
    """Add `--samestep-config`. Fits Megatron's `extra_args_provider`."""
    parser.add_argument_group("samestep").add_argument(
        "--samestep-config", metavar="FILE", help='A JSON file that holds a "samestep" section, or is one.'
    )
    return parser


def datasets_provider(provider: Provider | None = None) -> Provider:
    """The provider to pass to `pretrain()`, which needs `--dataloader-type external`.

    `provider` is the script's own, and returns training, validation and test data: Megatron's data sets, streams
    or loaders. The config's `data`, if any, takes the place of its training data.
    """

    on_all_ranks = provider is None or getattr(provider, "is_distributed", False)

    def provide(sample_counts: Any, vp_stage: int | None = None) -> tuple[Any, Any, Any]:
        run = Run()
        config = _config(run, has_provider=provider is not None)
        data = _call(provider, sample_counts, vp_stage) if provider else (None, None, None)
        with all_ranks_waiting() if on_all_ranks else nullcontext():
            data = iterators(run, config, vp_stage, *data) if provider or run.on_first_tensor_rank else data
        if (on_all_ranks or not run.has_tensor_peers) and not vp_stage:
            _follow_sources(run, *data[:2])
        return data

    def iterators(
        run: Run, config: Config, vp_stage: int | None, train: Any, valid: Any, test: Any
    ) -> tuple[Any, Any, Any]:
        is_first = torch.distributed.get_rank() == 0 and not vp_stage  # Other stages may rightly have no data.
        lacks_valid = _is_absent(valid) and (run["eval_iters"] or run["full_validation"])
        loaded = LoadedCheckpoint(run)
        saves = is_first and not why_no_state_fits(run)
        # Under --skip-train too, the training loader's state says which rows are held out.
        needed = lacks_valid or not run["skip_train"]
        train_iterator = _train_iterator(run, config, train, loaded, saves) if needed else None
        valid_iterator = None
        if lacks_valid and train_iterator and train_iterator.loader.has_validation:
            valid = _source_validation(run, train_iterator, on_all_ranks)
        elif lacks_valid and is_first:
            raise ConfigError(
                "Megatron is set to evaluate, but there is no validation data. Pass --eval-iters 0, or give "
                f"datasets_provider() a provider that returns some. Or else: {NO_VALIDATION}."
            )
        elif run["full_validation"]:
            valid = _full_validation(run, valid)
        else:
            valid = valid_iterator = _eval_iterator(run, config, valid)
            if valid_iterator:
                loaded.place_valid(valid_iterator.loader)
        if run["skip_train"]:
            train_iterator = None
        if saves and train_iterator:
            save_with_checkpoints(run, train_iterator, valid_iterator)
        if train_iterator and train_iterator.loader.position and on_all_ranks and run.reads_batches(vp_stage):
            train_iterator.loader.catch_up()
        return train_iterator, valid, _eval_iterator(run, config, test)

    provide.is_distributed = on_all_ranks  # type: ignore[attr-defined]
    return provide


def _config(run: Run, *, has_provider: bool) -> Config:
    if run["dataloader_type"] != "external":
        raise ConfigError(
            f"samestep hands Megatron finished batches, but the data loader type is {run['dataloader_type']!r}. "
            "Pass --dataloader-type external."
        )
    config = read_config(run["samestep_config"]) if run["samestep_config"] else Config()
    FRAMEWORK.check(config, Launch())
    if not has_provider and config.data is None:
        raise ConfigError(
            "There is no data: datasets_provider() was given no provider, so it needs --samestep-config with a file "
            'that has "data". The script adds that flag with extra_args_provider=samestep.megatron.add_arguments.'
        )
    return config


def _call(provider: Provider, sample_counts: Any, vp_stage: int | None) -> tuple[Any, Any, Any]:
    if vp_stage is None:
        result = provider(sample_counts)
    elif "vp_stage" in inspect.signature(provider).parameters:
        result = provider(sample_counts, vp_stage=vp_stage)
    else:
        raise ConfigError("With virtual pipeline stages, the provider must take the keyword argument vp_stage.")
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise ConfigError(
            f"The provider must return (training, validation, test), with None for a split that it lacks, but "
            f"returned a {type(result).__name__}."
        )
    return result[0], result[1], result[2]


def _train_iterator(run: Run, config: Config, data: Any, loaded: LoadedCheckpoint, saves: bool) -> TrainIterator | None:
    if config.data is None and data is None:
        return None
    loader, sequential = _loader(run, config, data, run["micro_batch_size"], run.micro_batches)
    if loader.balance and not run["calculate_per_token_loss"]:
        raise ConfigError(
            'Megatron takes the mean loss of each micro-batch, so regrouping the samples with "balance" would change '
            "the gradient. Pass --calculate-per-token-loss."
        )
    moved = config.skip or (config.start_position, config.afresh_at_step, config.revise_at) != (None, None, None)
    if (setting := why_no_state_fits(run)) and (moved or not sequential):
        raise ConfigError(f"This data needs a saved state, which samestep cannot save with {setting}. Use a folder.")
    skipped_any = any(start < run.counters.consumed_train_samples for start, _ in config.skip)
    loaded.place_train(loader, config, megatrons_order=sequential and not skipped_any)
    return TrainIterator(loader, _converter(run, loader, data, config), run, saves=saves)


def _source_validation(run: Run, train: TrainIterator, on_all_ranks: bool) -> ValidationIterator:
    if run["full_validation"] or run["multiple_validation_sets"]:
        raise ConfigError(
            "Each source's validation data is always evaluated whole and by itself. Replace --full-validation and "
            "--multiple-validation-sets by --eval-iters 1."
        )
    if run.has_tensor_peers and not on_all_ranks:
        raise ConfigError(
            "Under tensor parallelism, every rank must know of the sources' validation data. Set is_distributed = True "
            "on the provider that datasets_provider() gets."
        )
    if run.wants_lists:
        raise ConfigError(
            "Megatron's own sequence packing would count padding in the sources' validation loss. Return validation "
            'data from the provider, or leave the packing to "pack".'
        )
    if run.evaluates_mean_of_means:
        raise ConfigError(
            "With --sft, this release of Megatron would count padding in the sources' validation loss. Return "
            "validation data from the provider, or use megatron-core 0.20 or later."
        )
    return ValidationIterator(train.loader, train.convert, run["eval_micro_batch_size"] or run["micro_batch_size"])


def _follow_sources(run: Run, train: TrainIterator | None, valid: Any) -> None:
    """Turn on the figures per source, on all ranks alike. Only rank 0 is sure to have the data."""
    box = [train.loader.source_names if train else [], isinstance(valid, ValidationIterator)]
    torch.distributed.broadcast_object_list(box, src=0)
    names, validates = box
    if isinstance(names, list) and len(names) > 1:
        log_each_source(run, names)
    if validates:
        evaluate_each_source(run)


def _eval_iterator(run: Run, config: Config, data: Any) -> BatchIterator | None:
    if _is_absent(data):
        return None
    if _is_loader(data):
        shared = set[str]()
    else:
        shared = config.model_fields_set & (_READING if _is_megatrons(data) else _READING | _SHAPING)
    config = Config.model_validate({name: getattr(config, name) for name in shared})
    loader, _ = _loader(run, config, data, run["eval_micro_batch_size"] or run["micro_batch_size"], 1)
    return BatchIterator(loader, _converter(run, loader, data, config))


def _loader(run: Run, config: Config, data: Any, micro_batch_size: int, micro_batches: int) -> tuple[BaseLoader, bool]:
    """The loader, and whether it takes indexed data from front to back as Megatron's own does."""
    indexed, collate_fn = False, None
    shuffled = config.shuffle and "shuffle" in config.model_fields_set
    if not (_is_loader(data) or isinstance(data, Mix) or config.data or config.tokenizer or config.pack):
        source = open_data(data)
        if _is_megatrons(data):
            source.read_in_sequence = not shuffled  # type: ignore[union-attr]
            collate_fn = None if source.pure else default_collate
        data, indexed = source, isinstance(source, Indexed)
    reading = {"num_workers": run["num_workers"], "pin_memory": run["pin_memory"] is not False}
    loader = build_loader(
        config,
        data,
        micro_batch_size=micro_batch_size,
        grad_accum_steps=micro_batches,
        topology=topology(),
        collate_fn=list if run.wants_lists else collate_fn,
        defaults=FRAMEWORK.defaults(config, Launch(seed=run["seed"])) | {"shuffle": not indexed, **reading},
    )
    loader.keep_steps_whole()
    if loader.balance and not loader.pack:
        raise ConfigError(
            'Megatron needs micro-batches of one shape, so "balance" can regroup only samples that samestep has '
            'packed. Add "pack", or remove "balance".'
        )
    if loader.balance:
        loader.suit_model(run["hidden_size"], "padded")
    if not (loader.joins_passes or loader.drop_last):
        raise ConfigError(
            "This DataLoader may end an epoch with a short or padded batch, but Megatron needs whole micro-batches. "
            "Build it with drop_last=True, or return its data set, of which no row is then left out."
        )
    if loader is data:
        loader.change_settings(repeat=True)  # Megatron knows no epochs.
    return loader, indexed and not shuffled


def _converter(run: Run, loader: BaseLoader, data: Any, config: Config) -> TokenRows | None:
    """What turns the loader's batches into Megatron's, unless they are Megatron's or the script's own already."""
    if loader.collate_fn is not None or (config.data is None and _is_megatrons(data)):
        return None
    form = run.batch_form()
    if run["sft"] and loader.pack:
        raise ConfigError("--sft is for Megatron's own SFT data sets. Use --dataloader-inter-document-masking instead.")
    if loader.pack and loader.pack.seq_length - form.sequence_length not in (0, 1):
        raise ConfigError(
            f"Samples are packed to {loader.pack.seq_length} tokens, but --seq-length is {form.sequence_length}. "
            "Pack to that length, or to one more."
        )
    return TokenRows(form, run["padded_vocab_size"], loader.pack.column if loader.pack else None)


def _full_validation(run: Run, data: Any) -> Any:
    """Megatron's own loader: it restarts at every evaluation, so there is no state to keep."""
    from megatron.training.datasets import data_samplers

    if isinstance(data, list):
        return [_full_validation(run, each) for each in data]
    if data is not None and not _is_megatrons(data):
        raise ConfigError(
            f"--full-validation needs one of Megatron's own data sets, not a {type(data).__name__}. Use --eval-iters."
        )
    if data is None or not hasattr(data_samplers, "MegatronFullValidationSampler"):
        return data  # Before 0.18, Megatron builds this loader whatever the loader type.
    ranks = topology()
    sampler = data_samplers.MegatronFullValidationSampler(len(data), ranks.rank, ranks.size)
    collate_fn = list if run.wants_lists else None
    return DataLoader(data, batch_sampler=sampler, collate_fn=collate_fn, generator=torch.Generator())


def _is_loader(data: Any) -> bool:
    return isinstance(data, BaseLoader | DataLoader) or loader_adapter(data) is not None


def _is_absent(data: Any) -> bool:
    """As in Megatron, an empty data set stands for none."""
    return data is None or (not _is_loader(data) and length_hint(data, 1) == 0)


def _is_megatrons(data: Any) -> bool:
    return any(cls.__module__.startswith("megatron.core.datasets.") for cls in type(data).__mro__)
