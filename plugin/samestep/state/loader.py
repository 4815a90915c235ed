"""What a `Loader`'s state holds. A change here needs a new format number and a migration."""

from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field

from samestep.state.envelope import Count, Record
from samestep.state.rounds import BadUnit, HeldRun, RoundContent, RoundStart

Legs = Annotated[list[tuple[Count, Annotated[int, Field(ge=1, lt=2**62)], int | None]], Field(min_length=1)]


class Weights(NamedTuple):
    """From which index of the order a source had which share."""

    latest: list[tuple[Count, float]]
    digest_of_earlier: str


class Fingerprint(Record):
    identity: dict[str, Any]
    files: Count = 0
    file_digests: str = ""
    file_ids: str | None = None
    """None in format 1, which does not tell the files apart."""
    file_names: str = ""
    units_are_files: bool = False
    transforms: list[dict[str, Any]] = []
    pins: dict[str, Annotated[str, Field(pattern=r"^[\w.-]+$")]] = {}

    def from_format_1(self) -> Self:
        """Format 1 had one transform, and kept its identity among the data's."""
        names = ("tokenizer", "text_column")
        if not all(name in self.identity for name in names):
            return self
        identity = {name: value for name, value in self.identity.items() if name not in names}
        return self.model_copy(update={"identity": identity, "transforms": [{n: self.identity[n] for n in names}]})


class Before(Record):
    """How a source was read until a revision."""

    name: str
    order: dict[str, Any]
    sources: Annotated[int, Field(ge=1, lt=2**31)]
    epoch: Count = 0
    """For a lone source. New rows do not join a pass whose epoch is over, though a few of its rows may be left."""


class StretchView(Record):
    """The `Stream.view` of indexed data that is packed or mixed."""

    legs: Legs
    first: Count = 0
    """The places before this one were trained on before the data became a stream."""
    grown: list[Count] = []
    """The data's length after each revision in this pass that added rows."""


class IndexedPass(Record):
    """The latest pass over indexed data in which there was a revision, and the index at which it began."""

    pass_index: Count
    start: Count
    legs: Legs
    later_rows: Annotated[int, Field(ge=1, lt=2**62)]
    """The length of the passes after it."""

    @property
    def end(self) -> int:
        return self.start + self.legs[-1][1]


class Revision(Record):
    position: Count
    samples: dict[str, Count]
    """How many each source had given by then."""
    changes: list[str]
    tokens: Count = 0
    """The places for tokens in all packed samples before it."""
    earlier_tokens: list[tuple[Count, Count]] = []
    """The index of the order and the `tokens` of each earlier revision."""


class Capped(Record):
    """At this index of the order a source had made its `max_passes`, and each source had given so many samples."""

    index: Count
    passes: Count
    samples: dict[str, Count]


class PassCount(Record):
    """What `Loader.count` found. A cell is a row or, with packing, the place of a token."""

    cells: Annotated[int, Field(ge=1, lt=2**62)]
    """Those of a whole pass."""
    known_pass: Count
    known_cells: Annotated[int, Field(ge=1, lt=2**62)]
    """Those of `known_pass`, the latest pass whose end has been seen."""

    def cells_of(self, pass_index: int) -> int:
        return self.known_cells if pass_index == self.known_pass else self.cells


class Holdout(Record):
    """Where a stream's held-out rows lie. Indexed data has its holdout in its identity."""

    rows: Count
    runs: list[HeldRun]


class SourceState(Record):
    name: str
    data: Fingerprint | None
    """None for a source that has had no weight yet."""
    samples: Count
    """How many of this source's samples lie before the step's start, skipped ones included."""
    passes: float
    weights: Weights | None = None
    size: Annotated[float, Field(gt=0, lt=2**62)] | None = None
    """The estimate of its samples in a pass, where a weight is "size"."""
    capped: Capped | None = None
    holdout: Holdout | None = None
    round: RoundStart | None = None
    """For a stream: the oldest round that is not used up, and a digest of each of its blocks if it was read."""
    digests: list[str] = []
    content: RoundContent | None = None
    bad_units: list[BadUnit] = []
    count: PassCount | None = None
    indexed: IndexedPass | None = None
    is_format_1: bool = False
    """True until a source of a migrated state is opened."""
    before: Before | None = None
    """Set while a revision waits for the source: one without weight is not opened."""
    is_removed: bool = False

    def contradiction(self) -> str | None:
        least, most = (self.round.pass_index, self.round.pass_index + 1) if self.round else (0, self.samples)
        if not least <= self.passes <= most:
            return "its passes do not fit its position"
        return self.round.contradiction() if self.round else None

    def from_format_1(self) -> Self:
        start = self.round and self.round.model_copy(update={"order": 1})
        return self.model_copy(
            update={"is_format_1": True, "data": self.data and self.data.from_format_1(), "round": start}
        )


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
    revisions: list[Revision] = []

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
        reached = sum(each.samples for each in self.sources)
        if any(s.capped and not sum(s.capped.samples.values()) <= s.capped.index < reached for s in self.sources):
            return "a source's last pass does not fit its position"
        return next(filter(None, (source.contradiction() for source in self.sources)), None)

    def from_format_1(self) -> Self:
        return self.model_copy(update={"sources": [source.from_format_1() for source in self.sources]})
