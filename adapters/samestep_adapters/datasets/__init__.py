"""Adapters for Hugging Face `datasets`. The library itself is imported when one of them is first used."""

from typing import Any

from samestep.sources import DataAdapter, Stream


class IterableDatasetAdapter(DataAdapter):
    """Splits a streamed data set into units."""

    classes = ("datasets.iterable_dataset.IterableDataset",)

    def open(self, data: Any) -> Stream:
        from samestep_adapters.datasets.stream import DatasetStream

        return DatasetStream(data)


class SourceConfigAdapter(DataAdapter):
    """Streams an entry of the config's `data`."""

    classes = ("samestep.config.SourceConfig",)

    def open(self, data: Any) -> Stream:
        from samestep_adapters.datasets.loading import open_source

        return open_source(data.path, data.model_extra)


ADAPTERS = (IterableDatasetAdapter(), SourceConfigAdapter())
