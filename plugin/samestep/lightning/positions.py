"""Keeps the batches that Lightning takes without training on them out of a loader's saved position."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samestep.loader.base import BaseLoader


def held_back(loader: "BaseLoader", batches: Iterator[Any]) -> Iterator[Any]:
    """From a loader without a length, Lightning trains on a batch only after it has asked for the next one."""
    state = loader.state_dict()
    for batch in batches:
        position = loader.position
        with _saving(loader, state):
            try:
                loader.is_read_ahead = True
                yield batch
            except GeneratorExit:
                if loader.position == position:  # Lightning has dropped the batch, as at max_steps.
                    loader.load_state_dict(state)
                raise
            finally:
                loader.is_read_ahead = False
        state = loader.state_dict()


@contextmanager
def rewound(loader: "BaseLoader") -> Iterator[None]:
    """Each evaluation starts at the first sample and leaves the loader where it was.

    The sanity check and `limit_val_batches` stop early, and the loader may also be the one that trains.
    """
    state = type(loader).state_dict(loader)  # The true one, also while a batch is held back.
    with _saving(loader, loader.state_dict()):
        try:
            if loader.position:
                loader.seek(0)
            yield
        finally:
            loader.load_state_dict(state)


@contextmanager
def _saving(loader: "BaseLoader", state: dict[str, Any]) -> Iterator[None]:
    """Meanwhile a checkpoint gets `state`, wherever the loader is."""
    outer, vars(loader)["state_dict"] = vars(loader).get("state_dict"), state.copy
    try:
        yield
    finally:
        vars(loader).pop("state_dict", None)
        if outer:
            vars(loader)["state_dict"] = outer
