"""Checks that all ranks were given the same data."""

from typing import Any, NamedTuple

from samestep.errors import SamestepError
from samestep.feeds.stream.reading import Reading
from samestep.runtime.exchange import require_agreement

_SAME_DATA = (
    "samestep splits the data itself, so give every rank all of it, and not a share picked by rank. For a stream that "
    "has to split itself, use samestep.prepare(DataLoader(...), already_sharded=True)."
)


class Description(NamedTuple):
    """What each source is, and how it begins."""

    data: dict[str, Any]
    first_rows: dict[str, str | None]


def describe(readings: list[Reading], with_first_rows: bool) -> Description | SamestepError:
    """An error is returned, for the caller to share with all ranks."""
    data, first_rows = {}, {}
    for reading in readings:
        try:
            found = reading.recogniser.fingerprint
            data[f"data {reading.name!r}"] = found.identity, found.transforms, found.files, found.file_digests
            first_rows[f"first rows of {reading.name!r}"] = reading.recogniser.first_rows if with_first_rows else None
        except SamestepError as error:
            return error
    return Description(data, first_rows)


def require_same_data(ranks: list[Description]) -> None:
    require_agreement([each.data for each in ranks], _SAME_DATA)
    # A rank that cannot read a source's first rows says nothing about them: its lane will report the error.
    known = [name for name in ranks[0].first_rows if all(each.first_rows[name] is not None for each in ranks)]
    require_agreement([{name: each.first_rows[name] for name in known} for each in ranks], _SAME_DATA)
