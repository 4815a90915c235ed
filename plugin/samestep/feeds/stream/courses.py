"""From a pass plan to each lane's course: the extents that it reads, in their order."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from samestep.errors import StateError
from samestep.order.arrays import Ints
from samestep.order.keys import key, permutation, permute
from samestep.state.packed import unpacked_ints
from samestep.state.rounds import Cursor, Extent, PassPlan


@dataclass(frozen=True)
class Course:
    units: Ints
    parts: dict[int, Extent]
    """The extents that are no whole unit, by their place in the course."""
    places: Ints
    """Each extent's place in the plan's line."""

    def __len__(self) -> int:
        return len(self.units)

    def __getitem__(self, place: int) -> Extent:
        return self.parts.get(place) or Extent(int(self.units[place]))


class Courses:
    """The courses of a plan's lanes. Each is worked out when it is first asked for."""

    def __init__(self, plan: PassPlan) -> None:
        self.plan, self._parts = plan, dict(plan.parts)
        self._known: dict[int, Course] = {}

    @cached_property
    def line(self) -> Ints:
        return unpacked_ints(self.plan.line)

    def __getitem__(self, lane: int) -> Course:
        if lane not in self._known:
            self._known[lane] = self._course(lane)
        return self._known[lane]

    def require_sound(self, units: int, cursors: list[Cursor | None]) -> None:
        """Refuse a saved plan that no stream of so many units can have, and cursors that lie past it."""
        plan, line = self.plan, self.line
        borders, entries = plan.borders or range(plan.lanes + 1), plan.entries or range(plan.lanes)
        if not (
            len(borders) == len(entries) + 1 == plan.lanes + 1
            and (np.diff([*borders, len(line) + 1]) > 0).all()
            and ((line >= 0) & (line < units)).all()
            and all(place < len(line) and extent.unit == line[place] for place, extent in plan.parts)
            and plan.piece_rows
            and plan.wanted_lanes
            and len(cursors) == plan.lanes
            and all(at is None or at.extents_done < self.length(lane) for lane, at in enumerate(cursors))
        ):
            raise StateError("The state is damaged: its plan does not fit the data. Use another checkpoint.")

    def length(self, lane: int) -> int:
        plan = self.plan
        places = range(*plan.borders[lane : lane + 2]) if plan.borders else range(lane, len(self.line), plan.lanes)
        return len(places) + bool(plan.entries and plan.entries[lane])

    def places(self, lane: int) -> Ints:
        """The places in the line that a lane reads. What was open at a revision comes first."""
        plan, count = self.plan, len(self.line)
        if not plan.borders:
            places = np.arange(lane, count, plan.lanes)
            return permute(places, count, key(*plan.seed_parts)) if plan.seed_parts else places
        places = np.arange(plan.borders[lane], plan.borders[lane + 1])
        if plan.seed_parts:
            places = places[permutation(len(places), key(*plan.seed_parts, lane))]
        return places[np.argsort(~np.isin(places, self.remnants), kind="stable")] if self.remnants else places

    @cached_property
    def remnants(self) -> list[int]:
        return [place for place, extent in self._parts.items() if extent.remnant]

    def _course(self, lane: int) -> Course:
        places = self.places(lane)
        special = np.flatnonzero(np.isin(places, list(self._parts))).tolist() if self._parts else []
        parts = {at: self._parts[places[at]] for at in special}
        if self.plan.entries and (entry := self.plan.entries[lane]):
            first = min(sum(extent.remnant is not None for extent in parts.values()), len(places) - 1)
            whole = parts.get(first) or Extent(int(self.line[places[first]]))
            parts |= {first: whole._replace(start=entry), len(places): whole._replace(stop=entry)}
            places = np.append(places, places[first])
        return Course(self.line[places], parts, places)
