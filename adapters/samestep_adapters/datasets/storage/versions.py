"""Notices a file that is overwritten. Times and ETags are never saved, because a copy of the data has others."""

import os
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import xxhash

from samestep.errors import DataError

_BLOCK_BYTES = 1 << 10
_TAGS = ("generation", "ETag", "etag", "Last-Modified", "mtime")
"""Where file systems and HTTP headers keep a version, from the most to the least exact."""


class Version(NamedTuple):
    """What is known of a file's content without reading it."""

    size: int | None
    tags: dict[str, str]

    @classmethod
    def of(cls, details: Mapping[str, Any]) -> "Version":
        """From fsspec's `info`, or the headers of an answer."""
        tags = {name: str(details[name]).removeprefix("W/").strip('"') for name in _TAGS if details.get(name)}
        return cls(details.get("size"), tags)

    @classmethod
    def of_local(cls, path: str) -> "Version":
        """Empty for a file that is gone."""
        try:
            status = os.stat(path)  # noqa: PTH116
        except FileNotFoundError:
            return cls(None, {})
        return cls(status.st_size, {"mtime": str(status.st_mtime_ns)})

    def require(self, now: "Version") -> None:
        """Refuse to go on with another version of the file."""
        if None not in (self.size, now.size) and self.size != now.size:
            raise DataError(f"It had {self.size} bytes when the run started and now has {now.size}. Put it back.")
        name = next((name for name in self.tags if name in now.tags), None)
        if name and self.tags[name] != now.tags[name]:
            raise DataError(
                f"It has changed since the run started: its {name} was {self.tags[name]} and is now {now.tags[name]}. "
                "Reading on would mix two versions. If its content differs, put the earlier content back."
            )


def sampled_digest(file: IO[bytes], size: int, blocks: int) -> int:
    """A digest of some blocks, evenly spread from a file's start to its end. A single one lies in the middle."""
    last, hasher = max(size - _BLOCK_BYTES, 0), xxhash.xxh3_64()
    for start in sorted({last * block // (blocks - 1) for block in range(blocks)}) if blocks > 1 else [last // 2]:
        file.seek(start)
        hasher.update(file.read(_BLOCK_BYTES))
    return hasher.intdigest()
