"""How well a source can be shuffled and how its reading is spread, from its pass plan and its files' sizes."""

from collections.abc import Iterator

import numpy as np

from samestep.cli.terminal import counted, mib
from samestep.feeds.feed import SourcePlan
from samestep.feeds.stream.courses import Courses
from samestep.feeds.stream.pass_plans import Line, extent_sizes, lanes_that_fit
from samestep.order.arrays import Ints


class Spread:
    def __init__(self, source: SourcePlan) -> None:
        self._source, plan = source, source.plan
        self._line = Line(Courses(plan).line, dict(plan.parts))
        self._sizes: Ints | None = None
        self.lane_shares = [1 / plan.lanes] * plan.lanes
        """Each lane's share of a round."""
        if plan.borders:  # Only strata are paced by their bytes.
            self._sizes = extent_sizes(self._line, source.unit_bytes)
            self.lane_shares = (np.add.reduceat(self._sizes, plan.borders[:-1]) / self._sizes.sum()).tolist()

    @property
    def places(self) -> int:
        """How many lanes of equal size would mix as well as these do."""
        return round(1 / sum(share * share for share in self.lane_shares))

    def advice(self) -> Iterator[str]:
        """What would let a step draw on more places."""
        source, wanted = self._source, self._source.plan.wanted_lanes
        fitting = lanes_that_fit(wanted, source.layout)
        if self.places > fitting / 2:
            if fitting < wanted:
                yield (
                    f"An open file holds about {mib(source.layout.open_bytes())}, so only {fitting} of {wanted} lanes "
                    'are used. Write smaller row groups, or raise "lanes" if there is memory for more open files.'
                )
        elif self._sizes is None:
            yield f"It has only {counted(source.stream.units, 'unit')} to read side by side. Give it more files."
        else:
            largest = int(self._sizes.argmax())
            unit, share = int(self._line.units[largest]), self._sizes[largest] / self._sizes.sum()
            name, parts = source.stream.unit_name(unit), max(round(share * fitting), 2)
            if not source.layout.is_divisible(unit):
                yield (
                    f"{name} holds {share:.0%} of the bytes, and can only be read from front to back. Split it into "
                    f"{parts} files or more, or store it as Parquet or uncompressed JSONL."
                )
            elif not isinstance(source.layout.borders(unit), range):  # Lines can be cut anywhere.
                yield f"A row group of {name} holds about {share:.0%} of the bytes. Write smaller row groups."
