"""`datasets.Dataset`: rows straight from its Arrow table where nothing has to be decoded or transformed."""

from typing import Any

import pyarrow as pa

from samestep.order.arrays import Ints
from samestep.sources import DataAdapter, Indexed
from samestep.sources.plain import MapStyle, sampled_identity
from samestep.sources.tables import TableRows


class DatasetAdapter(DataAdapter):
    classes = ("datasets.arrow_dataset.Dataset",)

    def open(self, data: Any) -> Indexed:
        return _ArrowRows(data) if _is_plain(data) else _FormattedRows(data)


ADAPTERS = (DatasetAdapter(),)


class _ArrowRows(TableRows):
    def __init__(self, dataset: Any) -> None:
        from datasets.formatting import get_formatter

        form, table = dataset.format, dataset.data.table
        table = table.select([name for name in table.column_names if name in form["columns"]])
        super().__init__(table, _selection(dataset), narrow_floats=form["type"] in ("torch", "numpy"))
        self._formatter = get_formatter(form["type"], features=dataset.features)

    def to_rows(self, table: pa.Table) -> list[Any]:
        batch = self._formatter.format_batch(table)
        columns = {name: batch[name] for name in batch}
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


class _FormattedRows(MapStyle):
    """Rows through the data set's own `__getitems__`. It is recognised by its table, without running a transform."""

    recognises_itself = True

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._raw = TableRows(dataset.data.table, _selection(dataset))

    def identity(self) -> dict[str, Any]:
        return sampled_identity(self._raw)

    def matches(self, identity: dict[str, Any]) -> bool:
        return identity == self.identity()

    def head(self, length: int) -> Indexed:
        return self._raw.head(length)


def _is_plain(dataset: Any) -> bool:
    from datasets import Dataset
    from datasets.features.features import require_decoding

    form = dataset.format
    return (
        type(dataset) is Dataset
        and form["type"] in (None, "torch", "numpy")
        and not (form["format_kwargs"] or form["output_all_columns"])
        and not any(require_decoding(feature) for feature in dataset.features.values())
        and not any(isinstance(field.type, pa.BaseExtensionType) for field in dataset.data.schema)
    )


def _selection(dataset: Any) -> Ints | None:
    from samestep_adapters.datasets.internals import selection_of

    return selection_of(dataset)
