"""Takes the section out of a call to `deepspeed.initialize`, and builds the engine's loader from it."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from deepspeed.runtime.dataloader import RepeatingLoader
from torch.utils.data import DataLoader

from samestep.config.build import build_loader
from samestep.config.model import SECTION, Config, has_section, parse_config
from samestep.deepspeed.checkpoints import carry_state
from samestep.deepspeed.framework import FRAMEWORK
from samestep.deepspeed.modes import mode_of
from samestep.deepspeed.steps import Steps
from samestep.errors import ConfigError
from samestep.hooks.balancing import fit_to_models
from samestep.hooks.borders import check_ulysses, keep_borders, requires_borders
from samestep.hooks.framework import Launch
from samestep.hooks.switch import Switch
from samestep.loader.base import BaseLoader
from samestep.releases import require_releases

_NO_LOADER = (
    f'The config has a "{SECTION}" section, but the engine would train without samestep\'s loader. Pass training_data '
    'to initialize() or give the section "data", and iterate the loader that initialize() returns. A Trainer subclass '
    "must use Trainer's own training loop."
)


def start(
    initialize: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], switch: Switch | None = None
) -> tuple[Any, Any, Any, Any]:
    """The results of `initialize(*args, **kwargs)` with the plugin on. `switch` is that of `samestep run`."""
    require_releases("deepspeed")
    call = dict(inspect.signature(initialize).bind(*args, **kwargs).arguments)
    with _section_taken_out(call) as document:
        data = call.get("training_data")
        if switch:
            if data is not None or not (switch.driven or switch.accelerated):
                document = switch.with_section(document)
            switch.on |= SECTION in document
            if data is not None:
                switch.require_on("The script passes training_data to deepspeed.initialize()")
        if SECTION not in document and not isinstance(data, BaseLoader):
            return initialize(**call)  # type: ignore[no-any-return]
        config = parse_config(document.get(SECTION, {}))
        # Unchanged scripts give the same config to engines that never train, such as a teacher or a reference model.
        idle = data is None and switch is not None and (switch.driven or config.data is None)
        if not idle:
            FRAMEWORK.check(config, Launch(document))
            _check_data(config, data, call.get("collate_fn"))
        engine, optimizer, _, scheduler = initialize(**{**call, "training_data": None})
    if idle:
        setattr(engine, "train_batch" if engine.pipeline_parallelism else "step", _refuse_to_train)
        return engine, optimizer, None, scheduler

    mode = mode_of(engine, config)
    defaults = FRAMEWORK.defaults(config, Launch(document))
    if isinstance(data, RepeatingLoader):
        data, defaults["repeat"] = data.loader, True
    loader = build_loader(
        config,
        data,
        micro_batch_size=int(engine.train_micro_batch_size_per_gpu()),
        grad_accum_steps=mode.batches_per_step(engine),
        topology=mode.topology,
        collate_fn=call.get("collate_fn"),
        defaults=defaults,
    )
    if loader.balance and (mode.pipeline or mode.micro_steps_per_batch > 1):
        raise ConfigError(
            "Under a PipelineModule or Ulysses sequence parallelism, DeepSpeed and not the script decides which batch "
            'a loss belongs to, so loss_weight cannot be applied. Remove "balance".'
        )
    fit_to_models(loader, [engine.module], may_join=loader.collate_fn is None, drops_mask=False)
    if requires_borders(loader) and mode.micro_steps_per_batch > 1:
        check_ulysses(engine.module, engine.train_micro_batch_size_per_gpu())
    elif requires_borders(loader):
        keep_borders(engine.module, loader)
    carry_state(engine, Steps(engine, loader, mode, config.batch_size_schedule), config)
    if mode.pipeline:
        engine.set_dataiterator(_pipeline_batches(engine, loader))
    else:
        # The engine expects its `training_dataloader` to start the throughput timer.
        engine.register_forward_pre_hook(lambda *_: engine.tput_timer.start())
    # Scripts expect these attributes of DeepSpeed's loader. set_epoch has nothing to do: the loader counts epochs.
    sampler = SimpleNamespace(set_epoch=lambda epoch: None)
    vars(loader).update(batch_size=engine.train_micro_batch_size_per_gpu(), data_sampler=sampler, sampler=sampler)
    if config.data is None and data is not loader:
        vars(loader)["dataset"] = data.dataset if isinstance(data, DataLoader) else data
    engine.training_dataloader = engine.samestep_loader = loader  # A pipeline forgets the former when it evaluates.
    return engine, optimizer, loader, scheduler


@contextmanager
def _section_taken_out(call: dict[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The whole config. Meanwhile `call` lacks the section: DeepSpeed would log and save any credentials in it."""
    from deepspeed.runtime.tensor_parallel.init_utils import load_ds_config  # A release that is too old lacks it.

    options = vars(call["args"]) if hasattr(call.get("args"), "__dict__") else {}
    places = [(call, "config"), (call, "config_params")]
    places += [(options, name) for name in ("deepspeed_config", "deepscale_config")]
    for place, name in places:
        if (given := place.get(name)) is not None:
            break
    else:
        # Not every `args` keeps its attributes in a plain dict.
        place, name, given = {}, "", getattr(call.get("args"), "deepspeed_config", None)
    document = {} if given is None else load_ds_config(os.fspath(given) if isinstance(given, os.PathLike) else given)
    if has_section(document):
        place[name] = {key: value for key, value in document.items() if key != SECTION}
    try:
        yield document
    finally:
        place[name] = given


def _check_data(config: Config, data: Any, collate_fn: Any) -> None:
    if config.data is not None:
        return
    if data is None:
        raise ConfigError(_NO_LOADER)
    if collate_fn is not None and isinstance(data, DataLoader | BaseLoader | RepeatingLoader):
        raise ConfigError(
            f"collate_fn has no effect when training_data is a {type(data).__name__}. Give it to that loader instead."
        )


def _refuse_to_train(*args: Any, **kwargs: Any) -> None:
    raise ConfigError(_NO_LOADER)


def _pipeline_batches(engine: Any, loader: BaseLoader) -> Iterator[Any]:
    """What `train_batch()` pulls from: one epoch after the other."""

    def checked(batch: Any) -> Any:
        if isinstance(batch, Mapping) and engine.batch_fn is None and 0 not in batch:
            raise ConfigError(
                f"A PipelineModule takes (inputs, labels), but the batches are dicts with the keys {list(batch)}. "
                "Make the pair with engine.set_batch_fn() or a collate_fn."
            )
        return batch

    return map(checked, RepeatingLoader(loader))
