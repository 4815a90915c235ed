"""Carries one source over a revision: takes what is left of its pass, removes what is gone, and adds what is new."""

from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np

from samestep.errors import Changed, ConfigError, SamestepError, StateError
from samestep.feeds.indexed_passes import OTHER_VALUES, current_pass
from samestep.feeds.stream import starts
from samestep.feeds.stream.courses import Courses
from samestep.feeds.stream.intake import Intake
from samestep.feeds.stream.lanes import Lanes
from samestep.feeds.stream.leftovers import Left, Taken, taken_by_extent, what_is_left
from samestep.feeds.stream.reading import Reading
from samestep.feeds.stream.requests import Trip
from samestep.feeds.stream.resuming import resumed
from samestep.feeds.stream.rounds import Rounds
from samestep.feeds.stream.trained import Rest, later_rows, trained_of
from samestep.order.arrays import Ints
from samestep.order.packing import Pack
from samestep.runtime.settings import Settings
from samestep.sources import ROW_OPTIONS
from samestep.sources.file_lists import FileChanges
from samestep.state.envelope import differences
from samestep.state.loader import Before, Fingerprint, SourceState
from samestep.state.rounds import BadUnit, RoundStart, Trained
from samestep.transforms.chat import holds_chat

_AFRESH = "Put the data back as it was. Or start it afresh: in a mix, give the source another name."


def revised(saved: SourceState, reading: Reading, share: float) -> tuple[SourceState, list[str]]:
    """The state under the present data and settings, and what a user should know of that."""
    assert saved.before is not None
    fresh = SourceState(name=reading.name, data=reading.recogniser.fingerprint, samples=saved.samples, passes=0)
    if saved.data is None or not saved.samples:
        return fresh, []
    epoch = saved.before.epoch
    old = reading.under(saved.before.name, _settings_of(saved.before, reading.settings), saved.before.sources)
    saved = _of_indexed(saved, old) if saved.round is None else _with_content(saved, old)
    assert saved.round is not None and saved.data is not None
    start = _restarted(saved.round, saved.samples, old.settings, reading.settings)
    if not (plan := saved.round.plan):
        changes = {"round": start, "passes": saved.passes}
        return fresh.model_copy(update=changes), _file_findings(saved.data, reading)

    courses, taken = Courses(plan), {}
    if saved.content:
        intake = Intake.of_saved(saved.content, courses)
        segments, _ = intake.segments(saved.round, courses, old.name, old.settings)
        taken = taken_by_extent(intake, segments, saved.samples * _cells(old.settings))
    files = _compared(saved.data, reading, _probes(courses, taken))
    reading = reading.viewed(plan.view)
    places = files.places if files else np.arange(min(plan.units, reading.stream.units))
    courses.require_sound(len(places), saved.round.cursors)
    trip = Trip.of(saved.round, old.name, old.settings.seed)
    left = what_is_left(saved.round, courses, trip, reading.sizes[places], taken)
    bad_units = _bad_units(saved.bad_units, places, start.pass_index)
    changed, units = files.changed if files else [], reading.stream.units
    if epoch > start.pass_index:
        places, changed, units = np.where(np.isin(places, changed), -1, places), [], 0
    left, again = _among_present(left, places, units, changed, bad_units)
    left, notes = _under_present_steps(left, saved.data, reading)
    if (
        saved.content
        and (before := old.settings.pack)
        and _truncates_anew(replace(before, method=saved.content.method), reading)
    ):
        parts = [p._replace(remnant=p.remnant and p.remnant._replace(is_truncated_anew=True)) for p in left.parts]
        left = left._replace(parts=parts)
    notes = _other_findings(saved.data, reading) + notes
    if len(left.whole_units) or left.parts:
        start = starts.dealt(start, reading, left, share)
    else:
        start = starts.after_plan(start) or starts.next_pass(start, start.cells, _cells(reading.settings))
    if files:
        notes = [*files.findings(), *_changed_file_notes(files, left, again), *notes]
        bad_units = [bad for bad in bad_units if bad.unit not in files.changed]
    passes = max(saved.passes, start.pass_index)
    data = reading.recogniser.fingerprint
    return fresh.model_copy(update={"data": data, "round": start, "bad_units": bad_units, "passes": passes}), notes


def _settings_of(before: Before, present: Settings) -> Settings:
    try:
        return Settings.of(
            dict(present.model_dump(include={"timeout", "read_retries", "skip_bad_units"})) | before.order
        )
    except ConfigError as error:
        raise StateError(f"The state is damaged: {error} Use another checkpoint.") from None


def _cells(settings: Settings) -> int:
    return settings.pack.seq_length if settings.pack else 1


def _with_content(saved: SourceState, old: Reading) -> SourceState:
    """A state of format 1 does not say what its open round holds, so that round is read here."""
    cell, start = saved.samples * _cells(old.settings), saved.round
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
    start = starts.dealt(start, viewed, Left(np.arange(viewed.stream.units), []), 1.0)
    return saved.model_copy(update={"round": start, "data": old.recogniser.fingerprint})


def _restarted(start: RoundStart, samples: int, old: Settings, new: Settings) -> RoundStart:
    """A start without a plan, at a sample's border, counted in the new samples' cells."""
    first, length = start.pass_start_cells // _cells(old), start.previous_pass_samples
    # Until a pass ends, its progress is measured against the one before. What is left of that is counted anew.
    length += (max(first + length - samples, 0) * (_cells(old) - _cells(new))) // _cells(new)
    return RoundStart(
        pass_index=start.pass_index,
        number=start.number + 1 if start.plan else start.number,
        cells=samples * _cells(new),
        pass_start_cells=first * _cells(new),
        previous_pass_samples=min(length, first * _cells(new)),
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
        f"alone, without take(), skip() or interleaving. Indexed data can only grow at its end. {_AFRESH}"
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


def _under_present_steps(left: Left, saved: Fingerprint, reading: Reading) -> tuple[Left, list[str]]:
    """Marks hold only under the same pipeline, and the token ranges of cut documents only under the same transforms."""
    now, parts, cut = reading.recogniser.fingerprint, [], 0
    has_same_tokens = _without_packing(saved.transforms) == _without_packing(now.transforms)
    for part in left.parts:
        if (
            (remnant := part.remnant)
            and remnant.given
            and saved.identity.get("pipeline") != now.identity.get("pipeline")
        ):
            raise StateError(
                f"The steps of {reading.name!r} were {saved.identity.get('pipeline')!r:.300}, and are now "
                f"{now.identity.get('pipeline')!r:.300}. They do not tell which stored row a row comes from, so the "
                f"revision cannot tell which rows are left. {_AFRESH}"
            )
        if remnant and not (has_same_tokens and reading.settings.pack):
            (stored, count), (given, more) = _uncut(remnant.stored), _uncut(remnant.given)
            check, cut = remnant.check if has_same_tokens else None, cut + count + more
            part = part._replace(remnant=remnant._replace(stored=stored, given=given, check=check))
        parts.append(part)
    note = f"{cut:,} documents were trained on in part and come again whole, because their tokens are other ones now"
    return Left(left.whole_units, parts), [note] if cut else []


def _without_packing(transforms: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Chat data notes its packing method, which changes no token."""
    return [each | {"cut_anywhere": None} for each in transforms]


def _truncates_anew(before: Pack, reading: Reading) -> bool:
    """Whether examples keep their starts, but may end elsewhere. best_fit's "split" leaves out pieces in between."""
    if (now := reading.pack) is None or any((p.method, p.overflow) == ("best_fit", "split") for p in (before, now)):
        return False
    return before != now and bool(before.overflow or now.overflow or holds_chat(reading.stream))


def _uncut(trained: Trained | None) -> tuple[Trained | None, int]:
    """Without the rows that were trained on in part, and their number."""
    if trained is None:
        return None, 0
    done: dict[int, Rest] = {row: rest for row, rest in later_rows(trained).items() if not rest.ranges}
    return trained_of(trained.before, done), len(later_rows(trained)) - len(done)


def _file_findings(saved: Fingerprint, reading: Reading) -> list[str]:
    return reading.recogniser.compare_files(saved).findings() if saved.file_ids is not None else []


def _other_findings(saved: Fingerprint, reading: Reading) -> list[str]:
    """What has changed besides the files."""
    now = reading.recogniser.fingerprint
    found = [differences(a or {}, b or {}) for a, b in zip_longest(saved.transforms, now.transforms)]
    found.append(differences(*({"pipeline": each.identity.get("pipeline")} for each in (saved, now))))
    if saved.identity.get("length") and saved.identity != now.identity:
        added = now.identity["length"] - saved.identity["length"]
        found.append(f"{added:,} rows are new" if added else OTHER_VALUES)
    return list(filter(None, found))


def _changed_file_notes(files: FileChanges, left: Left, again: list[int]) -> list[str]:
    done = np.setdiff1d(files.changed, left.whole_units).astype(np.int64)
    cases = {
        "read in part before, so these come again whole, and rows of them repeat": again,
        "finished before, so these come in the next pass": done.tolist(),
    }
    return [f"{case}: {files.names(units)}" for case, units in cases.items() if units]
