"""Recognises data again after a restart, and says what has changed."""

import base64
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any

import xxhash

from samestep.rows.digest import digest
from samestep.runtime.seeding import seeded_call
from samestep.runtime.settings import Settings
from samestep.runtime.sharing import same_reads
from samestep.runtime.workers import in_one_worker
from samestep.sources import Source, StoredFile, Stream
from samestep.sources.file_lists import FileChanges, compare_files, file_ids, file_names
from samestep.state.envelope import differences
from samestep.state.loader import Fingerprint

_FORMAT_1_BUCKETS, _DIGEST_BYTES = 2048, 4


class Recogniser:
    """Takes a source's fingerprint once, and compares saved ones with it."""

    def __init__(
        self, source: Source, name: str, settings: Settings, units: Sequence[StoredFile] | None = None
    ) -> None:
        """`units` are the source's files, if each is one unit."""
        self._source, self._name, self._timeout, self._units = source, name, settings.timeout, units
        # User code that opens a file at first use must not run here and then share that file with forked workers.
        self._isolated = settings.num_workers > 0 and not (source.pure or source.recognises_itself)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(
            identity=self._run(self._source.identity),
            transforms=list(self._source.transforms),
            files=len(self._stored),
            file_digests=base64.b64encode(b"".join(self._digests(1))).decode(),
            file_ids=file_ids(self._stored),
            file_names=file_names(self._stored) if self._stored else "",
            units_are_files=self._units is not None,
            pins=self._source.pins() if isinstance(self._source, Stream) else {},
        )

    @cached_property
    def first_rows(self) -> str | None:
        """A digest for the ranks to compare. None if the rows cannot be read, which a lane will report."""
        return self._run(partial(_first_rows_digest, self._source))

    def differences(self, saved: Fingerprint) -> list[str]:
        """Findings for `Changed.in_`. If there are none, the saved identity is kept from here on."""
        now, name = self.fingerprint, repr(self._name)
        found = [f"files in {name}: {files}"] if (files := self.changed_files(saved)) else []
        if files and saved.pins:
            commits = " and ".join(f"{commit} of {each.rpartition('@')[0]}" for each, commit in saved.pins.items())
            found[0] += f" (to read the saved files, set `revision` to the commit {commits})"
        for before, after in zip_longest(saved.transforms, now.transforms):
            found += [f"transforms of {name}: {each}" for each in [differences(before or {}, after or {})] if each]
        if (
            not files
            and saved.identity != now.identity
            and not self._run(partial(self._source.matches, saved.identity))
        ):
            found.append(f"data in {name}: {differences(saved.identity, now.identity)}")
        if not found and saved.identity != now.identity:
            self._source.go_on_from(saved.identity)
            self._keep(saved.identity if saved.file_ids is not None else self._run(self._source.identity))
        return found

    def continues(self, saved: Fingerprint) -> bool:
        """Whether a revision can go on unit by unit, where the units are not files."""
        if self.changed_files(saved) or not self._run(partial(self._source.continues, saved.identity)):
            return False
        self._source.go_on_from(saved.identity)
        self._keep(self._run(self._source.identity))
        return True

    def _keep(self, identity: dict[str, Any]) -> None:
        """A source that has recognised a saved identity may be read in that one's way from then on."""
        self.fingerprint = self.fingerprint.model_copy(update={"identity": identity})

    def compare_files(self, saved: Fingerprint, differs: Callable[[int, int], bool] | None = None) -> FileChanges:
        return compare_files(saved, self.fingerprint, self._stored, differs)

    def changed_files(self, saved: Fingerprint) -> str:
        """Empty if the files have the same names below their folder, the same signatures and the same order."""
        if saved.file_ids is None:
            return self._changed_since_format_1(saved)
        if saved.file_digests == self.fingerprint.file_digests:
            return ""
        return (
            "; ".join(self.compare_files(saved).findings()) or "they are listed in another order, or have moved apart"
        )

    def _changed_since_format_1(self, saved: Fingerprint) -> str:
        """Format 1 has one digest for each of some buckets of files."""
        count = len(self.files)
        if saved.files != count:
            return f"there were {saved.files} and there are now {count}"
        digests, theirs = self._digests(_FORMAT_1_BUCKETS), b""
        with suppress(ValueError):
            theirs = base64.b64decode(saved.file_digests)
        changed = [i for i, each in enumerate(digests) if not theirs.startswith(each, i * _DIGEST_BYTES)]
        names = [" or ".join(repr(name) for name, _ in self.files[i :: len(digests)][:50]) for i in changed[:5]]
        return f"changed: {', '.join(names)}" + f" and {len(changed) - 5} more" * (len(changed) > 5) if changed else ""

    def _digests(self, most: int) -> list[bytes]:
        count = min(len(self.files), most)
        buckets = ("\0".join(map("\0".join, self.files[i::count])) for i in range(count))
        return [xxhash.xxh32_digest(bucket.encode(errors="replace")) for bucket in buckets]

    @cached_property
    def files(self) -> Sequence[tuple[str, str]]:
        return self._source.files() if isinstance(self._source, Stream) else ()

    @cached_property
    def _stored(self) -> Sequence[StoredFile]:
        return self._units or [StoredFile(name, signature, None) for name, signature in self.files]

    def _run[T](self, function: Callable[[], T]) -> T:
        return in_one_worker(function, self._timeout) if self._isolated else function()


def _first_rows_digest(source: Any) -> str | None:
    with suppress(Exception), same_reads():
        return digest(seeded_call(0, source.first_rows))
    return None
