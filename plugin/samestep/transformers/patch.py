"""For `samestep run`: makes a samestep Trainer of each Trainer that has options, from `--config` or a section."""

from functools import partial
from typing import Any

from samestep.hooks.switch import Switch
from samestep.imports import patch_function


def install(module: Any, switch: Switch) -> None:
    # The class itself is changed, not its name, so that subclasses are covered wherever they are defined.
    def init(original: Any, /, trainer: Any, model: Any = None, args: Any = None, *more: Any, **kwargs: Any) -> None:
        from samestep.config.model import has_section
        from samestep.transformers.trainer import Trainer, TrainerMixin

        deepspeed = getattr(args, "hf_deepspeed_config", None)
        if switch.config or (deepspeed is not None and has_section(deepspeed.config)):
            switch.on = switch.driven = True
            if not isinstance(trainer, TrainerMixin):
                _insert(Trainer, module.Trainer, trainer)
                return Trainer.__init__(trainer, model, args, *more, **kwargs)
        original(trainer, model, args, *more, **kwargs)
        if not isinstance(trainer, TrainerMixin) and trainer.train_dataset is not None:
            switch.require_on("The script builds a Trainer with a train_dataset")

    def init_subclass(cls: type, /, **kwargs: Any) -> None:
        super(module.Trainer, cls).__init_subclass__(**kwargs)
        if cls.__module__.startswith("trl.") and "__init__" in vars(cls):
            patch_function(cls, "__init__", partial(_init_trl, cls))

    patch_function(module.Trainer, "__init__", init)
    if switch.config:
        module.Trainer.__init_subclass__ = classmethod(init_subclass)


def pass_config(module: Any, switch: Switch) -> None:
    """Gives `--config` to samestep's Trainer, also to one that the script has named itself."""

    def init(original: Any, /, *args: Any, samestep: Any = None, **kwargs: Any) -> None:
        own = {} if samestep is None else {module.SECTION: module._choose_config(samestep, {})}
        original(*args, samestep=switch.with_section(own)[module.SECTION], **kwargs)

    if switch.config:
        patch_function(module.TrainerMixin, "__init__", init)


def _init_trl(cls: type, original: Any, /, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """TRL prepares its data before it calls Trainer's constructor, so the mixin has to come before TRL's class."""
    from samestep.transformers.trainer import TrainerMixin

    if isinstance(trainer, TrainerMixin):
        return original(trainer, *args, **kwargs)  # type: ignore[no-any-return]
    _insert(type(cls.__name__, (TrainerMixin, cls), {"__module__": cls.__module__}), cls, trainer)
    TrainerMixin.__init__(trainer, *args, **kwargs)


def _insert(ours: type, stock: type, trainer: Any) -> None:
    """Put `ours`, a subclass of `stock`, right before `stock` among the trainer's bases."""
    own = type(trainer)
    trainer.__class__ = type(own.__name__, (ours,) if own is stock else (own, ours), {"__module__": own.__module__})
