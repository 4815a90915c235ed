"""Reads Arrow files, such as those of `save_to_disk`."""

from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa

from samestep.errors import Damaged
from samestep.sources import Piece, Visit
from samestep_adapters.datasets.formats.files import Files
from samestep_adapters.datasets.parts.pieces import counted, cut


class ArrowFiles(Files):
    """Both of Arrow's forms: the stream, and the file with a footer."""

    label = "arrow"

    def infer_schema(self) -> pa.Schema:
        for unit in range(self.units):
            with suppress(Damaged), self.storage.naming_errors(self.name(unit)):
                for table in self._tables(unit):
                    return table.schema
        return pa.schema([])

    def pieces(self, visit: Visit, mark: object, size: int) -> Iterator[Piece]:
        tables = map(self.conformed, self._tables(visit.unit))
        return cut(lambda inner: counted(tables, inner), mark, size, visit.piece_bytes)

    def _tables(self, unit: int) -> Iterator[pa.Table]:
        if self.storage.sizes[unit] == 0:
            return
        with self.storage.open(unit) as file:
            if file.peek(6).startswith(b"ARROW1"):  # type: ignore[attr-defined]
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
            for batch in filter(len, batches):
                batch.validate(full=True)
                yield pa.Table.from_batches([batch])
