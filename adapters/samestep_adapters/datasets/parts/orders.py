"""Parts whose order decides which rows there are. They give the rows that `datasets` does, and can resume."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from samestep.order.arrays import Ints
from samestep.order.keys import key
from samestep.rows import Rows
from samestep.rows.tables import concat, take
from samestep.sources import Piece, Visit
from samestep_adapters.datasets.parts import Part
from samestep_adapters.datasets.parts.pieces import RowReader, compact, cut, never_skipped, row_reader

EACH_ROW_ONCE = "all_exhausted_without_replacement"
_READ_ROWS = 128
_DRAWS = 1000
"""So many places does `datasets` draw at once."""
_USUAL_DRAWS = 0xE5F5DD2768F988BD
"""What `_probe` gives under NumPy 2.4."""


class Interleaved(Part):
    """Parts that take turns of `turn_rows` rows, in a cycle or drawn by `generator`, until `strategy` says stop."""

    def __init__(
        self,
        children: Sequence[Part],
        strategy: str,
        turn_rows: int,
        probabilities: Sequence[float] | None = None,
        generator: Any = None,
    ) -> None:
        self.children, self._strategy, self._turn_rows = children, strategy, turn_rows
        self._probabilities, self._generator = probabilities, generator
        self.repeats_rows = strategy == "all_exhausted"
        draws = f", {list(map(float, probabilities))}, {_draws_of(generator)}" if probabilities is not None else ""
        self.label = f"interleave({strategy}{draws})"

    def read(self, visit: Visit, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        with never_skipped("interleave_datasets() or shuffle()"):
            yield from self._turns(mark, size, seed)

    def _turns(self, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        turn, trips, marks = mark or (0, [0] * len(self.children), [None] * len(self.children))
        trips, once = list(trips), self._strategy == EACH_ROW_ONCE
        is_over = any if self._strategy == "first_exhausted" else all

        def start(index: int, inner: Any) -> RowReader:
            return row_reader(self.children[index], inner, _READ_ROWS, key(seed, index, trips[index]))

        readers, choices = [start(index, inner) for index, inner in enumerate(marks)], self._choices(turn)
        while not is_over(trips):
            runs: list[Rows] = []
            while len(runs) < max(size // self._turn_rows, 1) and not is_over(trips):
                index, turn = next(choices), turn + 1
                if not (once and trips[index]):
                    runs.append(readers[index].take(self._turn_rows))
                    if not readers[index].has_rows():
                        trips[index] += 1
                        readers[index] = start(index, None)
            yield Piece(compact(runs), [turn, list(trips), [reader.mark for reader in readers]])

    def name(self, unit: int) -> str:
        return f"the interleaving that starts with {self.children[0].name(0)}"

    def _choices(self, turn: int) -> Iterator[int]:
        if self._probabilities is None:
            yield from (place % len(self.children) for place in itertools.count(turn))
        generator = copy.deepcopy(self._generator)
        generator.bit_generator.advance(turn)  # Each choice takes one draw.
        while True:
            yield from generator.choice(len(self.children), size=1000, p=self._probabilities).tolist()


class Buffered(Part):
    """A seeded `shuffle()`: fill a buffer, permute it, hand out all but half a buffer, and fill it again.

    A mark names the oldest filling that still has a row in the buffer. A resume starts there, with stand-ins for the
    rows that were held then: all of those have left by the time it reaches the mark.
    """

    def __init__(self, child: Part, buffer_size: int, generator: Any, table_rows: int | None) -> None:
        self.children, self._buffer_size, self._generator = [child], buffer_size, generator
        self._table_rows = table_rows
        self.label = f"shuffle({buffer_size}, {_draws_of(generator)})"

    def read(self, visit: Visit, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        with never_skipped("shuffle()"):
            yield from cut(lambda inner: self._fillings(inner, seed), mark, size)

    def _fillings(self, mark: Any, seed: int) -> Iterator[Piece]:
        first: list[Any] = [None, _save(self._generator), 0]
        (inner, state, held), done = mark or (first, 0)
        reader = row_reader(self.children[0], inner, self._table_rows or _READ_ROWS, seed)
        generator = _restore(state)
        buffer: Rows = []
        filled_at = np.full(held, -1)  # For each place in the buffer; stand-ins have -1 and no row in `buffer`.
        starts = {0: [inner, state, held]}
        for filling in itertools.count():
            fresh, leaving, staying, is_last = self._fill(reader, len(filled_at), generator)
            buffer, filled_at = concat([buffer, fresh]), np.append(filled_at, np.full(len(fresh), filling))
            rows = _pick(buffer, filled_at, leaving)
            buffer, filled_at = _pick(buffer, filled_at, staying), filled_at[staying]
            starts[filling + 1] = [reader.mark, _save(generator), len(filled_at)]
            if filling >= done:
                oldest = int(filled_at.min(initial=filling + 1))
                starts = {number: start for number, start in starts.items() if number >= oldest}
                yield Piece(rows, [starts[oldest], filling + 1 - oldest])
            if is_last:
                return

    def _fill(self, reader: RowReader, held: int, generator: Any) -> tuple[Rows, Ints, Ints, bool]:
        """Fresh rows to follow the `held` ones, the places that leave and that stay, and whether that was all."""
        fresh = reader.take(max(self._buffer_size - held, 1), whole_pieces=bool(self._table_rows))
        is_last = not len(fresh) or held + len(fresh) < self._buffer_size
        order = generator.permutation(held + len(fresh))
        leaving, staying = np.split(order, [len(order) - (0 if is_last else self._buffer_size // 2)])
        return fresh, leaving, staying, is_last


class Swapped(Buffered):
    """A seeded `shuffle()` of `datasets` before 5.1: each fresh row takes the place of a random one, which leaves."""

    def __init__(self, child: Part, buffer_size: int, generator: Any) -> None:
        super().__init__(child, buffer_size, generator, None)
        self.label += " of datasets before 5.1"

    def _fill(self, reader: RowReader, held: int, generator: Any) -> tuple[Rows, Ints, Ints, bool]:
        wanted = _DRAWS if held else self._buffer_size
        fresh, leaving = reader.take(wanted), []
        staying = list(range(held or len(fresh)))
        if held and len(fresh):
            for number, place in enumerate(generator.integers(0, held, _DRAWS)[: len(fresh)].tolist()):
                leaving.append(staying[place])
                staying[place] = held + number
        if is_last := len(fresh) < wanted:
            generator.shuffle(staying)
            leaving, staying = leaving + staying, []
        return fresh, np.array(leaving, np.int64), np.array(staying, np.int64), is_last


class Zipped(Part):
    """The columns of several parts side by side. `combine` gets as many rows from each as it still has."""

    def __init__(self, children: Sequence[Part], combine: Callable[[list[Rows]], Rows]) -> None:
        self.children, self.label, self._combine = children, "concatenate(axis=1)", combine

    def read(self, visit: Visit, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        pairs = enumerate(zip(self.children, mark or [None] * len(self.children), strict=True))
        readers = [row_reader(child, inner, size, key(seed, index)) for index, (child, inner) in pairs]
        with never_skipped("concatenate_datasets(axis=1)"):
            while any(map(len, runs := [reader.take(size) for reader in readers])):
                yield Piece(self._combine(runs), [reader.mark for reader in readers])


def _pick(buffer: Rows, filled_at: Ints, places: Ints) -> Rows:
    real = filled_at >= 0
    return take(buffer, (np.cumsum(real) - 1)[places[real[places]]])


def _draws_of(generator: Any) -> str:
    """Names what a generator will draw. NumPy may change its methods in any release, and a resume must notice that."""
    seed, probe = _save(generator)[0][:8], _probe()
    return str(seed) if probe == _USUAL_DRAWS else f"{seed} with the draws of NumPy variant {probe:016x}"


def _probe() -> int:
    generator, shards = np.random.Generator(np.random.PCG64(0)), list(range(100))
    generator.shuffle(shards)
    draws = [shards, generator.choice(3, size=1000, p=[0.2, 0.3, 0.5]).tolist()]
    draws += [generator.permutation(length)[:100].tolist() for length in (7, 1000, 70_000)]
    return key(str(draws))


def _save(generator: Any) -> list[Any]:
    state = generator.bit_generator.state
    return [f"{state['state']['state']:x}", f"{state['state']['inc']:x}", state["has_uint32"], state["uinteger"]]


def _restore(saved: list[Any]) -> np.random.Generator:
    bits: Any = np.random.PCG64(0)
    words = {"state": int(saved[0], 16), "inc": int(saved[1], 16)}
    bits.state = {"bit_generator": "PCG64", "state": words, "has_uint32": saved[2], "uinteger": saved[3]}
    return np.random.Generator(bits)
