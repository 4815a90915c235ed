"""Adapters for Hugging Face `datasets`. The library itself is imported when one of them is first used."""

from importlib.util import find_spec
from typing import Any

from samestep.errors import ConfigError, DataError
from samestep.releases import require_releases
from samestep.rows.filters import Filters
from samestep.sources import DataAdapter, Stream


class IterableDatasetAdapter(DataAdapter):
    """Splits a streamed data set into units."""

    classes = ("datasets.iterable_dataset.IterableDataset", "datasets.dataset_dict.IterableDatasetDict")

    def open(self, data: Any) -> Stream:
        if isinstance(data, dict):
            raise ConfigError(f"The data holds the splits {list(data)}. Pass one, with load_dataset(..., split=...).")
        require_releases("datasets")
        from samestep_adapters.datasets.storage.hub import Commits
        from samestep_adapters.datasets.stream import Selection, open_stream

        try:
            return open_stream(lambda: Selection(data), Commits())
        except OSError as error:
            raise DataError(f"Cannot open the data set's files: {error}") from None


class SourceConfigAdapter(DataAdapter):
    """Streams an entry of the config's `data`."""

    classes = ("samestep.config.source.SourceConfig",)

    def open(self, data: Any) -> Stream:
        if find_spec("datasets") is None:
            raise ConfigError("The config's \"data\" needs samestep's `datasets` extra. Install it.")
        require_releases("datasets")
        arguments = dict(data.model_extra)
        filters = Filters(written) if (written := arguments.pop("filters", None)) else None
        if data.path == "tokens":
            from samestep_adapters.datasets.tokens.stream import open_token_files

            return open_token_files(arguments | {"vocab_size": data.vocab_size}, filters)
        from samestep_adapters.datasets.loading import open_source

        return open_source(data.path, arguments, filters)


ADAPTERS = (IterableDatasetAdapter(), SourceConfigAdapter())
