"""Names, measures and opens local and remote files. It fetches no byte that is not asked for."""

import bz2
import collections
import gzip
import io
import lzma
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import IO, Any

import fsspec
import pyarrow as pa
from datasets.utils.file_utils import FilesIterable, xopen

from samestep.errors import DataError
from samestep.faults import is_passing, public
from samestep_adapters.datasets import internals
from samestep_adapters.datasets.remote_file import RemoteFile

_LIST_FOLDER_FROM = 16
_REMOTE_BUFFER_BYTES = 2 << 20
_DECOMPRESSORS: dict[str, Any] = {
    "bz2": bz2.open,
    "gzip": gzip.open,
    "xz": lzma.open,
    "lz4": partial(pa.CompressedInputStream, compression="lz4"),
    "zstd": partial(pa.CompressedInputStream, compression="zstd"),
}


def redacted(text: str, secrets: Any) -> str:
    """Text without credentials: those in URLs, and any string inside `secrets`."""
    if isinstance(secrets, dict | list | tuple):
        for secret in secrets.values() if isinstance(secrets, dict) else secrets:
            text = redacted(text, secret)
    elif isinstance(secrets, str) and len(secrets) > 3 and public(secrets) == secrets and "://" not in secrets:
        text = text.replace(secrets, "***")
    return public(text)


class Storage:
    """A list of files, as fsspec chains whose last link is the stored file."""

    def __init__(self, paths: list[str], config: Any) -> None:
        self.paths, self._config = paths, config

    def is_local(self, index: int) -> bool:
        return "://" not in self._stored(index)

    def is_archive(self, index: int) -> bool:
        return "::" in self.paths[index] and self._compression(index) is None

    def name(self, index: int) -> str:
        return public(self.paths[index] if self.is_archive(index) else self._stored(index))

    def files(self) -> list[tuple[str, str]]:
        """Each file's name below the folder that holds them all, and its size."""
        stored = [self._stored(index) for index in range(len(self.paths))]
        names = [public(path) if "://" in path else path for path in stored]
        start = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071
        inside = [path.partition("::")[0] + "::" if self.is_archive(i) else "" for i, path in enumerate(self.paths)]
        return [(part + name[start:], str(size)) for part, name, size in zip(inside, names, self.sizes, strict=True)]

    @cached_property
    def sizes(self) -> list[int | None]:
        """Bytes as stored. None for a file that is gone, which fails when it is read."""
        stored = [self._stored(index) for index in range(len(self.paths))]
        sizes: dict[str, int | None] = {}
        folders = collections.defaultdict(list)
        for path in dict.fromkeys(stored):
            if "://" in path:
                folders[path.partition("?")[0].rpartition("/")[0]].append(path)
            else:
                sizes[path] = _local_size(path)
        for folder, paths in folders.items():
            with self.naming_errors(public(folder)):
                sizes.update(zip(paths, self._remote_sizes(folder, paths), strict=True))
        return [sizes[path] for path in stored]

    def members(self, index: int) -> list[str]:
        """The files inside an archive."""
        return list(FilesIterable.from_urlpaths(self.paths[index], self._config))

    @contextmanager
    def open(self, index: int, member: str | None = None, buffer_bytes: int | None = None) -> Iterator[IO[bytes]]:
        """A file's content, decompressed. A remote one is fetched `buffer_bytes` at a time; 0 gives a `RemoteFile`."""
        with ExitStack() as stack:
            file: Any
            if self.is_archive(index):
                file = xopen(member or self.paths[index], "rb", download_config=self._config)
            elif self.is_local(index):
                file = open(self._stored(index), "rb")  # noqa: PTH123, SIM115
            else:
                file = self._remote(index, _REMOTE_BUFFER_BYTES if buffer_bytes is None else buffer_bytes)
            stack.enter_context(file)
            if compression := self._compression(index):
                file = stack.enter_context(_DECOMPRESSORS[compression](file))
            yield file if hasattr(file, "peek") or buffer_bytes == 0 else io.BufferedReader(file)

    @contextmanager
    def naming_errors(self, name: str) -> Iterator[None]:
        """Name the file in any error. A fault in the content is a DataError; one that may pass stays an OSError."""
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, DataError) else f"{type(error).__name__}: {error}"
            safe = redacted(cause, [self._config.token, self._config.storage_options])
            if _may_pass(error):
                raise OSError(f"{name}: {safe}") from None
            raise DataError(f"{name}: {safe}") from None

    def check_unchanged(self, index: int) -> None:
        if self.is_local(index) and (now := _local_size(self._stored(index))) not in (then := self.sizes[index], None):
            raise DataError(f"It had {then} bytes when the run started and now has {now}. Put it back as it was.")

    def _stored(self, index: int) -> str:
        return self.paths[index].rpartition("::")[2]

    def _compression(self, index: int) -> str | None:
        path = self.paths[index]
        return protocol if path.count("::") == 1 and (protocol := path.partition("://")[0]) in _DECOMPRESSORS else None

    def _file_system(self, url: str) -> tuple[Any, str]:
        url, options = internals.with_storage_options(url, self._config)
        found: tuple[Any, str] = fsspec.core.url_to_fs(url, **options)
        return found

    def _remote(self, index: int, buffer_bytes: int) -> Any:
        system, path = self._file_system(self._stored(index))
        if (size := self.sizes[index]) is None:
            return system.open(path, "rb")
        file = RemoteFile(system, path, size)
        return io.BufferedReader(file, buffer_bytes) if buffer_bytes else file

    def _remote_sizes(self, folder: str, urls: list[str]) -> list[int | None]:
        system, path = self._file_system(urls[0])
        if folder.startswith(("http://", "https://")):
            return list(system.sizes(urls) if path == urls[0] else [_remote_size(*self._file_system(u)) for u in urls])
        parent = path.rpartition("/")[0]
        listing = system.ls(parent, detail=True) if len(urls) >= _LIST_FOLDER_FROM else []
        listed = {entry["name"].rpartition("/")[2]: entry["size"] for entry in listing}
        names = [url.rpartition("/")[2] for url in urls]
        return [listed[name] if name in listed else _remote_size(system, f"{parent}/{name}") for name in names]


def _local_size(path: str) -> int | None:
    try:
        return os.stat(path).st_size  # noqa: PTH116
    except FileNotFoundError:
        return None


def _remote_size(system: Any, path: str) -> int | None:
    try:
        size: int | None = system.size(path)
    except FileNotFoundError:
        return None
    return size


def _may_pass(error: Exception) -> bool:
    # Arrow and the decompressors report damaged content as an OSError without a number.
    is_content = type(error) in (OSError, gzip.BadGzipFile) and getattr(error, "errno", None) is None
    return is_passing(error) and not is_content
