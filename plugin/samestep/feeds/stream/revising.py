"""Carries one source over a revision: takes what is left of its pass, removes what is gone, and adds what is new."""

from dataclasses import replace

import numpy as np

from samestep.errors import Changed, ConfigError, SamestepError, StateError
from samestep.feeds.indexed_passes import current_pass
from samestep.feeds.stream import starts
from samestep.feeds.stream.courses import Courses
from samestep.feeds.stream.holdout import carried_over, chosen, require_same_holdout
from samestep.feeds.stream.intake import Intake
from samestep.feeds.stream.lanes import Lanes
from samestep.feeds.stream.leftovers import Left, Taken, taken_by_extent, what_is_untrained
from samestep.feeds.stream.reading import Reading
from samestep.feeds.stream.remnants import AFRESH, under_present_steps
from samestep.feeds.stream.requests import Trip
from samestep.feeds.stream.resuming import resumed
from samestep.feeds.stream.revision_notes import changed_file_notes, file_findings, other_findings
from samestep.feeds.stream.rounds import Rounds
from samestep.order.arrays import Ints
from samestep.runtime.settings import Settings
from samestep.sources import ROW_OPTIONS
from samestep.sources.file_lists import FileChanges
from samestep.state.loader import Before, Fingerprint, SourceState
from samestep.state.rounds import BadUnit, RoundStart


def revised(saved: SourceState, reading: Reading, share: float) -> tuple[SourceState, list[str]]:
    """The state under the present data and settings, and what a user should know of that."""
    assert saved.before is not None
    reading.pin({})
    fresh = SourceState(name=reading.name, data=reading.recogniser.fingerprint, samples=saved.samples, passes=0)
    if saved.data is None or not saved.samples:
        return fresh.model_copy(update={"holdout": chosen(reading)}), []
    require_same_holdout(saved, reading)
    epoch = saved.before.epoch
    old = reading.under(saved.before.name, _settings_of(saved.before, reading.settings), saved.before.sources)
    saved = _of_indexed(saved, old) if saved.round is None else _with_content(saved, old)
    assert saved.round is not None and saved.data is not None
    start = _restarted(saved.round, saved.samples, old.settings, reading.settings)
    if not (plan := saved.round.plan):
        files = _compared(saved.data, reading, {}) if saved.holdout else None
        holdout, held_notes = carried_over(saved, reading, files)
        changes = {"round": start, "passes": saved.passes, "holdout": holdout}
        return fresh.model_copy(update=changes), file_findings(saved.data, reading) + held_notes

    courses, taken = Courses(plan), {}
    if saved.content:
        intake = Intake.of_saved(saved.content, courses)
        segments, _ = intake.segments(saved.round, courses, old.name, old.settings)
        taken = taken_by_extent(intake, segments, saved.samples * old.settings.sample_cells)
    files = _compared(saved.data, reading, _probes(courses, taken))
    holdout, held_notes = carried_over(saved, reading, files)
    reading = reading.viewed(plan.view)
    places = files.places if files else np.arange(min(plan.units, reading.stream.units))
    courses.require_sound(len(places), saved.round.cursors)
    trip = Trip.of(saved.round, old.name, old.settings.seed)
    left = what_is_untrained(saved.round, courses, trip, reading.sizes[places], taken)
    bad_units = _bad_units(saved.bad_units, places, start.pass_index)
    changed, units = files.changed if files else [], reading.stream.units
    if epoch > start.pass_index:
        places, changed, units = np.where(np.isin(places, changed), -1, places), [], 0
    left, again = _among_present(left, places, units, changed, bad_units)
    packed = old.settings.pack and saved.content and replace(old.settings.pack, method=saved.content.method)
    left, notes = under_present_steps(left, saved.data, packed or None, reading)
    notes = other_findings(saved.data, reading) + notes + held_notes
    if len(left.whole_units) or left.parts:
        start = starts.dealt(start, reading, left, share, holdout)
    else:
        start = starts.after_plan(start) or starts.next_pass(start, start.cells, reading.settings.sample_cells)
    if files:
        notes = [*files.findings(), *changed_file_notes(files, left, again), *notes]
        bad_units = [bad for bad in bad_units if bad.unit not in files.changed]
    changes = {"data": reading.recogniser.fingerprint, "round": start, "bad_units": bad_units, "holdout": holdout}
    return fresh.model_copy(update=changes | {"passes": max(saved.passes, start.pass_index)}), notes


def _settings_of(before: Before, present: Settings) -> Settings:
    try:
        return Settings.of(
            dict(present.model_dump(include={"timeout", "read_retries", "skip_bad_units"})) | before.order
        )
    except ConfigError as error:
        raise StateError(f"The state is damaged: {error} Use another checkpoint.") from None


def _with_content(saved: SourceState, old: Reading) -> SourceState:
    """A state of format 1 does not say what its open round holds, so that round is read here."""
    cell, start = saved.samples * old.settings.sample_cells, saved.round
    if not saved.is_format_1 and (saved.content or (start and start.cells >= cell)):
        return saved
    lanes = Lanes([old])
    try:
        rounds = Rounds(old, resumed(saved.model_copy(update={"before": None}), old))
        while rounds.next.cells < cell:
            reports = {}
            for request in rounds.requests(0, 1.0, lambda lane: True):
                if isinstance(block := lanes.read(request), SamestepError):
                    raise block
                reports[request.lane] = block.report
            rounds.add(reports, [], [], [])
    except Changed as error:
        raise StateError(
            f"{error} This state is of format 1, which does not record enough to change a source's own data. Resume "
            "once with that data as it was, save a checkpoint, and revise from there."
        ) from None
    finally:
        lanes.close()
    return rounds.snapshot(saved.samples)()


def _of_indexed(saved: SourceState, old: Reading) -> SourceState:
    """Indexed data that is packed or mixed from here on. Its units are the rest of the pass's permutation."""
    assert saved.data is not None
    if old.stream.view() is None or not old.recogniser.continues(saved.data):
        raise _cannot_continue(saved.data, old)
    seed = old.settings.seed if old.settings.shuffle else None
    current = current_pass(saved, seed)
    start = RoundStart(pass_index=current.pass_index, cells=saved.samples, pass_start_cells=current.start)
    viewed = old.viewed({"legs": current.legs, "first": saved.samples - current.start})
    start = starts.dealt(start, viewed, Left(np.arange(viewed.stream.units), []), 1.0, None)
    return saved.model_copy(update={"round": start, "data": old.recogniser.fingerprint})


def _restarted(start: RoundStart, samples: int, old: Settings, new: Settings) -> RoundStart:
    """A start without a plan, at a sample's border, counted in the new samples' cells."""
    first, length = start.pass_start_cells // old.sample_cells, start.previous_pass_samples
    # Until a pass ends, its progress is measured against the one before. What is left of that is counted anew.
    length += (max(first + length - samples, 0) * (old.sample_cells - new.sample_cells)) // new.sample_cells
    return RoundStart(
        pass_index=start.pass_index,
        number=start.number + 1 if start.plan else start.number,
        cells=samples * new.sample_cells,
        pass_start_cells=first * new.sample_cells,
        previous_pass_samples=min(length, first * new.sample_cells),
        expansion=start.expansion,
        row_set=start.row_set,
    )


def _probes(courses: Courses, taken: dict[tuple[int, int], Taken]) -> dict[int, int]:
    return {courses[lane][place].unit: each.run.probe for (lane, place), each in taken.items() if each.run.probe}


def _compared(saved: Fingerprint, reading: Reading, probes: dict[int, int]) -> FileChanges | None:
    """None where the units are no files, and so must have kept their numbers."""
    if saved.units_are_files and reading.layout.files:
        probe, options = reading.layout.probe, reading.recogniser.fingerprint.identity.get(ROW_OPTIONS)
        files = reading.recogniser.compare_files(
            saved, lambda old, new: old in probes and probe(new) not in (0, probes[old])
        )
        is_read_alike = saved.identity.get(ROW_OPTIONS, options) == options
        return files if is_read_alike else files._replace(changed=np.sort(files.places[files.places >= 0]).tolist())
    if not reading.recogniser.continues(saved):
        raise _cannot_continue(saved, reading)
    return None


def _cannot_continue(saved: Fingerprint, reading: Reading) -> StateError:
    return StateError(
        f"The revision cannot tell which rows of {reading.name!r} are left, because it was saved with other "
        f"{'; '.join(reading.recogniser.differences(saved)) or 'data'}. Files can come and go only where each is read "
        f"alone, without take(), skip() or interleaving. Indexed data can only grow at its end. {AFRESH}"
    )


def _bad_units(bad_units: list[BadUnit], places: Ints, pass_index: int) -> list[BadUnit]:
    """The records by the present units' numbers. They cut nothing short any more: new extents find any damage anew."""
    kept = []
    for bad in bad_units:
        if bad.unit < len(places) and places[bad.unit] >= 0:
            is_current = bad.pass_index == pass_index or (bad.until_pass or pass_index + 1) > pass_index
            since = pass_index if is_current else bad.pass_index
            kept.append(bad._replace(unit=int(places[bad.unit]), pass_index=since, until_pass=since))
    return kept


def _among_present(
    left: Left, places: Ints, units: int, changed: list[int], bad_units: list[BadUnit]
) -> tuple[Left, list[int]]:
    """What is left by the present numbers, with what is new among so many `units`. Also the units that come again."""
    parts = [part._replace(unit=int(places[part.unit])) for part in left.parts if places[part.unit] >= 0]
    whole = places[left.whole_units]
    begun = {part.unit for part in parts} | {bad.unit for bad in bad_units}
    again = sorted(begun.intersection(changed).difference(whole.tolist()))
    whole = np.concatenate([whole[whole >= 0], np.setdiff1d(np.arange(units), places), np.array(again, np.int64)])
    return Left(np.sort(whole), [part for part in parts if part.unit not in again]), again
