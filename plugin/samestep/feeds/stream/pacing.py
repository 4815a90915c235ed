"""How much each lane gives to a round, so that the round is bounded and strata end together."""

import math
import operator

from samestep.order.strata import Amount, round_share
from samestep.state.rounds import Pace, RoundStart

_ROW_BYTES, _LEAST_ROUND_BYTES = 12 << 10, 96 << 20
"""A round may hold this much for each row of `shuffle_buffer`, or else the second figure."""
_READ_PER_ROW = 32
"""Under a filter, a round reads at most so many times its rows."""
USUAL_EXPANSION = 4.0
"""About how many bytes of values a compressed byte gives."""


def round_bytes(rows: int, buffer_rows: int) -> float:
    """The most bytes of values in a round of a source that has so many rows of the buffer."""
    return max(buffer_rows * _ROW_BYTES, _LEAST_ROUND_BYTES) * min(rows / buffer_rows, 1)


def quotas(start: RoundStart, buffer_rows: int) -> tuple[list[Amount], float, float]:
    """Each lane's limits, the share of what it has left that a stratum reads, and the expansion that it assumes."""
    assert start.plan is not None
    is_open = [cursor is not None for cursor in start.cursors]
    rows, lanes = max(start.rows, start.plan.lanes), sum(is_open)
    if start.order == 1:
        return [Amount(rows // lanes, math.inf, math.inf)] * len(is_open), math.inf, 1.0
    size = round_bytes(rows, buffer_rows)
    most = Amount(rows, size, -(-_READ_PER_ROW * rows // start.plan.piece_rows))
    even = Amount(rows // lanes, size / lanes, most.pieces // lanes)
    expansion = _expansion(start)
    if not (start.paces and start.plan.borders):
        return [even] * len(is_open), 0.0 if start.plan.borders else math.inf, expansion
    left = [Amount(*pace[-3:]) if each else Amount(0, 0, 0) for pace, each in zip(start.paces, is_open, strict=True)]
    share = round_share(left, most)
    # A lane may have more rows than it expects, as when short rows follow long ones. So it may take twice its part.
    limits = [Amount(*(2 * min(share, 1) * own + add for own, add in zip(each, even, strict=True))) for each in left]
    return limits, share, expansion


def bytes_into_extent(start: RoundStart, lane: int, usual: float = USUAL_EXPANSION) -> int:
    """About how many stored bytes of its open extent a lane has read. The `usual` expansion holds until a file ends."""
    pace = start.paces[lane] if start.paces else Pace()
    return round(pace.spent - pace.spent_before + pace.expanded / _own_expansion(pace, _expansion(start, usual)))


def _expansion(start: RoundStart, usual: float = USUAL_EXPANSION) -> float:
    given, stored = start.expansion
    return given / stored if given and stored else usual


def _own_expansion(pace: Pace, usual: float) -> float:
    return pace.finished_given / pace.finished_stored if pace.finished_given and pace.finished_stored else usual


class Meter:
    """Counts what one block has read, and decides how far it goes."""

    def __init__(self, most: Amount, pace: Pace, total: int, share: float, expansion: float) -> None:
        self._rows, self._size, self._pieces = math.floor(most.rows), most.size, most.pieces
        self._spent, self._spent_before, self._expanded, self._into = pace[:4]
        self._total, self._expansion, self._before = total, _own_expansion(pace, expansion), pace
        self._allowed = share * self._left()
        self._seen, self._seen_bytes = Amount(0, 0, 0), 0.0
        self.finished = 0.0, 0.0
        """For `RoundStart.expansion`."""

    @property
    def is_full(self) -> bool:
        return self._rows <= 0 or self._size <= 0 or self._pieces <= 0

    def admit(self, piece: Amount, taken: int, length: float, *, is_stored: bool, most: float) -> int | None:
        """How many more rows of a piece the block takes, if it ends within the piece. None if it takes the rest.

        The rows lie evenly over the piece's `length`, so a lane of long rows gives none to some rounds.
        """
        rows, size, stored = int(piece.rows), piece.size, length if is_stored else length / self._expansion
        self._seen = Amount._make(map(operator.add, self._seen, piece))
        self._seen_bytes += stored
        into = 1.0 if self._allowed >= (1 - self._into) * stored else self._into + self._allowed / stored
        count = max(math.floor(into * rows + 0.5) - taken, 0)
        fitting = math.ceil(self._size * rows / size) if size and self._size < math.inf else rows
        if count > (limit := int(min(self._rows, fitting, most))):
            count, into = limit, max((taken + limit) / rows, self._into)
        step = into - self._into
        self._allowed = max(self._allowed - step * stored, 0.0)
        self._spent += step * length * is_stored
        self._expanded += step * length * (not is_stored)
        self._rows, self._size = self._rows - count, self._size - size * count / max(rows, 1)
        self._into = into % 1
        self._pieces -= piece.pieces * (into == 1)
        return None if into == 1 else count

    def end_extent(self, stored_bytes: int, *, is_whole: bool) -> None:
        if self._expanded:
            self._spent += stored_bytes
            if is_whole:
                self.finished = self.finished[0] + self._expanded, self.finished[1] + stored_bytes
        self._spent_before, self._expanded, self._into = self._spent, 0.0, 0.0

    def pace(self) -> Pace:
        scale = self._left() / max(self._seen_bytes, 1e-6)
        # Fewer digits keep the state short.
        left = (float(f"{amount * scale:.4g}") for amount in self._seen)
        done = (round(amount, 3) for amount in (self._spent, self._spent_before, self._expanded))
        finished = (round(sum(each)) for each in zip(self._before[4:6], self.finished, strict=True))
        return Pace._make([*done, round(self._into, 7) % 1, *finished, *left])

    def _left(self) -> float:
        """A lane that is longer than it seemed takes a 32nd of what it has read for left, so that it keeps going."""
        done = self._spent + self._expanded / self._expansion
        return max(self._total - done, done / 32, 1.0)
