"""Walks a WebDataset shard. `tarfile` alone takes a damaged header, or a cut between members, for the archive's end."""

import tarfile
from collections.abc import Iterator
from typing import IO, Any, Self

from datasets.utils.file_utils import ArchiveIterable

from samestep.errors import Damaged
from samestep_adapters.datasets.storage import Storage

_REQUEST_BYTES = 8 << 20


class _CheckedHeader(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            # At the start `tarfile` reports the error itself.
            if type(error).__name__ == "EOFHeaderError" or not archive.offset:
                raise
            raise Damaged(f"The archive breaks off at byte {archive.offset}, without its end mark: {error}.") from None


def tar_members(storage: Storage, index: int) -> Iterator[tuple[str, IO[bytes] | None]]:
    """The name and content of each file that is not hidden, as `datasets` gives them."""
    file: Any
    with storage.open(index, buffer_bytes=_REQUEST_BYTES) as file:
        if file.peek(4).startswith(b"PK\x03\x04"):
            yield from ArchiveIterable.from_buf(file)
            return
        archive: Any
        with tarfile.open(fileobj=file, mode="r|*", tarinfo=_CheckedHeader) as archive:
            while member := archive.next():
                if member.isreg() and not member.name.rpartition("/")[2].startswith((".", "__")):
                    yield member.name, archive.extractfile(member)
                archive.members.clear()  # It would keep every header in memory.
