"""The DeepSpeed hook. Importing it does not import DeepSpeed."""

from typing import TYPE_CHECKING, Any

from samestep.imports import lazy_names

if TYPE_CHECKING:
    from samestep.deepspeed.evaluation import evaluate as evaluate

__all__ = ["evaluate", "initialize"]
__getattr__ = lazy_names(__name__, {"evaluate": "evaluation"})


def initialize(*args: Any, **kwargs: Any) -> tuple[Any, Any, Any, Any]:
    """`deepspeed.initialize`, with the plugin on if the config has a `"samestep"` section.

    The results are the engine, the optimizer, the loader and the scheduler. `training_data` may be a data set, a
    stream, a DataLoader or a samestep loader. The engine's checkpoints then carry the loader's state.
    """
    import deepspeed

    from samestep.deepspeed.start import start

    return start(deepspeed.initialize, args, kwargs)
