"""The two shapes in which a loader sees data: rows by index, or units that are read from front to back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from samestep.order.arrays import Ints
from samestep.registry import Adapter
from samestep.rows import Rows
from samestep.rows.collate import collate
from samestep.rows.tables import as_list
from samestep.runtime.settings import Settings

ROW_OPTIONS = "options that decide the rows"
"""An entry of an identity. If it differs at a revision, all files count as changed."""
PIECE_BYTES = 512 << 10
"""The usual `Visit.piece_bytes`."""


class Source(ABC):
    """What indexed data and streams have in common."""

    pure: bool = False
    """True if reading runs no user code, draws no random number and is safe in threads. It is then not seeded."""
    recognises_itself: bool = False
    """True if `identity` and `matches` may run in the training process even where workers do the reading."""
    values_changed_since_format_1: bool = False
    """True if the release that saved states of format 1 read other values. Its digests are then not compared."""
    decodes: bool = False
    """True if a stream's rows hold encoded values, such as images. `to_rows` then decodes them, in lists too."""
    transforms: tuple[dict[str, Any], ...] = ()
    """The identity of each transform that the rows go through. Only `Transformed` sets it."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """A little JSON that tells this data from other data.

        It is saved in states and shown in errors, so it holds no credentials, and it stays the same when the data
        moves or a library is upgraded. A stream's marks must hold as long as the entry "pipeline", if any, is the same.
        """

    def matches(self, identity: dict[str, Any]) -> bool:
        """Whether a saved identity is this data's."""
        return identity == self.identity()

    def continues(self, identity: dict[str, Any]) -> bool:
        """Whether a revision can go on from data of a saved identity, because its rows or units keep their numbers."""
        return self.matches(identity)

    def go_on_from(self, identity: dict[str, Any]) -> None:  # noqa: B027
        """Called in the training process once a saved identity is accepted."""

    def held_out(self) -> "Source | None":
        """The rows that this source keeps out of training by itself. For a stream of files the loader does that."""
        return None

    def to_rows(self, table: pa.Table) -> list[Any]:
        """The rows of one of this source's tables, as a `collate_fn` expects them."""
        return as_list(table)


class Indexed(Source):
    """Data with a length, whose rows can be fetched in any order."""

    fetch_one: Callable[[int], Any] | None = None
    """Gives one row, where `fetch` gains nothing from many. Each row then gets a seed of its own."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, indices: Ints) -> Rows:
        """The rows at `indices`, in that order."""

    def batch(self, indices: Ints) -> Any:
        """The batch of these rows when there is no `collate_fn`. Override it where there is a faster way."""
        return collate(self.fetch(indices))

    def stored_rows(self, indices: Ints) -> Ints:
        """The numbers that these rows have in the user's data set."""
        return indices

    def head(self, length: int) -> "Indexed | None":
        """The first rows alone, to compare their identity with a saved one. Without it the data may not grow."""
        return None

    def continues(self, identity: dict[str, Any]) -> bool:
        """Rows are known by their index. Data that has grown must begin as it did, or they might have moved."""
        length = identity.get("length")
        if not isinstance(length, int) or not 0 < length <= len(self):
            return self.matches(identity)
        return length == len(self) or ((head := self.head(length)) is not None and head.matches(identity))


class Trace(NamedTuple):
    """Where a piece's rows are stored. With it lanes end together, and a revision may change a filter."""

    length: float
    """How much of the unit the piece has used up. With a `reach` these are stored bytes, and else bytes of values."""
    reach: int | None = None
    """A byte of the file before which all rows that were read so far begin."""
    numbers: Ints | None = None
    """For each row, its number among the stored rows of the range that is read."""
    first_number: int | None = None
    """No row of the piece comes from a stored row before this one."""
    restart: Any = None
    """For `Visit.origin`: a mark that holds under any filter, and the stored row after it at which the piece begins.

    Reading again from that very row gives a batched map the same batches.
    """
    stored_rows: int = 0
    """How many rows were read for the piece, if that is known. It bounds a round under a filter."""


class Piece(NamedTuple):
    """Some consecutive rows of a unit, perhaps none."""

    rows: Rows
    mark: Any = None
    """A little JSON from which `Stream.read` goes on with the piece after this one. None means: replay to get there."""
    trace: Trace | None = None

    def trace_of(self, start: int, count: int) -> Trace | None:
        """The trace of some of the rows."""
        trace, total = self.trace, len(self.rows)
        if trace is None or count == total:
            return trace
        stored_rows = trace.stored_rows * (start + count) // total - trace.stored_rows * start // total
        trace = trace._replace(length=trace.length * count / total, stored_rows=stored_rows)
        if trace.numbers is None:
            return trace
        first = int(trace.numbers[start])
        restart = trace.restart and [trace.restart[0], first]
        return trace._replace(numbers=trace.numbers[start : start + count], first_number=first, restart=restart)


class Visit(NamedTuple):
    """What to read: the rows of a unit that begin in a range of its stored bytes."""

    unit: int
    start: int = 0
    stop: int | None = None
    piece_bytes: int | None = None
    """A piece should end at the row that brings its `value_bytes` to this. None in the order of format 1."""
    origin: Any = None
    """Where reading begins if there is no mark: a `Trace.restart`, or None for the start of the range."""


class StoredFile(NamedTuple):
    path: str
    signature: str
    size: int | None


class Layout:
    """How a stream's units lie in storage. Only a stream that can read a range of a unit needs a subclass."""

    is_remote = False
    """True if reading mostly waits for a server. Threads then call `borders`, and read a `pure` stream."""

    def __init__(self, files: Sequence[StoredFile] | None) -> None:
        self.files = files
        """Each unit's file. None unless the units are the files."""

    def is_divisible(self, unit: int) -> bool:
        """Whether reading can begin in the middle of a unit. It is asked of many, so it must not read each."""
        return False

    def borders(self, unit: int) -> Sequence[int]:
        """The ascending bytes at which a divisible unit is best cut."""
        return ()

    def prefetch(self, visit: Visit, following: Visit | None = None) -> None:
        """A hint that a remote stream that is not `pure` will soon read this from its start. It must not wait.

        If `visit` turns out to hold no rows, as a range inside a row group does, the hint is for `following`.
        """

    def open_bytes(self) -> int:
        """About how much an open unit holds in memory, whatever is asked of it. It must follow from the files alone."""
        return 0

    def probe(self, unit: int) -> int:
        """A positive number that tells a unit from another one of its name and size. 0 if that is not cheap to find."""
        return 0

    def locate(self, visit: Visit, number: int) -> tuple[str, int] | None:
        """Where people find a stored row of a range: a name, and a row number there."""
        return None

    def format_1_units(self) -> list[Visit] | None:
        """The units of format 1, where they are not the present ones."""
        return None


class Stream(Source):
    """Data of unknown length, made of units that can be opened alone."""

    units: int = 1
    shuffled: bool = False
    """True if the user had shuffled the stream, and that shuffle was left to samestep."""
    endless: bool = False
    """True if the user had made the stream repeat for ever, and the repeating was left to samestep."""
    repeats_rows: bool = False
    """True if a pass is known to give some stored rows more than once. Such a stream cannot have a holdout."""
    marks_fit_any_size: bool = False
    """True if `read` can go on from a mark with another `size`. The good rows just before damage are then kept too."""

    @abstractmethod
    def read(self, unit: int, mark: Any, *, size: int, pass_index: int) -> Iterator[Piece]:
        """The pieces of a unit: from its start if `mark` is None, else those after the piece that gave `mark`.

        A piece should cost about `size` rows of work. Where the pieces are cut must not depend on `mark`, because
        the random generators are seeded anew for each piece. Marks are saved in states: later releases must read
        them. Many units are open at once, and the iterator may be closed early.
        """

    def visit(self, visit: Visit, mark: Any, *, size: int, pass_index: int) -> Iterator[Piece]:
        """As `read`. Override it if the `layout` has divisible units, or if pieces can be bounded in bytes."""
        return self.read(visit.unit, mark, size=size, pass_index=pass_index)

    def layout(self) -> Layout:
        """If `files` gives one file for each unit, with its size as its signature, lanes are paced by those sizes."""
        files = self.files()
        if len(files) != self.units:
            return Layout(None)
        return Layout([StoredFile(name, size, int(size) if size.isdecimal() else None) for name, size in files])

    @abstractmethod
    def unit_name(self, unit: int) -> str:
        """The unit as people know it, such as a file and its row groups. No credentials."""

    def for_loader(self, settings: Settings, name: str, round_rows: int) -> "Stream":
        """The stream for one loader, with as many units. Override it to use the settings, or to keep things open.

        `name` is the source's name in that loader, and `round_rows` is how many rows it reads at a time.
        """
        return self

    def view(self) -> dict[str, Any] | None:
        """A little JSON that says which rows the units hold, if that depends on the settings or the data's length."""
        return None

    def continued(self, view: dict[str, Any]) -> "Stream":
        """The stream with the units of an earlier view, and after them units for any rows that were added since."""
        return self

    def pins(self) -> dict[str, str]:
        """The versions that it reads, such as commits, if its storage keeps old ones. They are saved in states."""
        return {}

    def pinned(self, pins: dict[str, str]) -> "Stream":
        """The same data at saved versions."""
        return self

    def untransformed(self) -> "Stream":
        return self

    def format_1_rows(self, dropped: bool) -> "Stream | None":
        """The same units with only the rows that format 1's release gave, or only those that it `dropped`.

        None if that release dropped no rows. A state of format 1 finishes its pass on the first, then reads the second.
        """
        return None

    def locate(self, unit: int, row: int, pass_index: int) -> tuple[str, int]:
        """Where people find the `row`-th row that a unit yields: a name, and a row number there."""
        return self.unit_name(unit), row

    def files(self) -> Sequence[tuple[str, str]]:
        """Each file's name relative to the data's folder, and a signature of its content such as its size."""
        return ()

    def first_rows(self) -> Rows:
        """A few rows for the ranks to compare, if the stream might be splitting itself by rank. The caller seeds."""
        return []

    def leading_rows(self, unit: int) -> Rows:
        """The first few rows of a unit, which show what the columns hold. The caller seeds."""
        pieces = iter(self.read(unit, None, size=1, pass_index=0))
        try:
            return next((piece.rows for piece in pieces if len(piece.rows)), [])
        finally:
            getattr(pieces, "close", lambda: None)()


class DataAdapter(Adapter, ABC):
    """Presents a library's data sets to `Loader`."""

    @abstractmethod
    def open(self, data: Any) -> Indexed | Stream: ...
