"""Lightning reads one batch ahead of a loader that has no length. This keeps that batch out of the saved position."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samestep.loader.base import BaseLoader

_FETCHERS = ("lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers")


def follow_read_ahead(loader: "BaseLoader", batches: Iterator[Any]) -> Iterator[Any]:
    """`batches`, wrapped if it is Lightning's fetcher that asks for them. Lightning has no hook for a loader."""
    classes = tuple(sys.modules[name]._PrefetchDataFetcher for name in _FETCHERS if name in sys.modules)
    frame: FrameType | None = sys._getframe(1) if classes else None
    while frame is not None:
        if frame.f_globals.get("__name__") in _FETCHERS and isinstance(frame.f_locals.get("self"), classes):
            return _held_back(loader, batches, frame.f_locals["self"])
        frame = frame.f_back
    return batches


def _held_back(loader: "BaseLoader", batches: Iterator[Any], fetcher: Any) -> Iterator[Any]:
    if fetcher.length is not None:
        yield from batches
        return
    # Lightning trains on a batch only after it has asked for the next one.
    state = loader.state_dict()
    for batch in batches:
        vars(loader)["state_dict"], position = state.copy, loader.position
        try:
            yield batch
        except GeneratorExit:
            if loader.position == position:  # Lightning has dropped the batch, as at max_steps.
                loader.load_state_dict(state)
            raise
        finally:
            vars(loader).pop("state_dict", None)
        state = loader.state_dict()
