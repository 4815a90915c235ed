"""Ties a samestep loader to an `Accelerator`: to its ranks, device, accumulation and checkpoints."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from samestep.accelerate.checkpoints import LoaderStates, TiedLoader
from samestep.accelerate.schedules import ScheduleGuard
from samestep.checks import whole_number
from samestep.errors import ConfigError
from samestep.hooks.accelerator import internals
from samestep.hooks.accelerator.gathering import announce, mend_gathering
from samestep.hooks.accelerator.mesh import follow_mesh
from samestep.hooks.balancing import fit_to_models, require_loss_weight
from samestep.hooks.borders import check_parallelism, drops_mask, keep_borders, requires_borders
from samestep.loader.base import BaseLoader
from samestep.releases import require_releases


def prepare[L: BaseLoader](
    accelerator: Any,
    loader: L,
    *,
    checkpoint: bool = True,
    start_position: int | None = None,
    afresh_at_step: int | None = None,
) -> L:
    """`accelerator.prepare(loader)`, with options.

    With `checkpoint=False`, `save_state` and `load_state` leave the loader out. `start_position` says where the data
    starts when a checkpoint holds no state for it, or was loaded before this call. The data starts afresh when the
    checkpoint of the step `afresh_at_step` is loaded.
    """
    require_releases("accelerate")
    if not isinstance(loader, BaseLoader):
        raise ConfigError(
            f"Expected a samestep.Loader or the result of samestep.prepare(), not a {type(loader).__name__}."
        )
    tie = _tie_of(accelerator, loader) or _Tie(accelerator, loader)
    tied = tie.tied
    tied.start_position = None if start_position is None else whole_number("start_position", start_position, 0)
    tied.afresh_at_step = None if afresh_at_step is None else whole_number("afresh_at_step", afresh_at_step, 0)
    tie.states.carry(tied, checkpoint)
    if tied.late and tied.start_position is not None:
        loader.seek(tied.start_position)
        tied.late = False
    return loader


def tie_in_prepare(accelerator: Any, loader: BaseLoader, device_placement: bool | None) -> None:
    """What `accelerator.prepare` does to a loader. One that is tied already keeps its options."""
    if not _tie_of(accelerator, loader):
        prepare(accelerator, loader)
    if device_placement is not None:
        loader.device = accelerator.device if device_placement else None


class _Tie:
    """A loader's `around`: it follows the accelerator while the loader is iterated."""

    def __init__(self, accelerator: Any, loader: BaseLoader) -> None:
        self.accelerator, self._own_steps = accelerator, loader.grad_accum_steps
        self._guard = ScheduleGuard(accelerator, len(loader)) if loader.length_was_asked and not loader.repeat else None
        if requires_borders(loader):
            check_parallelism(accelerator)
        follow_mesh(accelerator, loader)
        if not hasattr(accelerator, "samestep_states"):
            accelerator.samestep_states = LoaderStates(accelerator)
            mend_gathering(accelerator)
        if loader.balance:
            accelerator.backward = partial(_backward_if_weighed, accelerator.backward, self)
        self.states: LoaderStates = accelerator.samestep_states
        self.tied = TiedLoader(loader, late=self.states.next_is_late())
        self._follow_accumulation()
        if accelerator.device_placement:
            loader.device = accelerator.device
        plugin = accelerator.state.deepspeed_plugin
        if plugin is not None and plugin.is_auto("train_micro_batch_size_per_gpu"):
            # Accelerate fills this in only from a DataLoader.
            plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = loader.batch_layout().batch_size
        loader.around = self

    def __call__(self, loader: BaseLoader, batches: Iterator[Any]) -> Iterator[Any]:
        accelerator = self.accelerator
        self.states.before_epoch(self.tied)
        self._follow_accumulation()
        fit_to_models(loader, internals.models(accelerator), loader.collate_fn is None, drops_mask(accelerator))
        if requires_borders(loader):
            for model in internals.models(accelerator):
                keep_borders(model, loader)
        if self._guard and loader.topology.size > 1 and not accelerator.split_batches:
            batches = self._guard.watch(batches)
        with announce(accelerator, loader) as latest:
            for batch in batches:
                self.states.before_batch()
                latest.end_of_dataloader, latest.real_samples = loader.ends_epoch, loader.real_samples
                yield batch

    def _follow_accumulation(self) -> None:
        # An evaluation must not be padded to a whole step, and in training Accelerate closes a short step itself.
        if self.tied.pads:
            return
        self.tied.loader.configure(grad_accum_steps=self.accumulation if self.accumulation > 1 else self._own_steps)

    @property
    def accumulation(self) -> int:
        # DeepSpeed's config overrides the accelerator's value, but only when the model is prepared.
        plugin = self.accelerator.state.deepspeed_plugin
        steps = plugin and plugin.get_value("gradient_accumulation_steps")
        return steps if isinstance(steps, int) else int(self.accelerator.gradient_accumulation_steps)


def _backward_if_weighed(backward: Callable[..., None], tie: _Tie, /, *args: Any, **kwargs: Any) -> None:
    loader = tie.tied.loader
    if getattr(tie.accelerator.gradient_state.active_dataloader, "loader", None) is loader:
        require_loss_weight(loader, "accelerator.backward")
        if tie.accumulation not in (1, loader.grad_accum_steps):
            raise ConfigError(
                f"A loader with drop_last=False keeps its own grad_accum_steps, so loss_weight would not span the "
                f"accelerator's whole step. Build it with grad_accum_steps={tie.accumulation}."
            )
    backward(*args, **kwargs)


def _tie_of(accelerator: Any, loader: BaseLoader) -> _Tie | None:
    return tie if isinstance(tie := loader.around, _Tie) and tie.accelerator is accelerator else None
