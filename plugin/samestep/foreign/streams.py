"""A DataLoader over a stream that samestep splits: a `Loader` with the DataLoader's settings."""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import Any, cast

from samestep.checks import whole_number
from samestep.errors import ConfigError
from samestep.foreign.adapters import LoaderParts, SamplerInfo, check_micro_batch_size, size_not_found
from samestep.foreign.dealing import rank_batch_size
from samestep.foreign.worker_stream import WorkerStream
from samestep.loader.base import BaseLoader
from samestep.loader.loader import Loader
from samestep.protocols import BatchLayout
from samestep.rows.nested import join
from samestep.runtime.topology import Topology
from samestep.sources import Stream
from samestep.sources.iterables import IterableStream
from samestep.sources.opening import open_data


def stream_loader(parts: LoaderParts, info: SamplerInfo, lanes: int | None, **options: Any) -> BaseLoader:
    """The loader for a stream. `options` are `Loader`'s."""
    source = open_data(parts.dataset)
    if isinstance(source, IterableStream):
        source = WorkerStream(parts, (info.batch_size or 1) if parts.batched else 1)
    num_workers = 0 if isinstance(source, WorkerStream) else parts.num_workers
    shuffle = isinstance(source, Stream) and source.shuffled
    if lanes is not None or not shuffle:
        options["lanes"] = 1 if lanes is None else lanes  # One lane keeps the stream's own order.
    options.update(
        shuffle=shuffle, drop_last=bool(info.drop_last), num_workers=num_workers, pin_memory=parts.pin_memory
    )
    if parts.batched:
        return _OfRows(source, parts, info, **options)
    if parts.split_batches:
        raise ConfigError("split_batches=True cannot cut the batches that a stream has made itself. Leave it out.")
    loader = _StreamLoader(source, 1, collate_fn=partial(_convert_one, parts.collate_fn), **options)
    loader._settings.applies_masks = False
    return _OfBatches(loader, parts.dataset, info.batch_size)


class _StreamLoader(Loader):
    def close(self) -> None:
        super().close()
        for source in self.plan():
            if isinstance(source.stream, WorkerStream):
                source.stream.stop_workers()


class _OfRows(_StreamLoader):
    """Keeps to the DataLoader's batch size."""

    def __init__(self, source: Any, parts: LoaderParts, info: SamplerInfo, **options: Any) -> None:
        super().__init__(source, 1, collate_fn=parts.collate_fn, **options)
        self._settings.applies_masks = False
        self._parts, self._declared_size = parts, info.batch_size
        self.configure()

    def configure(
        self,
        *,
        micro_batch_size: int | None = None,
        grad_accum_steps: int | None = None,
        topology: Topology | None = None,
    ) -> None:
        own = rank_batch_size(self._declared_size, (topology or self.topology).size, self._parts.split_batches)
        check_micro_batch_size(micro_batch_size, own, self._parts.dataset)
        super().configure(micro_batch_size=own, grad_accum_steps=grad_accum_steps, topology=topology)


class _OfBatches(BaseLoader):
    """For `batch_size=None`: what the inner loader takes for one sample is a batch, of a declared size or of none."""

    def __init__(self, inner: Loader, stream: Any, batch_size: int | None) -> None:
        super().__init__(inner.topology, inner.grad_accum_steps, inner.timeout)
        self._inner, self._stream, self._batch_size = inner, stream, batch_size
        self.repeat = inner.repeat

    @property
    def drop_last(self) -> bool:
        return self._inner.drop_last

    def batch_layout(self) -> BatchLayout:
        return BatchLayout(self._size("total_batch_size"), self.topology.size)

    def __len__(self) -> int:
        self.length_was_asked = True
        return len(self._inner)

    def state_dict(self) -> dict[str, Any]:
        inner = self._inner
        own, inner._before = inner._before, self._before or inner._before
        try:
            return inner.state_dict()
        finally:
            inner._before = own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._inner.load_state_dict(state)
        self._start_anew()

    def seek(self, position: int) -> None:
        batches, rest = divmod(whole_number("position", position, 0), self._size("seek()"))
        if rest:
            raise ConfigError(
                f"Cannot seek to {position}, which is inside a batch. Seek to a multiple of {self._batch_size}."
            )
        self._inner.repeat = self.repeat
        self._inner.seek(batches)
        self._start_anew()

    def configure(
        self,
        *,
        micro_batch_size: int | None = None,
        grad_accum_steps: int | None = None,
        topology: Topology | None = None,
    ) -> None:
        check_micro_batch_size(micro_batch_size, self._batch_size, self._stream)
        self._inner.configure(grad_accum_steps=grad_accum_steps, topology=topology)
        if self._inner.topology != self.topology:
            self.topology, self._exchange = self._inner.topology, None
        self.grad_accum_steps = self._inner.grad_accum_steps

    def gather(self, values: Any) -> Any:
        real_ranks = self._inner.real_samples
        is_padding = real_ranks is not None and self.topology.rank >= real_ranks
        return super().gather(join([values], values, 0) if is_padding else values)

    def close(self) -> None:
        super().close()
        self._inner.close()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._follow()

    @property
    def _lookout_channel(self) -> None:
        return None  # The inner loader has a lookout.

    def _counters(self) -> Any:
        return self._inner._counters()

    def _roll_back(self, counters: Any) -> None:
        self._inner._interrupt()
        self._inner._roll_back(counters)
        self._follow()

    def _batches(self) -> Generator[Any, None, None]:
        self._inner.repeat = self.repeat
        try:
            with closing(cast(Generator[Any, None, None], iter(self._inner))) as batches:
                for batch in batches:
                    self._follow()
                    yield batch
        finally:
            self._follow()

    def _start_anew(self) -> None:
        self._interrupt()
        self._follow()

    def _follow(self) -> None:
        inner, size = self._inner, self._batch_size
        self.position, self.epoch, self.ends_epoch = inner.position * (size or 1), inner.epoch, inner.ends_epoch
        self.real_samples = inner.real_samples * size if size and inner.real_samples is not None else None

    def _size(self, needed_by: str) -> int:
        if self._batch_size is None:
            raise size_not_found(self._stream, needed_by)
        return self._batch_size


def _convert_one(convert: Callable[[Any], Any], rows: list[Any]) -> Any:
    return convert(rows[0])
