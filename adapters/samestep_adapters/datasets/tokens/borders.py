"""Where the rows of a token file begin. That follows from the file alone, wherever reading starts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np

from samestep.errors import Damaged
from samestep.order.arrays import Ints
from samestep_adapters.datasets.tokens.arrays import StoredArray

_WINDOW_ROWS = 2048
_SCANNED_TOKENS = 1 << 16


class Borders(ABC):
    """Places are counted in tokens. The file's end is the last border."""

    @abstractmethod
    def after(self, start: int, rows: int, place: int | None) -> Iterator[Ints]:
        """The borders from the first one at or after `start` on, without those of so many `rows`.

        `place` is the first border to give, if it is known. Before asking for more, a caller sets `needed_from`.
        """

    @abstractmethod
    def rows_before(self, start: int) -> int: ...

    needed_from = 0
    """The tokens before this place will not be read."""


class Listed(Borders):
    """Rows whose borders can be looked up by number. `places(a, b)` gives the borders a to b, both included."""

    def __init__(self, places: Callable[[int, int], Ints], rows: int, tokens: int) -> None:
        self._places, self._rows, self._tokens = places, rows, tokens

    def after(self, start: int, rows: int, place: int | None) -> Iterator[Ints]:
        first = self.rows_before(start) + rows
        for row in range(first, self._rows, _WINDOW_ROWS):
            yield self._window(row)[row > first :]

    def rows_before(self, start: int) -> int:
        """Looks where rows of even length would be, which takes few requests, and halves the range if that fails."""
        if not start:
            return 0
        low, high, low_place, high_place, tries = 0, self._rows, 0, self._tokens, 0
        while high - low > _WINDOW_ROWS:
            share = 0.5 if tries % 3 == 2 else (start - low_place) / max(high_place - low_place, 1)
            row = min(max(low + int(share * (high - low)) - _WINDOW_ROWS // 2, low + 1), high - _WINDOW_ROWS)
            places, tries = self._window(row), tries + 1
            if start <= places[0]:
                high, high_place = row - 1, int(places[0])
            elif start > places[-1]:
                low, low_place = row + _WINDOW_ROWS, int(places[-1])
            else:
                return row + int(places.searchsorted(start))
        return min(low + int(self._window(low).searchsorted(start)), self._rows)

    def _window(self, row: int) -> Ints:
        places = self._places(row, min(row + _WINDOW_ROWS, self._rows))
        require_ascending(places, self._tokens)
        if not row and places[0]:
            raise Damaged("Its index is damaged: the first document does not begin at the first token.")
        return places


class Ended(Borders):
    """Documents that end in a certain token. A block of `block_tokens` without that token ends a row too."""

    def __init__(self, tokens: StoredArray, end_id: int, block_tokens: int) -> None:
        self._tokens, self._end_id, self._block = tokens, end_id, block_tokens

    def after(self, start: int, rows: int, place: int | None) -> Iterator[Ints]:
        start = start if place is None else place
        if not start:
            yield np.zeros(1, np.int64)
        step, length = -(-_SCANNED_TOKENS // self._block) * self._block, self._tokens.length
        for first in range(max(start - 1, 0) // self._block * self._block, length, step):
            stop = min(first + step, length)
            self._tokens.hold(min(max(self.needed_from, start), first), stop)
            ends = np.flatnonzero(self._tokens.read(first, stop) == self._end_id)
            unended = np.flatnonzero(np.bincount(ends // self._block, minlength=(stop - first) // self._block) == 0)
            found = [first + ends + 1, first + (unended + 1) * self._block, np.full(int(stop == length), length)]
            places = np.unique(np.concatenate(found))
            yield places[places >= start]

    def rows_before(self, start: int) -> int:
        count = 0
        for places in self.after(0, 0, None):
            count += int(places.searchsorted(start))
            if len(places) and places[-1] >= start:
                break
            self.needed_from = self._tokens.length
        return count


def evenly(tokens: int, row_tokens: int) -> Listed:
    """Rows of one length, and a shorter one at the end."""
    return Listed(lambda a, b: np.minimum(np.arange(a, b + 1) * row_tokens, tokens), -(-tokens // row_tokens), tokens)


def require_ascending(values: Ints, most: int) -> None:
    if values[0] < 0 or values[-1] > most or (values[1:] < values[:-1]).any():
        raise Damaged("Its index is damaged: the documents do not follow each other.")
