"""The Accelerate hook: ties a samestep loader to an `Accelerator`. All use of Accelerate's private members is here."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from accelerate.utils import DeepSpeedSchedulerWrapper, recursively_apply

from samestep.checks import whole_number
from samestep.errors import ConfigError, StateError
from samestep.loader.base import BaseLoader
from samestep.rows.nested import join
from samestep.runtime.topology import Topology
from samestep.state.envelope import MAX_STATE_BYTES, parse
from samestep.transformers.borders import check_parallelism, keep_borders, requires_borders

L = TypeVar("L", bound=BaseLoader)

_FOR_EVALUATION = "For evaluation data, use samestep.accelerate.prepare(accelerator, loader, checkpoint=False)."


def prepare(accelerator: Any, loader: L, *, checkpoint: bool = True, start_position: int | None = None) -> L:
    """`accelerator.prepare(loader)`, with options.

    With `checkpoint=False`, `save_state` and `load_state` leave the loader out. `start_position` says where the data
    starts when a checkpoint holds no state for it, or was loaded before this call.
    """
    if not isinstance(loader, BaseLoader):
        raise ConfigError(
            f"Expected a samestep.Loader or the result of samestep.prepare(), not a {type(loader).__name__}."
        )
    tie = _tie_of(accelerator, loader) or _Tie(accelerator, loader)
    tie.start_position = None if start_position is None else whole_number("start_position", start_position, 0)
    tie.states.carry(tie, checkpoint)
    if tie.late and tie.start_position is not None:
        loader.seek(tie.start_position)
        tie.late = False
    return loader


def notice(loader: BaseLoader, caller: FrameType) -> None:
    """Called when code of `Accelerator` looks at a loader. If that code is `prepare`, the loader is prepared."""
    if caller.f_code.co_name != "prepare":
        return
    names = caller.f_locals
    try:
        if not _tie_of(names["self"], loader):
            prepare(names["self"], loader)
        if (wanted := names["device_placement"][names["args"].index(loader)]) is not None:
            loader.device = names["self"].device if wanted else None
    except (AttributeError, KeyError) as error:  # isinstance() would swallow the first.
        raise ConfigError(f"samestep cannot follow this release of Accelerate: {error!r}. Upgrade samestep.") from error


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


def follow_mesh(accelerator: Any, loader: BaseLoader, tp_size: int = 1) -> None:
    """Split a loader over the data-parallel group, unless it has a topology of its own."""
    if loader.topology == Topology.of():
        loader.configure(topology=topology_of(accelerator, tp_size))


@dataclass(eq=False)
class Latest:
    """What Accelerate is told about the latest batch of a running loader."""

    loader: BaseLoader
    end_of_dataloader: bool = False
    real_samples: int | None = None

    @property
    def remainder(self) -> int:
        return self.real_samples or 0


@contextmanager
def announce(accelerator: Any, loader: BaseLoader) -> Iterator[Latest]:
    """Make a loader the one that `accumulate` and `gather_for_metrics` go by."""
    latest = Latest(loader)
    accelerator.gradient_state._add_dataloader(latest)
    try:
        yield latest
    finally:
        accelerator.gradient_state._remove_dataloader(latest)


def mend_gathering(accelerator: Any) -> None:
    """Accelerate's `gather_for_metrics` expects all padding on the last ranks, and counts a sample once per peer."""
    accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator)


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    def gather(values: Any) -> Any:
        with suppress(ConfigError):  # Such as for a mean loss, which has no entry per sample.
            return join([latest.loader.gather(values)], values, latest.real_samples)
        return stock(values)

    stock = partial(type(accelerator).gather_for_metrics, accelerator, use_gather_object=use_gather_object)
    latest = accelerator.gradient_state.active_dataloader
    if not isinstance(latest, Latest) or (
        latest.real_samples is None and latest.loader.topology.size == accelerator.num_processes
    ):
        return stock(input_data)
    try:
        recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    # To Accelerate a list of tensors is several results. To the loader it is one entry per sample.
    return gather(input_data) if use_gather_object else recursively_apply(gather, input_data)


class _Tie:
    """A loader's `around`: it follows the accelerator while it is iterated."""

    start_position: int | None = None

    def __init__(self, accelerator: Any, loader: BaseLoader) -> None:
        self.accelerator, self.loader, self._own_steps = accelerator, loader, loader.grad_accum_steps
        self._measured = loader.length_was_asked
        if requires_borders(loader):
            check_parallelism(accelerator)
        follow_mesh(accelerator, loader)
        self._follow_accumulation()
        if accelerator.device_placement:
            loader.device = accelerator.device
        plugin = accelerator.state.deepspeed_plugin
        total = plugin and plugin.get_value("scheduler.params.total_num_steps")
        # Once the scheduler is prepared, a total that was "auto" looks like any other.
        self._auto_total = total == "auto" or bool(total and accelerator._schedulers)
        if plugin is not None and plugin.is_auto("train_micro_batch_size_per_gpu"):
            # Accelerate fills this in only from a DataLoader.
            plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = loader.batch_layout().batch_size
        if not hasattr(accelerator, "samestep_states"):
            accelerator.samestep_states = _States(accelerator)
            mend_gathering(accelerator)
        self.states: _States = accelerator.samestep_states
        missed = len(self.states.ties) in self.states.unclaimed
        self.late = missed or (not self.states.ties and _has_trained(accelerator))
        """Whether `load_state` seems to have come first, and so has missed this loader."""
        loader.around = self

    def __call__(self, loader: BaseLoader, batches: Iterator[Any]) -> Iterator[Any]:
        if self.late and self in self.states.ties and not (loader.position or self.states.claim(self)):
            raise StateError(
                "The loader was prepared when training was already under way, so a resume would train on the same "
                "samples again. Prepare it before load_state(), or say where the data starts with start_position= of "
                f"samestep.accelerate.prepare(). {_FOR_EVALUATION}"
            )
        self.late, accelerator = False, self.accelerator
        self._follow_accumulation()
        if requires_borders(loader):
            for model in accelerator._models:
                keep_borders(model, loader)
        with announce(accelerator, loader) as latest:
            for batch in self._watch_schedules(batches):
                if self.states.just_loaded:
                    # The saved count of micro-steps may not fit this accumulation, and a new rank has none.
                    accelerator.step -= accelerator.step % accelerator.gradient_accumulation_steps
                    self.states.just_loaded = False
                latest.end_of_dataloader, latest.real_samples = loader.ends_epoch, loader.real_samples
                yield batch

    @property
    def pads(self) -> bool:
        return not (self.loader.repeat or self.loader.drop_last)

    def _watch_schedules(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Accelerate divides a schedule's length by the rank count, as it expects that of an unsplit loader."""
        accelerator = self.accelerator
        if not self._measured or self.loader.topology.size == 1 or accelerator.split_batches:
            yield from batches
            return
        schedules = [each.scheduler for each in accelerator._schedulers if self._is_divided(each)]
        steps = list(map(_steps_done, schedules))
        for batch in batches:
            # A schedule that moves only between epochs does not depend on the length.
            if steps != list(map(_steps_done, schedules)):
                raise ConfigError(
                    "len(loader) was taken before accelerator.prepare(), and a samestep loader's length is already "
                    f"this rank's. Accelerate runs a schedule {accelerator.num_processes} times as fast, so one that "
                    "is sized from that length would end too soon. Prepare the loader first, and multiply the "
                    "schedule's steps by accelerator.num_processes. Or, for a torch scheduler, pass "
                    "step_scheduler_with_optimizer=False to Accelerator(), and step it when sync_gradients is true."
                )
            yield batch

    def _is_divided(self, scheduler: Any) -> bool:
        # DeepSpeed steps its own schedule once per step, but Accelerate divides the total that it fills in for "auto".
        return self._auto_total if isinstance(scheduler, DeepSpeedSchedulerWrapper) else scheduler.step_with_optimizer

    def _follow_accumulation(self) -> None:
        # Otherwise an evaluation would be padded to a whole step. In training, Accelerate closes a short step itself.
        if self.pads:
            return
        # DeepSpeed's config overrides the accelerator's value, but only when the model is prepared.
        plugin = self.accelerator.state.deepspeed_plugin
        if not isinstance(steps := plugin and plugin.get_value("gradient_accumulation_steps"), int):
            steps = self.accelerator.gradient_accumulation_steps
        self.loader.configure(grad_accum_steps=steps if steps > 1 else self._own_steps)


class _States:
    """Keeps the states of an accelerator's loaders in its checkpoints, numbered as they were prepared."""

    just_loaded = False

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self.ties: list[_Tie] = []
        self.unclaimed: dict[int, tuple[Path, bytes]] = {}
        """The states in the loaded checkpoint whose loaders had not been prepared."""
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)

    def carry(self, tie: _Tie, wanted: bool) -> None:
        if wanted != (tie in self.ties):
            (self.ties.append if wanted else self.ties.remove)(tie)

    def claim(self, tie: _Tie) -> bool:
        """Give a loader that was prepared after `load_state` its state, if the checkpoint had one."""
        found = self.unclaimed.get(number := self.ties.index(tie))
        if found:
            self._restore(tie, *found)
            del self.unclaimed[number]
        return bool(found)

    def _files(self, folder: str) -> list[tuple[_Tie, Path]]:
        return [(tie, _file(folder, number)) for number, tie in enumerate(self.ties)]

    def _save(self, models: Any, weights: Any, folder: str) -> None:
        accelerator = self._accelerator
        if self.ties and not accelerator.sync_gradients:
            raise StateError(
                "save_state() was called in the middle of a step. A resume would lose the samples whose gradients "
                "are still being accumulated. Save only if accelerator.sync_gradients is true."
            )
        if not accelerator.step and any(tie.loader.position for tie in self.ties):
            # load_state() restores this count, which tells a loader that is prepared later that it has missed its
            # state. Accelerate itself uses only its remainder.
            accelerator.step = accelerator.gradient_accumulation_steps
        on_each_node = accelerator.project_configuration.save_on_each_node
        if accelerator.is_local_main_process if on_each_node else accelerator.is_main_process:
            for tie, path in self._files(folder):
                path.write_text(json.dumps(tie.loader.state_dict()))

    def _load(self, models: Any, folder: str) -> None:
        self.unclaimed = {}
        for number in count(len(self.ties)):
            if not (path := _file(folder, number)).exists():
                break
            self.unclaimed[number] = path, _read(path)
        for tie, path in self._files(folder):
            if path.exists():
                self._restore(tie, path, _read(path))
            elif tie.start_position is not None:
                tie.loader.seek(tie.start_position)
            elif tie is self.ties[0] or not tie.pads:  # Test data is often prepared only after the last save.
                raise StateError(
                    f"{folder} holds no data state ({path.name}): it was saved without this loader, or not to the "
                    "end. Say where the data starts with start_position= of samestep.accelerate.prepare(). "
                    f"{_FOR_EVALUATION}"
                )
            tie.late, self.just_loaded = False, True

    def _restore(self, tie: _Tie, path: Path, text: bytes) -> None:
        try:
            tie.loader.load_state_dict(parse(text))
        except StateError as error:
            raise StateError(f"{path}: {error} {_FOR_EVALUATION if tie.pads else ''}".strip()) from None
        tie.late, self.just_loaded = False, True


def _file(folder: str, number: int) -> Path:
    return Path(folder, f"samestep_{number}.json")


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_STATE_BYTES + 1)


def _tie_of(accelerator: Any, loader: BaseLoader) -> _Tie | None:
    return tie if isinstance(tie := loader.around, _Tie) and tie.accelerator is accelerator else None


def _steps_done(scheduler: Any) -> int:
    """Of a scheduler of torch's, or of DeepSpeed's."""
    return int(getattr(scheduler, "last_epoch", getattr(scheduler, "last_batch_iteration", 0)))


def _has_trained(accelerator: Any) -> bool:
    if accelerator.state.deepspeed_plugin:
        return any(getattr(engine, "global_steps", 0) for engine in accelerator._models)
    if any(_steps_done(each.scheduler) > 0 for each in accelerator._schedulers):
        return True
    states = (state for optimizer in accelerator._optimizers for state in optimizer.state.values())
    return bool(accelerator.step) or any(state.get("step") or "momentum_buffer" in state for state in states)
