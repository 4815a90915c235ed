"""A source's files as a state holds them, and which of them are new, gone or changed."""

import base64
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from samestep.errors import StateError
from samestep.order.arrays import Ints
from samestep.rows.strings import common_start
from samestep.sources import StoredFile
from samestep.state.loader import Fingerprint
from samestep.state.packed import packed, unpacked

_ID_BYTES = 15
_NAME, _SIGNATURE = slice(0, 5), slice(5, 8)
_FOLDERS = slice(8, 12), slice(12, 15), slice(0, 0)
"""A file is looked for in its folder, or if that has moved in a folder of the same name, or else anywhere."""
_NAMES_SHOWN = 5


def file_ids(files: Sequence[StoredFile]) -> str:
    """For each file, short hashes of its name, its signature, its folder and that folder's own name."""

    def hashed(text: str, size: int) -> bytes:
        return xxh3_64_digest(text.encode(errors="replace"))[:size]

    of_folder = cache(lambda folder: hashed(folder, 4) + hashed(folder.rpartition("/")[2], 3))
    parts = ((*file.path.rpartition("/"), file.signature) for file in files)
    ids = (hashed(name, 5) + hashed(signature, 3) + of_folder(folder) for folder, _, name, signature in parts)
    return base64.b64encode(b"".join(ids)).decode()


def file_names(files: Sequence[StoredFile]) -> str:
    """The names, to tell people which file is gone. Empty if they would take much room, as random names do."""
    text = packed("\0".join(_short_names(files)).encode(errors="replace"))
    return text if len(text) <= 4 * len(files) + 4096 else ""


class FileChanges(NamedTuple):
    saved: Fingerprint
    files: Sequence[StoredFile]
    places: Ints
    """Each saved file's place among the present ones, or -1 if it is gone."""
    changed: list[int]
    """The present places of the files that have another content."""
    have_moved: bool
    """True if no file is in its old folder."""

    @property
    def new(self) -> Ints:
        return np.setdiff1d(np.arange(len(self.files)), self.places)

    def names(self, places: Sequence[int] | Ints) -> str:
        """Some present files, for a message."""
        names = _short_names(self.files)
        return _listed([repr(names[place]) for place in places[:_NAMES_SHOWN]], len(places))

    def findings(self) -> list[str]:
        gone = np.flatnonzero(self.places < 0)
        found = [f"new: {self.names(new)}"] if len(new := self.new) else []
        names = list(dict.fromkeys(self._gone_names(gone[:_NAMES_SHOWN])))
        found += [f"gone: {_listed(names, len(gone))}"] if len(gone) else []
        return found + ([f"changed: {self.names(self.changed)}"] if self.changed else [])

    def _gone_names(self, gone: Ints) -> list[str]:
        names = unpacked(self.saved.file_names).decode(errors="replace").split("\0") if self.saved.file_names else []
        if len(names) == len(self.places):
            return [repr(names[place]) for place in gone]
        before = [self.places[:place][self.places[:place] >= 0][-1:] for place in gone]
        return [f"a file after {self.names(each)}" if len(each) else "a file at the start" for each in before]


def compare_files(
    saved: Fingerprint, now: Fingerprint, files: Sequence[StoredFile], differs: Callable[[int, int], bool] | None = None
) -> FileChanges:
    """`differs` tells whether a saved file and a present one are known to hold other bytes."""
    old, new = _split(saved), _split(now)
    places, changed, have_moved = np.full(len(old), -1), [], True
    for where in _FOLDERS:
        found = places.copy()
        _match(old, new, found, (where, _NAME, _SIGNATURE))
        is_same = found >= 0
        _match(old, new, found, (where, _NAME))
        folders, stayed = defaultdict(list), {old[each][_FOLDERS[0]] for each in np.flatnonzero(places >= 0).tolist()}
        for place in np.flatnonzero(found != places).tolist():
            folders[old[place][_FOLDERS[0]]].append(place)
        for folder, own in folders.items():
            rewritten = [each for each in own if differs and is_same[each] and differs(each, int(found[each]))]
            others = [*rewritten, *(each for each in own if not is_same[each])]
            # Another corpus may have the same names, and a few of the same sizes.
            if where == _FOLDERS[0] or not (folder in stayed or rewritten or 2 * len(others) > len(own)):
                places[own] = found[own]
                changed += found[others].tolist()
                have_moved &= where != _FOLDERS[0]
        if (places >= 0).all() or (places >= 0).sum() == len(new):
            break
    return FileChanges(saved, files, places, sorted(changed), have_moved)


def _match(old: list[bytes], new: list[bytes], places: Ints, parts: tuple[slice, ...]) -> None:
    """Pair the files that have no partner yet and agree in some parts. Equal ones are paired in their order."""
    free = defaultdict(list)
    for place in np.setdiff1d(np.arange(len(new)), places)[::-1].tolist():
        free[b"".join([new[place][part] for part in parts])].append(place)
    for place in np.flatnonzero(places < 0).tolist():
        if partners := free.get(b"".join([old[place][part] for part in parts])):
            places[place] = partners.pop()


def _split(fingerprint: Fingerprint) -> list[bytes]:
    with suppress(ValueError):
        if len(ids := base64.b64decode(fingerprint.file_ids or "")) == _ID_BYTES * fingerprint.files:
            return [ids[start : start + _ID_BYTES] for start in range(0, len(ids), _ID_BYTES)]
    raise StateError("The state is damaged: its list of files is cut off. Use another checkpoint.")


def _short_names(files: Sequence[StoredFile]) -> list[str]:
    start = common_start([file.path for file in files]).rfind("/") + 1
    return [file.path[start:] for file in files]


def _listed(names: list[str], count: int) -> str:
    return ", ".join(names) + f" and {count - len(names):,} more" * (count > len(names))
