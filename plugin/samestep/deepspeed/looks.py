"""Puts back the batches that a script only looks at.

DeepSpeed's own loader starts again at every `for`, so scripts peek at it and evaluate on it. If that moved the loader,
the data would depend on whether a restart came before the look or after it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from samestep.loader.base import BaseLoader


class _Look(NamedTuple):
    """Where an iterator began to hand out batches that no `engine.step()` has followed."""

    reader: object
    state: dict[str, Any]
    batches: int


class Looks:
    """A loader's `around`. Its public attributes count from the last optimizer step."""

    batches: int
    """Handed out and not put back."""
    put_back: bool
    lost_epoch: bool
    """True if a loop ran to its end, and neither trained nor evaluated."""

    def __init__(self) -> None:
        self._reader: object = None
        self.reset()

    def __call__(self, loader: BaseLoader, batches: Iterator[Any]) -> Iterator[Any]:
        reader = object()
        while True:
            if self._reader is not reader:
                self._switch(loader, reader)
            try:
                batch = next(batches)
            except StopIteration:
                break
            self.batches += 1
            yield batch
        if self._evaluation:
            self._undo(loader, self._evaluation)
        else:
            # The loop keeps its effect, so a script that only lists batches goes from epoch to epoch.
            self.lost_epoch |= self._peek is not None and self.batches > self._peek.batches
            self.keep()

    @property
    def listing(self) -> bool:
        """Whether more batches are out than one in hand, and not for an evaluation."""
        return self.batches > 1 and not self._evaluation

    def stepped(self, loader: BaseLoader) -> None:
        """The engine has trained: on the batch that was in hand before an evaluation, or else on that loop's own."""
        if self._evaluation and self._evaluation.batches > self._settled:
            self._undo(loader, self._evaluation)
        self.keep()

    def keep(self) -> None:
        """The batches taken so far will not be put back."""
        self._peek: _Look | None = None
        self._evaluation: _Look | None = None
        self._peeked, self._settled = False, self.batches

    def reset(self) -> None:
        self.batches, self.put_back, self.lost_epoch = 0, False, False
        self.keep()

    def _switch(self, loader: BaseLoader, reader: object) -> None:
        self._reader = reader
        if self._evaluation:
            self._undo(loader, self._evaluation)
        if not torch.is_grad_enabled():
            # An earlier look stays open: it may be the batch that the training loop has in hand.
            self._evaluation = _Look(reader, loader.state_dict(), self.batches)
        elif not self._peek or self._peek.reader is not reader:
            # Only once in a row, or a script that calls next(iter(loader)) until it likes a batch would never end.
            if self._peek and not self._peeked:
                self._undo(loader, self._peek)
                self._peeked = True
            self._peek = _Look(reader, loader.state_dict(), self.batches)

    def _undo(self, loader: BaseLoader, look: _Look) -> None:
        type(loader).load_state_dict(loader, look.state)  # Past the hook's wrapper, for which a load is a restart.
        self.batches, self.put_back, self._evaluation = look.batches, True, None
