"""Chooses a stream's held-out rows from all over its files, and finds them again after a revision."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import pairwise

import numpy as np

from samestep.errors import ConfigError, SamestepError, StateError
from samestep.feeds.stream.held_runs import first_pieces, only_held
from samestep.feeds.stream.pass_plans import ranks_by_name
from samestep.feeds.stream.reading import Reading
from samestep.order.arrays import offsets_of
from samestep.order.keys import key
from samestep.rows.digest import digest
from samestep.rows.filters import FILTERS
from samestep.runtime.faults import is_damage, read_error, retrying
from samestep.runtime.progress import tick
from samestep.runtime.seeding import seeded_call
from samestep.runtime.sharing import side_by_side
from samestep.runtime.workers import in_one_worker
from samestep.sources import PIECE_BYTES, StoredFile, Stream, Visit
from samestep.sources.file_lists import FileChanges
from samestep.sources.held_rows import HOLDOUT, too_few_rows
from samestep.state.loader import Fingerprint, Holdout, SourceState
from samestep.state.rounds import Held, HeldRun

_PLACES, _OPEN_AT_ONCE = 64, 8


def chosen(reading: Reading) -> Holdout | None:
    """None if the source has no holdout, or keeps it by itself. The choice depends on the data alone."""
    if not reading.holdout or reading.stream.held_out():
        return None
    _require_each_row_once(reading)
    runs = reading.once("the held-out rows", partial(_isolated, reading, partial(held_runs, reading)))
    return Holdout(rows=reading.holdout, runs=runs)


def changed_holdout(saved: SourceState, reading: Reading) -> list[str]:
    """A finding if a source that has been read had another holdout."""
    if not (saved.data and (saved.round or saved.samples)):
        return []
    before = saved.holdout.rows if saved.holdout else saved.data.identity.get(HOLDOUT, 0)
    finding = f"holdout of {reading.name!r}: it was {before} rows and is now {reading.holdout}"
    return [] if before == reading.holdout else [finding + ", which not even a revision accepts" * bool(saved.samples)]


def require_same_holdout(saved: SourceState, reading: Reading) -> None:
    if found := changed_holdout(saved, reading):
        raise StateError(
            f"A source that has been trained on must keep its holdout, but there is a change in the {found[0]}. Put "
            'it back. A source without a holdout can get "validation" data of its own.'
        )


def require_sound(holdout: Holdout, units: int) -> None:
    """Refuse saved runs that no stream of so many units can have."""
    present = [run for run in holdout.runs if run.unit is not None]
    if not (
        sum(run.held.rows for run in holdout.runs) == holdout.rows
        and all((run.unit or 0) < units and (run.stop is None or run.start < run.stop) for run in present)
        and all(a.unit != b.unit or (a.stop is not None and a.stop <= b.start) for a, b in pairwise(present))
    ):
        raise StateError("The state is damaged: its holdout does not fit the data. Use another checkpoint.")


def carried_over(saved: SourceState, reading: Reading, files: FileChanges | None) -> tuple[Holdout | None, list[str]]:
    """The same rows among the present files, and what a user should know."""
    assert saved.data is not None
    if saved.holdout is None:
        return None, []
    require_sound(saved.holdout, len(files.places) if files else reading.stream.units)
    _require_each_row_once(reading)
    runs = _isolated(reading, partial(_found_again, reading, saved.holdout.runs, saved.data, files))
    gone = sum(run.held.rows for run in runs if run.unit is None)
    note = f"{gone:,} held-out rows are in files that are gone, and stay held out if those files return"
    return saved.holdout.model_copy(update={"runs": runs}), [note] if gone else []


def _require_each_row_once(reading: Reading) -> None:
    paths = [file.path for file in reading.layout.files or ()]
    if reading.stream.untransformed().repeats_rows or len(set(paths)) < len(paths):
        raise ConfigError(
            f"{reading.name!r} cannot have a holdout: a pass over it repeats rows, so copies of the held-out ones "
            'would be trained on. Remove any repeat(), stopping_strategy="all_exhausted" or file that is listed twice, '
            'and use the weights of a mix instead. Or give the source "validation" data of its own.'
        )


def held_runs(reading: Reading) -> list[HeldRun]:
    """Equal numbers of rows at places that are spread evenly over the bytes. What one lacks, the others make up."""
    places = _spread(reading, min(reading.holdout, _PLACES))
    wanted, found, spent = Counter[tuple[int, int]](), dict[tuple[int, int], HeldRun | None](), set[tuple[int, int]]()
    while missing := reading.holdout - sum(run.held.rows for run in found.values() if run):
        places = [place for place in places if place not in spent] or _untried(reading, set(found), missing)
        if not places:
            raise too_few_rows(reading.holdout, repr(reading.name), reading.holdout - missing)
        added = Counter(places[number * len(places) // missing] for number in range(missing))
        wanted.update(added)
        starts = sorted({*wanted, *places})
        stops = {place: after[1] for place, after in pairwise(starts) if place[0] == after[0]}
        visits = [(Visit(*place, stops.get(place), PIECE_BYTES), wanted[place]) for place in added]
        found |= zip(added, _each(reading, lambda each: _run_at(reading, *each), visits), strict=True)
        spent |= {place for place in added if not (run := found[place]) or run.held.rows < wanted[place]}
    return [run for _, run in sorted(found.items(), key=lambda pair: pair[0]) if run]


def _spread(reading: Reading, count: int) -> list[tuple[int, int]]:
    """Units, each with a byte at which it can be entered. A large file comes several times."""
    units = np.argsort(ranks_by_name(reading))
    offsets = offsets_of(reading.sizes[units])
    targets = [int(offsets[-1]) * (2 * number + 1) // (2 * count) for number in range(count)]

    def place_at(target: int) -> tuple[int, int]:
        at = int(offsets.searchsorted(target, side="right")) - 1
        unit = int(units[at])
        borders = reading.layout.borders(unit) if reading.layout.is_divisible(unit) else ()
        before = bisect_right(borders, target - int(offsets[at]))
        return unit, borders[before - 1] if before else 0

    return _each(reading, place_at, targets)


def _untried(reading: Reading, tried: set[tuple[int, int]], count: int) -> list[tuple[int, int]]:
    left = [(unit, 0) for unit in np.argsort(ranks_by_name(reading)).tolist() if (unit, 0) not in tried]
    return left[:: max(len(left) // max(min(count, len(tried)), 1), 1)]


def _run_at(reading: Reading, visit: Visit, count: int) -> HeldRun | None:
    """The first rows of a visit. There are fewer than `count` if it ends before."""
    stream, rows, stored, stop, is_numbered = reading.stream, 0, 0, visit.stop, True
    with closing(first_pieces(stream, visit)) as pieces, _until_damage(reading):
        for found, _, trace in pieces:
            tick()
            numbers = trace.numbers if trace else None
            is_numbered &= numbers is not None or not len(found)
            if taken := min(len(found), count - rows):
                rows, stored = rows + taken, 0 if numbers is None else int(numbers[taken - 1]) + 1
                stop = (trace and trace.reach) or visit.stop
            if rows == count:
                break
    if not rows:
        return None
    stop = stop and min(stop, visit.stop or stop)
    size, held = int(reading.sizes[visit.unit]), Held(rows, stored if is_numbered else None)
    run = HeldRun(visit.unit, visit.start, stop if stop and stop < size else None, held, _file(reading, visit.unit), "")
    run = run._replace(digest=_digest(stream, run))
    if not is_numbered and run.digest != _digest(stream, run, 1):
        raise ConfigError(
            f"{reading.name!r} cannot have a holdout: {stream.unit_name(visit.unit)} begins with other rows each time "
            "it is read, so held-out rows might come back in training. Leave shuffling and random changes to samestep "
            'and the collate_fn, or give the source "validation" data of its own.'
        )
    return run


@contextmanager
def _until_damage(reading: Reading) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (reading.settings.skip_bad_units and is_damage(error)):
            raise


def _digest(stream: Stream, run: HeldRun, pass_index: int = 0) -> str:
    """Of the rows before any transform, so that it holds under another tokenizer."""
    stream = stream.untransformed()

    def read() -> list[str]:
        pieces = only_held(stream, run, pass_index)
        return [digest(rows[at : at + 1]) for rows, _, _ in pieces for at in range(len(rows))]

    return f"{key(*(read() if stream.pure else seeded_call(pass_index, read))):x}"


def _file(reading: Reading, unit: int) -> str:
    """Tells a file again that was gone for a while: its size, its content where that is cheap, and its name."""
    if not (files := reading.layout.files):
        return ""
    return f"{files[unit].signature} {reading.layout.probe(unit):x} {_name(files[unit])}"


def _name(file: StoredFile) -> str:
    return f"{key(file.path.rpartition('/')[2]):x}"


def _found_again(reading: Reading, runs: list[HeldRun], saved: Fingerprint, files: FileChanges | None) -> list[HeldRun]:
    changed = set(files.changed if files else ())
    if files:
        runs = [_moved(run, reading, files) for run in runs]
        homes = {file: _new_homes(file, reading, files) for file in {run.file for run in runs if run.unit is None}}
        runs = _each(reading, lambda run: _returned(run, reading, *homes[run.file]) if run.unit is None else run, runs)
    doubtful = [run for run in runs if run.unit is not None and (run.unit in changed or run.held.stored is None)]
    _require_same_rows(reading, doubtful, saved)
    return runs


def _moved(run: HeldRun, reading: Reading, files: FileChanges) -> HeldRun:
    if run.unit is None or (unit := int(files.places[run.unit])) < 0:
        return run._replace(unit=None)
    return run._replace(unit=unit, file=_file(reading, unit) if unit in files.changed else run.file)


def _new_homes(file: str, reading: Reading, files: FileChanges) -> tuple[int | None, list[int]]:
    """Among the new files, the one that is a file that was gone. Also all that have its name."""
    new = {unit: files.files[unit] for unit in files.new.tolist()}
    content, _, name = file.rpartition(" ")
    signature, _, probe = content.rpartition(" ")
    namesakes = [unit for unit, each in new.items() if _name(each) == name]
    alike = (unit for unit in (namesakes if probe == "0" else new) if new[unit].signature == signature)
    return next((unit for unit in alike if f"{reading.layout.probe(unit):x}" == probe), None), namesakes


def _returned(run: HeldRun, reading: Reading, same_file: int | None, namesakes: list[int]) -> HeldRun:
    """A file may have been repaired or have grown while it was gone. Then only the rows tell."""
    for unit in namesakes if same_file is None else [same_file]:
        found = run._replace(unit=unit, file=_file(reading, unit))
        if unit == same_file or _digest(reading.stream, found) == run.digest:
            return found
    return run


def _require_same_rows(reading: Reading, runs: list[HeldRun], saved: Fingerprint) -> None:
    before, now = (_row_pickers(each) for each in (saved, reading.recogniser.fingerprint))
    for run, found in zip(runs, _each(reading, lambda run: _digest(reading.stream, run), runs), strict=True):
        if found != run.digest or not (run.held.stored or before == now):
            raise StateError(
                f"{reading.stream.unit_name(run.unit or 0)} holds {run.held.rows:,} held-out rows, which are no longer "
                "found in their place, so they might be trained on. Put that file and its filters and maps back as "
                "they were, or remove the file. New rows can go into a new file."
            )


def _row_pickers(data: Fingerprint) -> list[object]:
    """The filters and the named transforms, which decide which rows a source gives."""
    return [data.identity.get(FILTERS), *(each for each in data.transforms if "transform" in each)]


def _isolated[T](reading: Reading, function: Callable[[], T]) -> T:
    """User code that opens a file at first use must not run here and then share that file with forked workers."""
    if reading.stream.pure:
        return function()
    call = partial(seeded_call, 0, function)
    return in_one_worker(call, reading.settings.timeout) if reading.settings.num_workers else call()


def _each[T, R](reading: Reading, function: Callable[[T], R], items: list[T]) -> list[R]:
    def attempt(item: T) -> R:
        try:
            return retrying(partial(function, item), reading.settings.read_retries)
        except SamestepError:
            raise
        except Exception as error:
            raise read_error(f"the held-out rows of {reading.name!r}", error, "Remove the cause.") from None

    if reading.stream.pure and reading.layout.is_remote:
        return side_by_side(attempt, items, _OPEN_AT_ONCE)
    return list(map(attempt, items))
