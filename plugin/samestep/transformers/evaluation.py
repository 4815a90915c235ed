"""The batches of `evaluate` and `predict`."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

from samestep.config.build import tokenized
from samestep.config.model import Config
from samestep.errors import ConfigError
from samestep.hooks.accelerator.gathering import announce, mend_gathering
from samestep.hooks.validation import rows_of
from samestep.loader.base import BaseLoader
from samestep.order.weights import Mix
from samestep.runtime.seeding import borrowing_call
from samestep.sources import Stream
from samestep.transforms.text import IDS


def for_evaluation(config: Config, data: Any) -> tuple[Config, Any]:
    """The options for one pass in the data's own order, and the data, tokenized if it needs the config's tokenizer."""
    if isinstance(data, Mix) or (isinstance(data, BaseLoader) and not data.collates_rows):
        raise ConfigError("Evaluation takes a data set, a stream or a samestep.Loader that ends, so no mix or sampler.")
    if isinstance(data, BaseLoader):
        return Config(), data
    if config.tokenizer and not isinstance(data, Stream) and IDS not in (columns := _columns(data)):
        entries = [each for each in (config.data or {}).values() if each.text_column in (None, *columns)]
        data = tokenized(config, data, max(entries, key=lambda each: bool(each.text_column), default=None))
    kept = config.model_fields_set & {"pack", "balance", "num_workers", "pin_memory", "read_retries", "timeout"}
    return Config(shuffle=False, lanes=1, drop_last=False, **{name: getattr(config, name) for name in kept}), data


def _columns(data: Any) -> list[Any]:
    if names := getattr(data, "column_names", None):
        return list(names)
    row = borrowing_call(lambda: next(iter(data), None))
    return list(row) if isinstance(row, Mapping) else []


class Evaluation:
    """The loader's first pass, however often it is iterated, in the batches that one rank would make of it.

    A model's loss is a mean over its batch, so no batch mixes rows with padding. Ranks must still run equally many
    batches of one size. So the rows after the last whole batch come alone, to all ranks, and are counted once.
    """

    def __init__(self, accelerator: Any, loader: BaseLoader, dataset: Any) -> None:
        if loader.repeat or loader.drop_last:
            raise ConfigError("Evaluation needs a loader that ends with its last row: drop_last=False and no repeat.")
        mend_gathering(accelerator)
        self._accelerator, self.loader, self.dataset = accelerator, loader, dataset
        self.batch_size = loader.batch_layout().batch_size
        self.counted_samples = 0
        """Those of the latest batch on this rank, or 0 if another rank counts it or it is padding."""

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if self.loader.samples_per_pass is None:
            raise TypeError("Streamed or packed data has no known length.")
        whole, rest = divmod(self.loader.samples_per_pass, self.batch_size)
        return -(-whole // self.loader.topology.size) + bool(rest)

    def __iter__(self) -> Iterator[Any]:
        loader, size, rank = self.loader, self.batch_size, self.loader.topology.rank
        with closing(loader), rows_of(loader) as collated, announce(self._accelerator, loader) as latest:
            loader.seek(0)
            start = 0
            for rows in loader:
                whole, rest = divmod(loader.position - start, size)
                if whole:
                    latest.end_of_dataloader = loader.ends_epoch and not rest
                    latest.real_samples = whole * size if whole < loader.topology.size else None
                    self.counted_samples = size if rank < whole else 0
                    yield collated(rows, start + rank * size)
                if rest:
                    rows = loader.exchange.all_gather(rows[:rest] if rank == whole else None)[whole]
                    latest.end_of_dataloader, latest.real_samples = loader.ends_epoch, rest
                    self.counted_samples = rest if rank == whole else 0
                    yield collated(rows, start + whole * size)
                start = loader.position
