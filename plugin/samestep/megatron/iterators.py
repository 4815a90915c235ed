"""The iterators that Megatron pulls its micro-batches from."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from samestep.errors import DataError, StateError
from samestep.loader.base import BaseLoader
from samestep.megatron.run import Run


class BatchIterator:
    """A loader's batches in Megatron's form. Nothing is read until Megatron asks, as some stages never do."""

    def __init__(self, loader: BaseLoader, convert: Callable[[Any], Any] | None) -> None:
        self.loader, self.convert = loader, convert
        self._batches = iter(loader)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            raise DataError(
                f"The data ended after {self.loader.position} samples, but Megatron asks for more. Remove "
                '"repeat": false from the config, or train for fewer iterations.'
            ) from None
        return self.convert(batch) if self.convert else batch


class TrainIterator(BatchIterator):
    """Follows Megatron's steps, and checks at each that both have counted the same samples."""

    def __init__(self, loader: BaseLoader, convert: Callable[[Any], Any] | None, run: Run, *, saves: bool) -> None:
        super().__init__(loader, convert)
        self._run, self._saves = run, saves
        self._offset = run.counters.consumed_train_samples - loader.position
        self._left_in_step = 0
        self._step_start: tuple[int, dict[str, Any]] | None = None
        self.loss_mask: Any = None
        """That of the latest batch."""

    def __next__(self) -> Any:
        if not self._left_in_step:
            self._start_step()
        self._left_in_step -= 1
        batch = super().__next__()
        self.loss_mask = batch.get("loss_mask") if isinstance(batch, Mapping) else None
        return batch

    def state_dict(self) -> dict[str, Any]:
        """The loader's state at the sample that Megatron has counted up to."""
        # The rerun state machine saves after a step has read its batches, and before that step is counted.
        if self._step_start and self._step_start[0] == self._run.counters.consumed_train_samples:
            return self._step_start[1]
        self._check_count()
        return self.loader.state_dict()

    def _start_step(self) -> None:
        # A middle stage may read only in --iterations-to-skip, whose batches are thrown away.
        if not self._run.on_middle_stage:
            self._check_count()
        if self._saves and self._run.may_rerun:
            self._step_start = (self._offset + self.loader.position, self.loader.state_dict())
        self._left_in_step = self._run.micro_batches
        if self._left_in_step != self.loader.grad_accum_steps:
            self.loader.configure(grad_accum_steps=self._left_in_step)

    def _check_count(self) -> None:
        counted, handed_out = self._run.counters.consumed_train_samples, self._offset + self.loader.position
        if counted != handed_out:
            raise StateError(
                f"Megatron has counted {counted} training samples, but the loader has handed out {handed_out}, so a "
                "resume would go on at the wrong sample. Take exactly one batch per micro-batch from the iterator, "
                "and give each virtual stage a loader of its own."
            )
