"""Gives a round its plan and its size, and finds the start of the next."""

import math

import numpy as np

from samestep.feeds.stream.courses import Courses
from samestep.feeds.stream.leftovers import Left, what_is_left
from samestep.feeds.stream.pass_plans import format_1_plan, make_plan
from samestep.feeds.stream.reading import Reading
from samestep.feeds.stream.requests import Report, Trip
from samestep.state.loader import Holdout
from samestep.state.rounds import Cursor, Pace, RoundStart


def prepared(start: RoundStart, reading: Reading, share: float, holdout: Holdout | None) -> RoundStart:
    """A start from which a round can be read, for a source that has this share of the mix. It may open files."""
    if start.order == 1:
        plan = start.plan or format_1_plan(reading, start.pass_index)
        rows, cursors = reading.format_1_rows(plan.lanes), start.cursors or [Cursor()] * plan.lanes
        return start.model_copy(update={"plan": plan, "rows": rows, "cursors": cursors})
    if start.rows:
        return start
    lanes, rows = reading.allowance(share)
    if start.plan is None:
        start = dealt(start, reading, Left(np.arange(reading.stream.units), []), share, holdout)
    elif not 1 / 2 < lanes / start.plan.wanted_lanes < 2:
        viewed, trip = reading.viewed(start.plan.view), Trip.of(start, reading.name, reading.settings.seed)
        start = dealt(start, viewed, what_is_left(start, Courses(start.plan), trip, viewed.sizes), share, holdout)
    return start.model_copy(update={"rows": rows})


def dealt(start: RoundStart, reading: Reading, left: Left, share: float, holdout: Holdout | None) -> RoundStart:
    """The start with a new plan for what is left of its pass."""
    seed: list[int | str] = [reading.settings.seed, reading.name, "units", start.pass_index]
    seed += [start.number] if start.number else []
    plan = make_plan(reading, *left, *reading.allowance(share), seed, holdout.runs if holdout else [])
    return start.model_copy(update={"plan": plan, "rows": 0, "cursors": [Cursor()] * plan.lanes, "paces": []})


def following(start: RoundStart, reports: dict[int, Report], end_cells: int) -> RoundStart | None:
    """The start of the round after one that has read these blocks. None if the pass is over."""
    cursors = [reports[lane].cursor if lane in reports else None for lane in range(len(start.cursors))]
    after = {"number": start.number + 1, "cells": end_cells, "rows": 0}
    if not any(cursors):
        return after_plan(start.model_copy(update=after))
    has_paces = any(report.pace for report in reports.values())
    paces = [(cursor and reports[lane].pace) or Pace() for lane, cursor in enumerate(cursors) if has_paces]
    expansions = [start.expansion, *(reports[lane].expansion for lane in sorted(reports))]
    expansion = tuple(round(math.fsum(each)) for each in zip(*expansions, strict=True))
    return start.model_copy(update=after | {"cursors": cursors, "paces": paces, "expansion": expansion})


def after_plan(start: RoundStart) -> RoundStart | None:
    """A pass of format 1 ends with the rows that its release dropped."""
    if start.row_set != "format 1":
        return None
    return start.model_copy(update={"plan": None, "cursors": [], "paces": [], "row_set": "dropped"})


def next_pass(start: RoundStart, end_cells: int, sample_cells: int) -> RoundStart:
    return RoundStart(
        pass_index=start.pass_index + 1,
        cells=end_cells,
        pass_start_cells=end_cells,
        previous_pass_samples=end_cells // sample_cells - start.pass_start_cells // sample_cells,
        order=start.order,
        expansion=start.expansion,
    )
