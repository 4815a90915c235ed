"""`samestep run`: runs an unchanged script, with the plugin on. Its DeepSpeed config must have the section."""

import functools
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from samestep.errors import ConfigError


def run(script: str, arguments: list[str]) -> None:
    """Run `script` as `python script *arguments` would. The changes to DeepSpeed and Trainer last for the process."""
    if not Path(script).is_file():
        raise ConfigError(f"There is no script at {script!r}. Usage: samestep run SCRIPT [ARGUMENTS...]")
    plugin = _Plugin()
    _after_import("deepspeed", plugin.patch_deepspeed)
    _after_import("transformers.trainer", plugin.patch_trainer)
    _after_import("torch.optim.optimizer", plugin.watch_optimizers)
    sys.argv = [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(script).resolve().parent)
    try:
        # Python makes `__file__` absolute, and scripts build paths on its folder.
        runpy.run_path(str(Path(script).absolute()), run_name="__main__")
    except SystemExit as end:
        if end.code or {"-h", "--help"} & set(arguments):
            raise
    plugin.require_on("The script has ended")


class _Plugin:
    for_trainer = False
    """True once a Trainer has taken the section. It hides the section from the engine that it trains."""
    _has_section = False

    def require_on(self, event: str) -> None:
        """Raise, unless a config has had the section or the script has built a samestep loader itself."""
        base = sys.modules.get("samestep.loader.base")
        if not (self._has_section or self.for_trainer or (base and base.BaseLoader.any_built)):
            raise ConfigError(
                f'{event}, but samestep is not switched on: no DeepSpeed config with a "samestep" section has reached '
                'deepspeed.initialize() or a Trainer. Add "samestep": {} to that config, or start the script without '
                "`samestep run`. A script that does not use DeepSpeed needs samestep.transformers.Trainer or a "
                "samestep.Loader."
            )

    def watch_optimizers(self, module: Any) -> None:
        module.register_optimizer_step_pre_hook(lambda *_: self.require_on("The script takes an optimizer step"))

    def patch_deepspeed(self, deepspeed: Any) -> None:
        original = deepspeed.initialize

        def notice(has_section: bool, has_data: bool) -> None:
            self._has_section |= has_section
            if has_data:
                self.require_on("The script passes training_data to deepspeed.initialize()")

        @functools.wraps(original)
        def initialize(*args: Any, **kwargs: Any) -> Any:
            from samestep.deepspeed.start import start

            # Scripts give the same config to engines that never train, such as a teacher or a reference model.
            return start(
                original, args, kwargs, may_idle=lambda config: self.for_trainer or config.data is None, notice=notice
            )

        deepspeed.initialize = initialize

    def patch_trainer(self, module: Any) -> None:
        original = module.Trainer.__init__

        # The class itself is changed, not its name, so that subclasses are covered wherever they are defined.
        @functools.wraps(original)
        def init(trainer: Any, model: Any = None, args: Any = None, *more: Any, **kwargs: Any) -> None:
            from samestep.transformers import Trainer, TrainerMixin

            if getattr(args, "hf_deepspeed_config", None) is not None:
                from samestep.deepspeed.start import has_section

                if has_section(args.hf_deepspeed_config.config):
                    self.for_trainer = True
                    if not isinstance(trainer, TrainerMixin):
                        own = type(trainer)
                        bases = (Trainer,) if own is module.Trainer else (own, Trainer)
                        trainer.__class__ = type(own.__name__, bases, {"__module__": own.__module__})
                        return Trainer.__init__(trainer, model, args, *more, **kwargs)
            original(trainer, model, args, *more, **kwargs)
            if not isinstance(trainer, TrainerMixin) and trainer.train_dataset is not None:
                self.require_on("The script builds a Trainer with a train_dataset")

        module.Trainer.__init__ = init


def _after_import(name: str, patch: Callable[[Any], None]) -> None:
    """Patch a module once the script imports it. Scripts set environment variables first, and may not use it at all."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, patch))


class _Watcher:
    def __init__(self, name: str, patch: Callable[[Any], None]) -> None:
        self._name, self._patch = name, patch

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path[sys.meta_path.index(self) + 1 :])
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                self._patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
