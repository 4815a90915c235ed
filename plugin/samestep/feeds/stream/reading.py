"""One source of a loader, opened when it is first needed."""

import copy
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from samestep.errors import SamestepError
from samestep.feeds.stream.documents import packing_of
from samestep.order.arrays import Ints
from samestep.order.packing import Pack
from samestep.runtime.faults import retry_limit
from samestep.runtime.settings import Settings
from samestep.runtime.sharing import has_other_ranks, shared
from samestep.sources import Layout, Stream, Visit
from samestep.sources.fingerprint import Recogniser
from samestep.sources.opening import open_stream
from samestep.state.rounds import RowSet


class Deferred(NamedTuple):
    """Data that is made only when it is needed, because making it needs its files."""

    make: Callable[[], Any]


class Reading:
    """How one source is read."""

    def __init__(self, name: str, data: Any, settings: Settings, source_count: int) -> None:
        self.name, self._data, self.source_count = name, data, source_count
        self.settings = settings.model_copy(update={"collate_fn": None})  # Workers get a copy, and do not need that.
        self.holdout = settings.holdout_of(name)
        self.pins: dict[str, str] = {}

    @property
    def is_open(self) -> bool:
        return "stream" in self.__dict__

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in ("layout", "recogniser")}

    @cached_property
    def stream(self) -> Stream:
        with retry_limit(self.settings.read_retries):
            self._data = open_stream(self._data.make() if isinstance(self._data, Deferred) else self._data)
            self._pinned: Stream = self._data.pinned(self.pins) if self.pins else self._data
        stream: Stream = self._pinned.for_loader(self.settings, self.name, self.format_1_rows(1))
        return stream

    def pin(self, pins: dict[str, str]) -> None:
        """Read the versions that a state has saved. With none, read those that the data was opened with."""
        is_same = pins == self.pins or (self.is_open and (pins or self._data.pins()) == self.stream.pins())
        self.pins = pins
        for name in () if is_same else ("stream", "layout", "sizes", "recogniser", "pack"):
            self.__dict__.pop(name, None)

    def open(self) -> Stream:
        return self.stream

    def under(self, name: str, settings: Settings, source_count: int) -> "Reading":
        """The same data as another loader read it."""
        self.open()
        return Reading(name, self._pinned, settings.model_copy(update={"holdout": self.holdout}), source_count)

    def once[T](self, question: str, answer: Callable[[], T]) -> T:
        """`answer()`, which depends on the data alone. If that is remote, one rank finds it for all."""
        if not (self.layout.is_remote and has_other_ranks()):
            return answer()
        data = self.name, self.recogniser.fingerprint, self.pack, self.holdout, self.allowance(1 / self.source_count)
        return cast(T, pickle.loads(shared(f"{question} of {data}", lambda: pickle.dumps(answer()))))

    def viewed(self, view: dict[str, Any] | None) -> "Reading":
        """With the units that a plan was made for."""
        if view is None or view == self.stream.view():
            return self
        viewed = copy.copy(self)
        viewed.__dict__ = {name: value for name, value in self.__dict__.items() if name not in ("layout", "sizes")}
        viewed.stream = self.stream.continued(view)
        return viewed

    def lanes(self, share: float) -> int:
        return max(round(self.settings.lanes * share), 1)

    def can_open(self) -> bool:
        """Whether the files are there, which those of a source without weight need not be."""
        with suppress(SamestepError):
            return bool(self.recogniser.fingerprint)
        return False

    def allowance(self, share: float) -> tuple[int, int]:
        """The lanes, and the rows of a round, that a source with this share of the mix may have."""
        rows = self.settings.shuffle_buffer
        # best_fit pads a round's last samples, so even a small source needs the rows for many.
        least = min(self.pack.seq_length // 4, rows) if self.pack and self.pack.method == "best_fit" else 1
        return self.lanes(share), max(round(rows * share), least, 1)

    @cached_property
    def pack(self) -> Pack | None:
        return packing_of(self.stream, self.settings.pack)

    @cached_property
    def layout(self) -> Layout:
        return self.stream.layout()

    @cached_property
    def sizes(self) -> Ints:
        """Each unit's stored bytes. One of unknown size counts as an average one, and an empty one as one byte."""
        files = self.layout.files or ()
        sizes = np.array([-1 if file.size is None else file.size for file in files] or [-1] * self.stream.units)
        known = sizes[sizes >= 0]
        return np.maximum(np.where(sizes < 0, int(known.sum()) // max(len(known), 1), sizes), 1)

    @cached_property
    def recogniser(self) -> Recogniser:
        return Recogniser(self.stream, self.name, self.settings, self.layout.files)

    def stream_of(self, row_set: RowSet) -> Stream:
        return (row_set != "all" and self.stream.format_1_rows(dropped=row_set == "dropped")) or self.stream

    def locate(self, stream: Stream, visit: Visit, pass_index: int, row: int, number: int) -> tuple[str, int]:
        """Where people find an extent's row, given its stored number or -1."""
        found = self.layout.locate(visit, number) if number >= 0 else None
        if found is None and visit.start:
            return f"{stream.unit_name(visit.unit)}, from byte {visit.start}", row
        return found or stream.locate(visit.unit, number if number >= 0 else row, pass_index)

    def format_1_lanes(self, units: int) -> int:
        """Format 1 divided a mix's lanes and its buffer evenly."""
        return min(max(self.settings.lanes // self.source_count, 1), units)

    def format_1_rows(self, lanes: int) -> int:
        return max(self.settings.shuffle_buffer // self.source_count, lanes)
