"""Recognises data again after a restart, and says what has changed."""

import base64
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any, TypeVar

import xxhash

from samestep.errors import StateError
from samestep.rows.digest import digest
from samestep.runtime.seeding import seeded_call
from samestep.runtime.settings import Settings
from samestep.runtime.workers import in_one_worker
from samestep.sources import Source, Stream
from samestep.state.envelope import require_same
from samestep.state.loader import Fingerprint

_MAX_BUCKETS, _DIGEST_BYTES = 2048, 4
T = TypeVar("T")


class Recogniser:
    """Takes a source's fingerprint once, and compares saved ones with it."""

    def __init__(self, source: Source, name: str, settings: Settings) -> None:
        self._source, self._name, self._timeout = source, name, settings.timeout
        # User code that opens a file at first use must not run here and then share that file with forked workers.
        self._isolated = settings.num_workers > 0 and not (source.pure or source.recognises_itself)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        count = min(len(self._files), _MAX_BUCKETS)
        buckets = ("\0".join(map("\0".join, self._files[i::count])) for i in range(count))
        digests = b"".join(xxhash.xxh32_digest(bucket.encode(errors="replace")) for bucket in buckets)
        identity = self._run(self._source.identity)
        return Fingerprint(
            identity=identity,
            transforms=list(self._source.transforms),
            files=len(self._files),
            file_digests=base64.b64encode(digests).decode(),
        )

    @cached_property
    def first_rows(self) -> str | None:
        """A digest for the ranks to compare. None if the rows cannot be read, which a lane will report."""
        return self._run(partial(_first_rows_digest, self._source))

    def require(self, saved: Fingerprint) -> None:
        """Refuse a fingerprint of other data."""
        now = self.fingerprint
        if (saved.files, saved.file_digests) != (now.files, now.file_digests):
            raise StateError(
                f"The state was saved with other files in {self._name!r}: {self._changed_files(saved)}. Resuming would "
                "train on other samples. Put back the files as they were, or start the data afresh."
            )
        for before, after in zip_longest(saved.transforms, now.transforms):
            require_same(f"transforms of {self._name!r}", before or {}, after or {})
        if saved.identity != now.identity and not self._run(partial(self._source.matches, saved.identity)):
            require_same(f"data in {self._name!r}", saved.identity, now.identity)
        self.fingerprint = saved

    def _changed_files(self, other: Fingerprint) -> str:
        """How the files differ from those of another fingerprint."""
        now = self.fingerprint
        pairs = zip(_split(other.file_digests), _split(now.file_digests), strict=False)
        changed = [(i, theirs, ours) for i, (theirs, ours) in enumerate(pairs) if theirs != ours]
        if other.files != now.files:
            found = f"there were {other.files} files and there are now {now.files}"
            exact = changed and max(other.files, now.files) <= _MAX_BUCKETS
            return f"{found}, which differ from {self._files[changed[0][0]][0]!r} on" if exact else found
        details = []
        for i, theirs, ours in changed[:5]:
            suspects = self._files[i :: min(now.files, _MAX_BUCKETS)]
            names = " or ".join(repr(name) for name, _ in suspects[:50]) + " or others" * (len(suspects) > 50)
            details.append(f"{names} has changed (its digest was {theirs} and is now {ours})")
        return "; ".join(details) + (f"; and {len(changed) - 5} more" if len(changed) > 5 else "")

    @cached_property
    def _files(self) -> Sequence[tuple[str, str]]:
        return self._source.files() if isinstance(self._source, Stream) else ()

    def _run(self, function: Callable[[], T]) -> T:
        return in_one_worker(function, self._timeout) if self._isolated else function()


def _first_rows_digest(source: Any) -> str | None:
    with suppress(Exception):
        return digest(seeded_call(0, source.first_rows))
    return None


def _split(digests: str) -> list[str]:
    try:
        raw = base64.b64decode(digests)
    except ValueError:
        return []
    return [raw[i : i + _DIGEST_BYTES].hex() for i in range(0, len(raw), _DIGEST_BYTES)]
