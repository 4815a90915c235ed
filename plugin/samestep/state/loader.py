"""What a `Loader`'s state holds. A change here needs a new format number and a migration."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field

from samestep.state.envelope import Count, Record

RowSet = Literal["all", "format 1", "dropped"]
"""Which of a stream's rows are read. Only a pass that began under format 1 has the last two: `Stream.format_1_rows`."""


class Cursor(NamedTuple):
    """A lane's place: it has finished `units_done` of its units, and `row` rows of the next one.

    Reading goes on from `mark`, which lies before piece number `piece` and after `mark_row` rows.
    """

    units_done: Count = 0
    row: Count = 0
    piece: Count = 0
    mark_row: Count = 0
    mark: Any = None


class RoundStart(Record):
    """All that is needed to run a round. A cell is a token's place in a packed sample, or else a whole sample."""

    pass_index: Count = 0
    number: Count = 0
    cells: Count = 0
    pass_start_cells: Count = 0
    previous_pass_samples: Count = 0
    cursors: list[Cursor | None]
    """None for a lane that has finished the pass."""
    row_set: RowSet = "all"

    def contradiction(self) -> str | None:
        cursors = [cursor for cursor in self.cursors if cursor]
        if not cursors or any(cursor.mark_row > cursor.row for cursor in cursors):
            return "its places in the files are impossible"
        # No pass is empty.
        if not max(self.pass_index, self.previous_pass_samples) <= self.pass_start_cells <= self.cells:
            return "its passes do not fit its position"
        return None


class BadUnit(NamedTuple):
    """From this pass on, a unit ends at `row`."""

    pass_index: Count
    unit: Count
    row: Count
    until_pass: Count | None = None
    """The first pass that reads the unit whole again. Only format 1 recorded units that may be sound."""


class Weights(NamedTuple):
    """From which index of the order a source had which share."""

    latest: list[tuple[Count, float]]
    digest_of_earlier: str


class Fingerprint(Record):
    identity: dict[str, Any]
    files: Count = 0
    file_digests: str = ""
    transforms: list[dict[str, Any]] = []

    def from_format_1(self) -> Self:
        """Format 1 had one transform, and kept its identity among the data's."""
        names = ("tokenizer", "text_column")
        if not all(name in self.identity for name in names):
            return self
        identity = {name: value for name, value in self.identity.items() if name not in names}
        return self.model_copy(update={"identity": identity, "transforms": [{n: self.identity[n] for n in names}]})


class SourceState(Record):
    name: str
    data: Fingerprint
    samples: Count
    """How many of this source's samples lie before the step's start, skipped ones included."""
    passes: float
    weights: Weights | None = None
    round: RoundStart | None = None
    """For a stream: the oldest round that is not used up, and a digest of each of its blocks if it was read."""
    digests: list[str] = []
    bad_units: list[BadUnit] = []
    is_format_1: bool = Field(default=False, exclude=True)

    def contradiction(self) -> str | None:
        if not 0 <= self.passes <= (self.round.pass_index + 1 if self.round else self.samples):
            return "its passes do not fit its position"
        return self.round.contradiction() if self.round else None


class LoaderState(Record):
    position: Count
    epoch: Count
    epoch_start: Count
    step: Count
    step_start: Count
    handed: Count
    """The samples of an unfinished step that were handed out, padding included."""
    taken: Annotated[str, Field(pattern="^[0-9a-f]+$")] = "0"
    """If that step's samples were regrouped: a hexadecimal number with a bit for each one that was handed out."""
    steps: list[tuple[Count, Count, Count]]
    order: dict[str, Any]
    skipped: list[Annotated[list[Count], Field(min_length=2, max_length=2)]]
    sources: list[SourceState]

    def contradiction(self) -> str | None:
        step_size = self.steps[-1][2] if self.steps and self.handed else 0
        if not 0 <= self.position - self.step_start <= step_size or self.handed >= max(step_size, 1):
            return "its position lies outside its step"
        if (taken := int(self.taken, 16)) and (
            taken.bit_count() != self.position - self.step_start or taken.bit_length() > step_size
        ):
            return "its position does not fit the samples that it has handed out"
        skipped = sum(stop - start for start, stop in self.skipped)
        if not self.step <= self.step_start <= sum(each.samples for each in self.sources) <= self.step_start + skipped:
            return "its steps and its sources do not fit its position"
        return next(filter(None, (source.contradiction() for source in self.sources)), None)

    def from_format_1(self) -> Self:
        sources = [s.model_copy(update={"is_format_1": True, "data": s.data.from_format_1()}) for s in self.sources]
        return self.model_copy(update={"sources": sources})
