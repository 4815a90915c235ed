"""The Trainer hook. transformers is imported when one of these names is first used."""

from typing import TYPE_CHECKING

from samestep.imports import lazy_names

if TYPE_CHECKING:
    from samestep.transformers.trainer import Trainer as Trainer
    from samestep.transformers.trainer import TrainerMixin as TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]
__getattr__ = lazy_names(__name__, dict.fromkeys(__all__, "trainer"))
