"""The Accelerate hook. Importing it does not import Accelerate."""

from typing import TYPE_CHECKING

from samestep.imports import lazy_names

if TYPE_CHECKING:
    from samestep.accelerate.evaluation import evaluate as evaluate
    from samestep.accelerate.tie import prepare as prepare

__all__ = ["evaluate", "prepare"]
__getattr__ = lazy_names(__name__, {"evaluate": "evaluation", "prepare": "tie"})
