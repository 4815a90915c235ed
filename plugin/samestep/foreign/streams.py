"""A DataLoader over a stream that samestep splits: a `Loader` with the DataLoader's settings."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import default_collate, default_convert

from samestep.checks import whole_number
from samestep.errors import ConfigError
from samestep.foreign.adapters import LoaderParts, SamplerInfo, check_micro_batch_size, size_not_found
from samestep.foreign.dealing import rank_batch_size
from samestep.foreign.worker_stream import WorkerStream
from samestep.loader.base import BaseLoader
from samestep.loader.loader import Loader
from samestep.order.steps import deal_with_short_tail
from samestep.protocols import BatchLayout
from samestep.runtime.topology import Topology
from samestep.sources import Stream
from samestep.sources.iterables import IterableStream
from samestep.sources.opening import open_data


class PreparedStream(Loader):
    """With `batch_size=None` the stream makes the batches. What `Loader` counts as one sample is then a whole batch."""

    def __init__(self, parts: LoaderParts, info: SamplerInfo, **options: Any) -> None:
        if parts.split_batches and not parts.batched:
            raise ConfigError("split_batches=True cannot cut the batches that a stream has made itself. Leave it out.")
        source = open_data(parts.dataset)
        if isinstance(source, IterableStream):
            source = WorkerStream(parts, parts.rows_per_batch(info))
        shuffle = isinstance(source, Stream) and source.shuffled
        if not shuffle:
            options.setdefault("lanes", 1)  # One lane keeps the stream's own order.
        super().__init__(
            source,
            1,
            collate_fn=parts.collate_fn if parts.batched else partial(_convert_one, parts.collate_fn),
            shuffle=shuffle,
            drop_last=bool(info.drop_last),
            num_workers=0 if isinstance(source, WorkerStream) else parts.num_workers,
            pin_memory=parts.pin_memory,
            **options,
        )
        self.change_settings(applies_masks=False, deal=deal_with_short_tail)
        # torch's own functions would take less time on ready rows than sending those to a worker does.
        if not (isinstance(source, WorkerStream) and parts.collate_fn in (default_collate, default_convert)):
            self._finishing_workers = parts.num_workers
        self.collates_rows = parts.batched
        self._parts, self._batch_size = parts, info.batch_size
        self._samples_per_row = 1 if parts.batched else info.batch_size
        self.configure()

    @property
    def position(self) -> int:
        return super().position * (self._samples_per_row or 1)

    @property
    def real_samples(self) -> int | None:
        rows = super().real_samples
        return None if rows is None or not self._samples_per_row else rows * self._samples_per_row

    def batch_layout(self) -> BatchLayout:
        return BatchLayout(self.micro_batch_size * self._row_size("total_batch_size"), self.topology.size)

    def seek(self, position: int) -> None:
        rows, rest = divmod(whole_number("position", position, 0), self._row_size("seek()"))
        if rest:
            raise ConfigError(
                f"Cannot seek to {position}, which is inside a batch. Seek to a multiple of {self._batch_size}."
            )
        super().seek(rows)

    def gather(self, values: Any) -> Any:
        return super().gather(values) if self._parts.batched else BaseLoader.gather(self, values)

    def close(self) -> None:
        super().close()
        for stream in self._feed.open_streams():
            if isinstance(stream, WorkerStream):
                stream.stop_workers()

    def _real_entries(self) -> int | None:
        real = super()._real_entries()
        return real if self._parts.batched or real == 0 else None

    def _resize(self, micro_batch_size: int | None, grad_accum_steps: int, topology: Topology) -> None:
        own = rank_batch_size(self._batch_size, topology.size, self._parts.split_batches)
        check_micro_batch_size(micro_batch_size, own, self._parts.dataset)
        super()._resize(own if self._parts.batched else 1, grad_accum_steps, topology)

    def _row_size(self, needed_by: str) -> int:
        if self._samples_per_row is None:
            raise size_not_found(self._parts.dataset, needed_by)
        return self._samples_per_row


def _convert_one(convert: Callable[[Any], Any], rows: list[Any]) -> Any:
    return convert(rows[0])
