"""Puts back the batches that a script takes without training on them: to peek at the data, or to evaluate.

DeepSpeed's own loader starts again at every `for`, so scripts do both. If that moved the loader, the data would depend
on whether a restart came before such a look or after it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from samestep.loader.base import BaseLoader


class _Look(NamedTuple):
    """An iterator, with the loader's state and the count of batches before its first untrained batch."""

    reader: object
    state: dict[str, Any]
    batches: int


class Looks:
    """A loader's `around`, which notices looks. Its public attributes count from the last optimizer step."""

    batches: int
    """Handed out and not put back."""
    put_back: bool
    """True if any batch was put back."""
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
            # A whole loop is not put back, so that a script that only lists batches gets from one epoch to the next.
            self.lost_epoch |= self._peek is not None and self.batches > self._peek.batches
            self.keep()

    @property
    def listing(self) -> bool:
        """Whether the script has taken several batches, and not for an evaluation."""
        return self.batches > 1 and not self._evaluation

    def stepped(self, loader: BaseLoader) -> None:
        """Call it after `engine.step()`. If a training batch was taken before the open evaluation, undo the latter."""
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
            # An earlier batch is not put back, because the training loop may be about to train on it.
            self._evaluation = _Look(reader, loader.state_dict(), self.batches)
        elif not self._peek or self._peek.reader is not reader:
            # Put back only the first peek. A script may call next(iter(loader)) until it finds a batch that it likes.
            if self._peek and not self._peeked:
                self._undo(loader, self._peek)
                self._peeked = True
            self._peek = _Look(reader, loader.state_dict(), self.batches)

    def _undo(self, loader: BaseLoader, look: _Look) -> None:
        type(loader).load_state_dict(loader, look.state)  # The hook's wrapper would take this for a restart.
        self.batches, self.put_back, self._evaluation = look.batches, True, None
