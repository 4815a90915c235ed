"""What the readers of Parquet, JSON, CSV and text files share."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
from datasets import Features

from samestep.checks import suggest
from samestep.errors import ConfigError
from samestep.sources import Piece, StoredFile, Visit
from samestep_adapters.datasets.formats.schemas import cast, conform, features_of
from samestep_adapters.datasets.parts import Format1, Part
from samestep_adapters.datasets.parts.traces import numbered
from samestep_adapters.datasets.storage import Storage

CHUNK_BYTES = 256 << 10
_ROW_OPTIONS = ("comment", "field", "header", "keep_linebreaks", "names", "sample_by", "skip_blank_lines", "skiprows")


class Files(Part):
    """Files of one format. Their tables have the declared columns, or else at least those found in a sample."""

    storage: Storage

    def __init__(
        self, storage: Storage, builder: Any, features: Any, columns: list[str] | None, format_1: Format1 | None = None
    ) -> None:
        self.storage, self.config, self.columns = storage, builder.config, columns
        self.format_1, self.given_options = format_1, set(builder.config_kwargs)
        self.has_format_1_values = format_1 is Format1.ROWS_AND_VALUES
        self.units = len(storage.sizes)
        # Each rank's disk may hold other rows under the same names and sizes, so the ranks compare their first rows.
        self.may_split_by_rank = storage.is_local(0)
        self.declared = builder.config.features is not None
        self.features = features or features_of(self.infer_schema())
        if columns and self.features:
            if unknown := [name for name in columns if name not in self.features]:
                raise ConfigError(
                    f"There is no column {unknown[0]!r} in {storage.name(0)}. {suggest(unknown[0], self.features)}"
                )
            self.features = Features({name: self.features[name] for name in columns})
        self.schema = self.features.arrow_schema

    @abstractmethod
    def infer_schema(self) -> pa.Schema: ...

    @abstractmethod
    def pieces(self, visit: Visit, mark: Any, size: int) -> Iterator[Piece]:
        """The stored rows, in pieces of `size` or fewer."""

    def read(self, visit: Visit, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        with self.storage.naming_errors(self.name(visit.unit)), self.storage.prefetched.used(visit[:3]):
            pieces = numbered(lambda inner: self.pieces(visit, inner, size), visit, mark)
            yield from self.storage.unchanged(visit.unit, map(self.finished, pieces))

    def finished(self, piece: Piece) -> Piece:
        """Stored rows as the stream gives them."""
        return piece

    def row_options(self) -> str:
        """The options that decide which rows a file holds."""
        given = ((name, getattr(self.config, name, None)) for name in _ROW_OPTIONS if name in self.given_options)
        return ", ".join(f"{name}={value!r}" for name, value in given if value is not None and not callable(value))

    def leaves(self) -> list[Part]:
        return [self]

    # The rest is for `DatasetLayout`.

    def stored_files(self) -> list[StoredFile]:
        return self.storage.stored_files()

    def prefetch(self, visit: Visit, if_empty: Callable[[], object]) -> None:
        if self.storage.is_remote and not self.storage.is_archive(visit.unit):
            self.storage.prefetched.start(visit[:3], lambda: next(self.pieces(visit, None, 1), None) or if_empty())

    def is_divisible(self, unit: int) -> bool:
        return False

    def borders(self, unit: int) -> Sequence[int]:
        return ()

    def open_bytes(self) -> int:
        return 0

    def rows_before(self, visit: Visit) -> int | None:
        """How many rows of the file lie before a visit's, if that is not too costly to find."""
        return 0

    def format_1_units(self) -> list[Visit] | None:
        return None

    def conformed(self, table: pa.Table) -> pa.Table:
        """A file's table in the stream's schema."""
        return cast(table, self.schema) if self.declared else conform(table, self.schema, keep_others=not self.columns)

    def name(self, unit: int) -> str:
        return self.storage.name(unit)
