"""What a revision tells the user about one source."""

from itertools import zip_longest

import numpy as np

from samestep.feeds.indexed_passes import OTHER_VALUES
from samestep.feeds.stream.leftovers import Left
from samestep.feeds.stream.reading import Reading
from samestep.sources.file_lists import FileChanges
from samestep.state.envelope import differences
from samestep.state.loader import Fingerprint


def file_findings(saved: Fingerprint, reading: Reading) -> list[str]:
    return reading.recogniser.compare_files(saved).findings() if saved.file_ids is not None else []


def other_findings(saved: Fingerprint, reading: Reading) -> list[str]:
    """What has changed besides the files."""
    now = reading.recogniser.fingerprint
    found = [differences(a or {}, b or {}) for a, b in zip_longest(saved.transforms, now.transforms)]
    found.append(
        differences(*({name: each.identity.get(name) for name in ("pipeline", "filters")} for each in (saved, now)))
    )
    if saved.identity.get("length") and saved.identity != now.identity:
        added = now.identity["length"] - saved.identity["length"]
        found.append(f"{added:,} rows are new" if added else OTHER_VALUES)
    return list(filter(None, found))


def changed_file_notes(files: FileChanges, left: Left, again: list[int]) -> list[str]:
    done = np.setdiff1d(files.changed, left.whole_units).astype(np.int64)
    cases = {
        "read in part before, so these come again whole, and rows of them repeat": again,
        "finished before, so these come in the next pass": done.tolist(),
    }
    return [f"{case}: {files.names(units)}" for case, units in cases.items() if units]
