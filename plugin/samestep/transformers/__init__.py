"""The Trainer hook. transformers is imported when one of these names is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samestep.transformers.trainer import Trainer as Trainer
    from samestep.transformers.trainer import TrainerMixin as TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("samestep.transformers.trainer"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
