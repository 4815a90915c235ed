"""The batches of `evaluate` and `predict`."""

from collections.abc import Iterator, Mapping
from typing import Any

from samestep.accelerate import Announced
from samestep.base import BaseLoader
from samestep.collate import collate
from samestep.config import Config
from samestep.errors import ConfigError
from samestep.keys import key
from samestep.loader import Loader
from samestep.mixing import Mix
from samestep.seeding import borrowed_generators, seed_generators
from samestep.sources import Stream
from samestep.tokenizing import IDS, tokenize


def for_evaluation(config: Config, data: Any) -> tuple[Config, Any]:
    """The options for one pass in the data's own order, and the data, tokenized if it needs the config's tokenizer."""
    if isinstance(data, Mix) or (isinstance(data, BaseLoader) and (data.repeat or not isinstance(data, Loader))):
        raise ConfigError("Evaluation takes a data set, a stream or a samestep.Loader that ends, so no mix or repeat.")
    if isinstance(data, Loader):
        return Config(), data
    if config.tokenizer and not isinstance(data, Stream) and IDS not in (columns := _columns(data)):
        names = [source.text_column for source in (config.data or {}).values()]
        data = tokenize(data, config.tokenizer, column=next((name for name in names if name in columns), "text"))
    kept = config.model_fields_set & {"pack", "num_workers", "pin_memory", "read_retries", "timeout"}
    return Config(shuffle=False, lanes=1, drop_last=False, **{name: getattr(config, name) for name in kept}), data


def _columns(data: Any) -> list[Any]:
    if names := getattr(data, "column_names", None):
        return list(names)
    with borrowed_generators():
        row = next(iter(data), None)
    return list(row) if isinstance(row, Mapping) else []


class Evaluation(Announced):
    """The loader's first pass, however often it is iterated."""

    loader: Loader

    def __init__(self, accelerator: Any, loader: Loader, dataset: Any) -> None:
        super().__init__(accelerator, loader)
        self.dataset, self.batch_size = dataset, loader.micro_batch_size

    def __iter__(self) -> Iterator[Any]:
        loader, own = self.loader, self.loader.collate_fn
        # Several ranks need batches of one shape. One rank can leave the padding out, which keeps it out of the loss.
        alone = loader.topology.size == 1
        if alone:
            loader.collate_fn = list
        try:
            loader.seek(0)
            for batch in super().__iter__():
                if alone:
                    with borrowed_generators():
                        seed_generators(key("evaluation", loader.position))
                        batch = (own or collate)(batch[: loader.real_samples])
                yield batch
        finally:
            loader.close()
            loader.collate_fn = own
