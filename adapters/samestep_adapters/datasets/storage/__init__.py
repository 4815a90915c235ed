"""Names, measures and opens local and remote files. It fetches no byte that is not asked for."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import IO, Any

from datasets.utils.file_utils import FilesIterable, xopen

from samestep.errors import Damaged, DataError
from samestep.rows.strings import common_start
from samestep.runtime.faults import REMEDIES, Cause, cause_of, is_refused_by_arrow, public, summary
from samestep.runtime.heads import within_head
from samestep.runtime.sharing import side_by_side
from samestep.sources import StoredFile
from samestep_adapters.datasets.storage.clients import client_for, is_on_a_server
from samestep_adapters.datasets.storage.compressed import DECOMPRESSORS, Decompressed
from samestep_adapters.datasets.storage.hub import without_commit
from samestep_adapters.datasets.storage.listing import current_listing
from samestep_adapters.datasets.storage.prefetching import Prefetched
from samestep_adapters.datasets.storage.remote_file import RemoteFile, current_version
from samestep_adapters.datasets.storage.versions import Version, sampled_digest

_SAMPLED_BLOCKS, _FILES_SAMPLED_AT_START = 16, 32
REMOTE_BUFFER_BYTES = 2 << 20
FIRST_REQUEST_BYTES = 384 << 10
"""The first batch waits for every lane's first request, so that is a small one."""
_DECOMPRESSED_BUFFER_BYTES = 64 << 10
_ERROR_TYPES = {Cause.DAMAGE: Damaged, Cause.NO_FILE: DataError, Cause.UNKNOWN: DataError}


def redacted(text: str, secrets: Any) -> str:
    """Text without credentials: those in URLs, and any string inside `secrets`."""
    if isinstance(secrets, dict | list | tuple):
        for secret in secrets.values() if isinstance(secrets, dict) else secrets:
            text = redacted(text, secret)
    elif isinstance(secrets, str) and len(secrets) > 3 and public(secrets) == secrets and "://" not in secrets:
        text = text.replace(secrets, "***")
    return public(text)


def opening_failure(error: Exception, secrets: Any, pins: dict[str, str] | None) -> str:
    """Why a source cannot be opened, and the remedy if one is known. `pins` are the Hub commits of a saved state."""
    text, cause = redacted(summary(error), secrets), cause_of(error)
    if cause in (Cause.TRANSIENT, Cause.NO_HOST, Cause.NO_PERMISSION):
        return f"{text}\n{REMEDIES[cause]}."
    if pins:
        return (
            f"{text}\nThe state was saved with the commits {pins}. If one is gone, set `revise_at` to the "
            "checkpoint's position, to go on with the latest."
        )
    return text


class Storage:
    """A list of files, as fsspec chains whose last link is the stored file."""

    def __init__(self, paths: list[str], config: Any) -> None:
        self.paths, self._config, self._listing = paths, config, current_listing()
        self.prefetched = Prefetched()
        self._local_digests: dict[int, int | None] = {}

    def is_local(self, index: int) -> bool:
        return "://" not in self._stored(index)

    @property
    def is_remote(self) -> bool:
        return bool(self.paths) and (is_on_a_server(self.paths[0]) or is_on_a_server(self.paths[-1]))

    def each[T](self, function: Callable[[int], T], indices: Iterable[int]) -> list[T]:
        """`function` for some of the files, side by side if they are remote."""
        return side_by_side(function, indices) if self.is_remote else list(map(function, indices))

    def is_archive(self, index: int) -> bool:
        return "::" in self.paths[index] and self._compression(index) is None

    def is_plain(self, index: int) -> bool:
        """Whether reading can begin at any byte."""
        return "::" not in self.paths[index] and bool(self.sizes[index])

    def stored_files(self) -> list[StoredFile]:
        paths = (without_commit(self.name(i)) if ":" in path else path for i, path in enumerate(self.paths))
        return [StoredFile(path, str(size), size) for path, size in zip(paths, self.sizes, strict=True)]

    def probe(self, index: int) -> int:
        """For a local file, a digest of blocks from all over it. Reading the file finds that anyway."""
        if not self.is_local(index):
            return 0
        digest = self._local_digests.get(index) or self._local_digest(index, _SAMPLED_BLOCKS)
        return 0 if digest is None else digest % 0xFFFFFF + 1

    def name(self, index: int) -> str:
        return public(self.paths[index] if self.is_archive(index) else self._stored(index))

    def files(self) -> list[tuple[str, str]]:
        """Each file's name below the folder that holds them all, and its size."""
        stored = [self._stored(index) for index in range(len(self.paths))]
        names = [without_commit(public(path)) if "://" in path else path for path in stored]
        start = common_start(names).rfind("/") + 1
        inside = [path.partition("::")[0] + "::" if self.is_archive(i) else "" for i, path in enumerate(self.paths)]
        return [(part + name[start:], str(size)) for part, name, size in zip(inside, names, self.sizes, strict=True)]

    @cached_property
    def sizes(self) -> list[int | None]:
        """Bytes as stored. None for a file that is gone, which fails when it is read."""
        return [version.size for version in self._versions]

    @property
    def total_bytes(self) -> int:
        return sum(filter(None, self.sizes))

    @cached_property
    def _versions(self) -> list[Version]:
        stored = [self._stored(index) for index in range(len(self.paths))]
        versions = {path: Version.of_local(path) for path in stored if "://" not in path}
        if urls := [path for path in stored if "://" in path]:
            with self.naming_errors(public(urls[0]).rpartition("/")[0]):
                versions.update(zip(urls, self._listing.versions(urls, self._config), strict=True))
        for index in range(0, len(stored), len(stored) // _FILES_SAMPLED_AT_START + 1):
            if self.is_local(index):
                self._local_digests[index] = self._local_digest(index, _SAMPLED_BLOCKS)
        return [versions[path] for path in stored]

    def content_digest(self, index: int) -> int | None:
        """Tells a file from another one of its size, at the cost of one small read. None if it cannot be read."""
        if self.is_local(index):
            return self._local_digest(index, 1)
        if not (size := self.sizes[index]):
            return None
        with self.naming_errors(self.name(index)), self._open_stored(index, 0) as file:
            return sampled_digest(file, size, 1)

    def members(self, index: int) -> list[str]:
        """The files inside an archive."""
        return list(FilesIterable.from_urlpaths(self.paths[index], self._config))

    @contextmanager
    def open(self, index: int, member: str | None = None, buffer_bytes: int | None = None) -> Iterator[IO[bytes]]:
        """A file's content, decompressed. A remote one is fetched `buffer_bytes` at a time; 0 gives a `RemoteFile`."""
        file: Any
        if self.is_archive(index):
            file = xopen(member or self.paths[index], "rb", download_config=self._config)
        elif compression := self._compression(index):
            content = Decompressed(lambda: within_head(self._open_stored(index, buffer_bytes or None)), compression)
            file = io.BufferedReader(content, _DECOMPRESSED_BUFFER_BYTES)
        else:
            file = self._open_stored(index, buffer_bytes)
            file = file if buffer_bytes == 0 else within_head(file)
        with file:
            yield file if hasattr(file, "peek") or buffer_bytes == 0 else io.BufferedReader(file)

    def open_until(self, index: int, stop: int | None) -> Any:
        """A plain file, of which little is needed past a byte."""
        file = self._open_stored(index, None)
        if isinstance(getattr(file, "raw", None), RemoteFile):
            file.raw.wanted_until, file.raw.next_request_bytes = stop or file.raw.size, FIRST_REQUEST_BYTES
        return file

    @contextmanager
    def naming_errors(self, name: str) -> Iterator[None]:
        """Name the file in any error. A fault of the file is a DataError, and one of the storage or host an OSError."""
        try:
            yield
        except Exception as error:
            text = str(error) if isinstance(error, DataError) else summary(error)
            message = f"{name}: {redacted(text, [self._config.token, self._config.storage_options])}"
            kind = _ERROR_TYPES.get(cause_of(error), OSError)
            kind = Damaged if kind is DataError and is_refused_by_arrow(error) else kind
            # The original may show credentials. It stays the hidden context, where `cause_of` finds it.
            raise kind(message) from None

    def unchanged[T](self, index: int, items: Iterable[T]) -> Iterator[T]:
        """What is read from a file, as long as that is the file that the run started with."""
        check = partial(self._check_unchanged, index)
        try:
            for number, item in enumerate(items):
                check(ask_server=number == 0)
                yield item
        except Exception:
            check(ask_server=True)  # Parts of two versions can look like damage.
            raise
        check(ask_server=True)

    def _check_unchanged(self, index: int, ask_server: bool) -> None:
        version, stored = self._versions[index], self._stored(index)
        if self.is_local(index):
            self._check_local(index)
        # A `RemoteFile` checks every answer itself. Zip files, and files of unknown size, are read without one.
        elif ask_server and version.tags and (self.is_archive(index) or version.size is None):
            version.require(current_version(*client_for(stored, self._config)))

    def _check_local(self, index: int) -> None:
        """A new time alone, as `touch` gives, is no change. Without an earlier digest nothing was read here yet."""
        before, now = self._versions[index], Version.of_local(self._stored(index))
        if now != before or index not in self._local_digests:
            digest = self._local_digest(index, _SAMPLED_BLOCKS)
            if (
                digest is not None
                and now.size == before.size
                and self._local_digests.setdefault(index, digest) == digest
            ):
                self._versions[index] = now
        self._versions[index].require(now)

    def _local_digest(self, index: int, blocks: int) -> int | None:
        with suppress(OSError), io.FileIO(self._stored(index)) as file:  # Reading the file will report the error.
            return sampled_digest(file, size, blocks) if (size := os.fstat(file.fileno()).st_size) else None
        return None

    def _stored(self, index: int) -> str:
        return self.paths[index].rpartition("::")[2]

    def _compression(self, index: int) -> str | None:
        path = self.paths[index]
        return protocol if path.count("::") == 1 and (protocol := path.partition("://")[0]) in DECOMPRESSORS else None

    def _open_stored(self, index: int, buffer_bytes: int | None) -> Any:
        if self.is_local(index):
            return open(self._stored(index), "rb")  # noqa: PTH123
        if self.sizes[index] is None:
            system, path = client_for(self._stored(index), self._config)
            return system.open(path, "rb")
        file = RemoteFile(
            self._stored(index), self._config, self._versions[index], self._listing.whole_files, self.prefetched
        )
        return file if buffer_bytes == 0 else io.BufferedReader(file, buffer_bytes or REMOTE_BUFFER_BYTES)
