"""The Accelerate hook: ties a samestep loader to an `Accelerator`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from samestep.base import BaseLoader
from samestep.checks import whole_number
from samestep.errors import ConfigError, StateError
from samestep.protocols import BatchLayout
from samestep.state import MAX_STATE_BYTES, parse
from samestep.topology import Topology

_file_numbers: "WeakKeyDictionary[Any, Iterator[int]]" = WeakKeyDictionary()


def prepare(
    accelerator: Any, loader: BaseLoader, *, checkpoint: bool = True, start_position: int | None = None
) -> "Prepared":
    """What `accelerator.prepare` does for a DataLoader, done for a samestep loader. Call it before that.

    The result is split over the data-parallel ranks, yields on the device, and works with `accumulate` and
    `gather_for_metrics`. Unless `checkpoint` is false, `save_state` and `load_state` carry its state;
    `start_position` says where the data starts when a checkpoint holds none.
    """
    if not isinstance(loader, BaseLoader):
        raise ConfigError(
            f"Expected a samestep.Loader or the result of samestep.prepare(), not a {type(loader).__name__}."
        )
    if loader.topology == Topology.of():
        loader.configure(topology=topology_of(accelerator))
    if accelerator.device_placement:
        loader.device = accelerator.device
    plugin = accelerator.state.deepspeed_plugin
    if plugin is not None and plugin.is_auto("train_micro_batch_size_per_gpu"):
        # Accelerate fills this in only from a DataLoader.
        plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = loader.batch_layout().batch_size
    if accelerator not in _file_numbers:
        _file_numbers[accelerator] = count()
        accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator, accelerator.gather_for_metrics)
    prepared = Prepared(accelerator, loader)
    if checkpoint:
        number = next(_file_numbers[accelerator])
        start = None if start_position is None else whole_number("start_position", start_position, 0)
        prepared.carry_state(f"samestep_{number}.json", start)
    return prepared


def topology_of(accelerator: Any, tp_size: int = 1) -> Topology:
    """The data-parallel group of this process. Its tensor- and context-parallel peers get the same samples."""
    parallel, plugin = accelerator.parallelism_config, accelerator.state.deepspeed_plugin
    if accelerator.distributed_type in ("XLA", "MEGATRON_LM"):
        raise ConfigError(f"samestep does not support Accelerate's {accelerator.distributed_type.value} backend.")
    if parallel and parallel.sp_size > 1:
        raise ConfigError(
            "samestep does not support Ulysses sequence parallelism (sp_size) through Accelerate or Trainer. "
            "Use context parallelism (cp_size), or samestep.deepspeed.initialize."
        )
    autotp_size = plugin.get_value("tensor_parallel.autotp_size", 1) if plugin else 1
    peers = max(tp_size, autotp_size, parallel.tp_size if parallel else 1) * (parallel.cp_size if parallel else 1)
    world = Topology.of()
    # In Accelerate's device mesh, as under DeepSpeed's AutoTP, peers have consecutive ranks.
    return Topology(world.rank // peers, world.size // peers, world.members[world.rank % peers :: peers])


class Announced:
    """A loader that tells Accelerate where its epochs end, and how much of the last batch is padding."""

    def __init__(self, accelerator: Any, loader: BaseLoader) -> None:
        self._accelerator, self.loader = accelerator, loader

    @property
    def end_of_dataloader(self) -> bool:
        return self.loader.ends_epoch

    @property
    def remainder(self) -> int:
        return self.loader.real_samples or 0

    def __iter__(self) -> Iterator[Any]:
        self._accelerator.gradient_state._add_dataloader(self)
        try:
            yield from self.loader
        finally:
            self._accelerator.gradient_state._remove_dataloader(self)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True


class Prepared(Announced):
    """A loader that follows an accelerator. The loader's own attributes and methods can be reached through it."""

    _restored = False

    def __init__(self, accelerator: Any, loader: BaseLoader) -> None:
        super().__init__(accelerator, loader)
        self._own_steps = loader.grad_accum_steps

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self if name == "loader" or name.startswith("_") else self.loader, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def batch_layout(self) -> BatchLayout:
        return self.loader.batch_layout()

    def __len__(self) -> int:
        self._follow_accumulation()
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        self._follow_accumulation()
        for batch in super().__iter__():
            if self._restored:
                # The saved count of micro-steps fits neither another accumulation nor a rank that was not there.
                self._accelerator.step, self._restored = 0, False
            yield batch

    def __enter__(self) -> "Prepared":
        return self

    def __exit__(self, *_: object) -> None:
        self.loader.close()

    def carry_state(self, file_name: str, start_position: int | None) -> None:
        """Have `save_state` and `load_state` keep the loader's state in a file of this name."""
        accelerator = self._accelerator

        def save(models: Any, weights: Any, folder: str) -> None:
            if not accelerator.sync_gradients:
                raise StateError(
                    "save_state() was called in the middle of a step. A resume would lose the samples whose gradients "
                    "are still being accumulated. Save only if accelerator.sync_gradients is true."
                )
            on_each_node = accelerator.project_configuration.save_on_each_node
            if accelerator.is_local_main_process if on_each_node else accelerator.is_main_process:
                Path(folder, file_name).write_text(json.dumps(self.loader.state_dict()))

        def load(models: Any, folder: str) -> None:
            if (path := Path(folder, file_name)).exists():
                with path.open("rb") as file:
                    self.loader.load_state_dict(parse(file.read(MAX_STATE_BYTES + 1)))
            elif start_position is not None:
                self.loader.seek(start_position)
            else:
                raise StateError(
                    f"{folder} holds no data state ({file_name}): it was saved without this loader, or not to the "
                    "end. Say where the data starts with start_position= of samestep.accelerate.prepare()."
                )
            self._restored = True

        accelerator.register_save_state_pre_hook(save)
        accelerator.register_load_state_pre_hook(load)

    def _follow_accumulation(self) -> None:
        # Otherwise an evaluation would be padded to a whole step. In training, Accelerate closes a short step itself.
        if not (self.loader.repeat or self.loader.drop_last):
            return
        # DeepSpeed's config overrides the accelerator's value when the model is prepared, so it is read late.
        steps = self._accelerator.gradient_accumulation_steps
        self.loader.configure(grad_accum_steps=steps if steps > 1 else self._own_steps)


def _gather_for_metrics(accelerator: Any, stock: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    """Accelerate's own expects all padding on the last ranks, and counts a sample once for each peer."""
    active = accelerator.gradient_state.active_dataloader
    if isinstance(active, Announced):
        loader = active.loader
        if loader.real_samples is not None or loader.topology.size < accelerator.num_processes:
            with suppress(ConfigError):  # Such as for a mean loss, which has no entry per sample.
                return loader.gather(input_data)
    return stock(input_data, use_gather_object)
