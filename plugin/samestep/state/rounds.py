"""What a state holds about a stream's pass and its open round."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from samestep.state.envelope import Count, Record

RowSet = Literal["all", "format 1", "dropped"]
"""Which of a stream's rows are read. Only a pass that began under format 1 has the last two: `Stream.format_1_rows`."""
Method = Literal["concat", "best_fit"]
Figure = Annotated[float, Field(ge=0, lt=2**80)]


class Cursor(NamedTuple):
    """A lane's place: it has finished `extents_done` of its extents, and `row` rows of the next one.

    Reading goes on from `mark`, which lies before piece number `piece` and after `mark_row` rows.
    """

    extents_done: Count = 0
    row: Count = 0
    piece: Count = 0
    mark_row: Count = 0
    mark: Any = None
    pieces_done: Count = 0
    """Pieces without rows count too."""
    number: Count | None = None
    """If the stream numbers its stored rows: all before this one are taken or filtered out."""
    reach: Count | None = None
    """If the stream tells it: a byte of the file before which all that was read so far begins."""
    restart: Any = None
    """The latest `Trace.restart`."""


class Pace(NamedTuple):
    """How far a lane has come, and what it expects to have left."""

    spent: Figure = 0
    """Stored bytes that are known to be read."""
    spent_before: Figure = 0
    """Those of them that lie before the open extent."""
    expanded: Figure = 0
    """Where that is not known, as in a compressed file: the bytes that the open extent has given."""
    into_piece: Annotated[float, Field(ge=0, lt=1)] = 0
    """The part of the open piece that is counted in those two."""
    finished_given: Figure = 0
    finished_stored: Figure = 0
    """`RoundStart.expansion` for this lane alone, whose files may compress otherwise than the others'."""
    rows_left: Figure = 0
    size_left: Figure = 0
    pieces_left: Figure = 0


class Trained(NamedTuple):
    """The rows of an extent that were trained on before a revision, in whole or in part."""

    before: Count
    """All rows before this one."""
    later: str
    """Packed: for each later row its number and its length, and the start and stop of a range that is left of it."""


class Remnant(NamedTuple):
    """How an extent that was open at a revision goes on."""

    cursor: Cursor
    size: Count
    """About how many stored bytes are left."""
    piece_rows: Count
    piece_bytes: Count | None
    seed_parts: list[int | str]
    """These three keep the pieces and their random draws as they were."""
    origin: Any = None
    """For `Visit.origin`."""
    stored: Trained | None = None
    """By the numbers of the stored rows, which hold under any filter."""
    given: Trained | None = None
    """By the count of the rows that the extent gives, where the stream does not number them."""
    check: tuple[Count, str] | None = None
    """With `given`: one row's count and its digest, to tell whether the extent still gives the same rows."""
    is_truncated_anew: bool = False
    """True if a row of another length still begins with the same tokens."""


class Held(NamedTuple):
    """The first rows of an extent, which are kept out of training."""

    rows: Count
    stored: Count | None
    """The stored rows that they come from, if the stream numbers those. That holds under any filter."""


class HeldRun(NamedTuple):
    """Held-out rows, and a range of bytes that begins with them and is never cut."""

    unit: Count | None
    """None while the file is gone."""
    start: Count
    stop: Count | None
    held: Held
    file: str
    digest: str


class Extent(NamedTuple):
    """A unit, or the rows of it that begin in a range of its stored bytes."""

    unit: Count
    start: Count = 0
    stop: Count | None = None
    remnant: Remnant | None = None
    held: Held | None = None


class PassPlan(Record):
    """Which extents each lane reads in one pass, or in the rest of one. It needs no file to be understood."""

    units: Count
    """How many the stream had."""
    line: str
    """Packed: the unit of each extent."""
    parts: list[tuple[Count, Extent]] = []
    """The extents that are no whole unit, each after its place in the line."""
    lanes: Count
    borders: list[Count] = []
    """Where each lane's stretch of the line begins. If there are none, the lanes take the extents in turn."""
    entries: list[Count] = []
    """For each lane, the byte at which it enters its first extent, or 0. It reads what lies before that last."""
    seed_parts: list[int | str] | None = None
    """Their key shuffles each stretch, or else the line. None leaves them in order."""
    piece_rows: Count
    wanted_lanes: Count
    """What the source's weight allowed when the plan was made."""
    view: dict[str, Any] | None = None
    """The `Stream.view` that the units belong to."""


class RoundStart(Record):
    """All that is needed to run a round. A cell is a token's place in a packed sample, or else a whole sample."""

    pass_index: Count = 0
    number: Count = 0
    cells: Count = 0
    pass_start_cells: Count = 0
    previous_pass_samples: Count = 0
    order: Literal[1, 2] = 2
    """The format whose order the stream has."""
    plan: PassPlan | None = None
    """None until the pass's first round is read."""
    rows: Count = 0
    """The source's part of `shuffle_buffer`. 0 until the round is read."""
    cursors: list[Cursor | None] = []
    """None for a lane that has finished the pass."""
    paces: list[Pace] = []
    """Lanes over files have them from their second round on. The first round of strata only measures."""
    expansion: tuple[Figure, Figure] = (0, 0)
    """The bytes that finished files of unknown pace gave, and their stored bytes."""
    row_set: RowSet = "all"

    def contradiction(self) -> str | None:
        cursors = [cursor for cursor in self.cursors if cursor]
        if (self.cursors and not cursors) or any(cursor.mark_row > cursor.row for cursor in cursors):
            return "its places in the files are impossible"
        if (self.plan and self.plan.lanes != len(self.cursors)) or len(self.paces) not in (0, len(self.cursors)):
            return "its places in the files do not fit its lanes"
        if self.cursors and not self.plan and self.order != 1:
            return "its places in the files belong to no plan"
        if not self.previous_pass_samples <= self.pass_start_cells <= self.cells:
            return "its passes do not fit its position"
        return None


class RoundContent(Record):
    """What a round has read. With it, a revision can tell which rows were trained on without reading any."""

    runs: str
    """Packed: the runs of rows, one for each extent that the round has read from."""
    numbers: str
    """Packed: each row's stored number, or -1."""
    lengths: str | None
    """Packed, when packing: each row's tokens."""
    checks: list[tuple[Count, Count, Count, str]]
    """Lanes with the place and the `Remnant.check` of each extent whose rows have no numbers."""
    method: Method | None
    """How the rows were packed. The sources of a mix may differ in that."""


class BadUnit(NamedTuple):
    """From this pass on, the extent that begins at a unit's byte `start` ends at `row`, after `pieces` pieces."""

    pass_index: Count
    unit: Count
    row: Count
    until_pass: Count | None = None
    """The first pass that reads it whole again, and finds any damage anew."""
    start: Count = 0
    pieces: Count | None = None
    """None in a record of format 1."""
