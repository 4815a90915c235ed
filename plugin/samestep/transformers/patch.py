"""For `samestep run`: makes a samestep Trainer of each Trainer whose DeepSpeed config has the section."""

from typing import Any

from samestep.hooks.switch import Switch
from samestep.imports import patch_function


def install(module: Any, switch: Switch) -> None:
    # The class itself is changed, not its name, so that subclasses are covered wherever they are defined.
    def init(original: Any, /, trainer: Any, model: Any = None, args: Any = None, *more: Any, **kwargs: Any) -> None:
        from samestep.config.model import has_section
        from samestep.transformers.trainer import Trainer, TrainerMixin

        if getattr(args, "hf_deepspeed_config", None) is not None and has_section(args.hf_deepspeed_config.config):
            switch.on = switch.driven = True
            if not isinstance(trainer, TrainerMixin):
                own = type(trainer)
                bases = (Trainer,) if own is module.Trainer else (own, Trainer)
                trainer.__class__ = type(own.__name__, bases, {"__module__": own.__module__})
                return Trainer.__init__(trainer, model, args, *more, **kwargs)
        original(trainer, model, args, *more, **kwargs)
        if not isinstance(trainer, TrainerMixin) and trainer.train_dataset is not None:
            switch.require_on("The script builds a Trainer with a train_dataset")

    patch_function(module.Trainer, "__init__", init)
