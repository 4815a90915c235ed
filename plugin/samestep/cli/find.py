"""`samestep find`: the steps that train on a file's row."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from tqdm import tqdm

from samestep.cli.history import history
from samestep.cli.job import Job
from samestep.cli.steps import find_steps, skips_of_run, step_at
from samestep.errors import ConfigError
from samestep.feeds.stream.file_rows import FileRow
from samestep.feeds.stream.finding import Found, find_row
from samestep.feeds.stream.planner import Planner
from samestep.hooks.resume import Checkpoint
from samestep.loader.loader import Loader
from samestep.order.skips import Skips
from samestep.state.loader import LoaderState

_States = list[tuple[LoaderState, Checkpoint]]
_REASONS = {
    "filtered": "is dropped by a filter, and is never trained on",
    "held out": "is held out for validation, and is never trained on",
}


def report(options: Namespace) -> dict[str, Any]:
    job = Job(options)
    job.require_data()
    job.require_seed()
    if not (last := options.steps or job.steps_done):
        raise ConfigError("Pass --steps N to say how far to search, or a --checkpoint to search up to its step.")
    stop, ranges = find_steps(job, range(last, last + 1))[0].stop, skips_of_run(job)
    states = _between_revisions(job, stop)
    with job.loader(job.config.model_copy(update={"skip": ranges}), at=states[-1][1] if states else None) as loader:
        search, planner = _Search(job, loader, states, Skips(ranges), last, stop), loader.planner()
        rows = _rows(planner, options.file, options.row)
        sources = [search.of_source(source, row, planner) for source, row in rows]
    return {
        "framework": job.framework.title,
        "seed": job.seed,
        "file": rows[0][1].reading.stream.unit_name(rows[0][1].unit),
        "row": options.row,
        "first_step": step_at(job, search.start, last),
        "last_step": last,
        "steps_done": job.steps_done,
        "is_revised": search.is_revised,
        "searched_samples": search.searched,
        "steps": sorted({each["step"] for source in sources for each in source["samples"]} - {None}),
        "sources": sources,
    }


def _between_revisions(job: Job, stop: int) -> _States:
    """The checkpoints that were saved under the config that holds just before a position."""
    states = history(job, stop - 1)
    if job.saved and (end := next((each for each in job.saved.revisions if each.position >= stop), None)):
        return [each for each in states if each[0].position <= end.position and end not in each[0].revisions]
    return states


class _Search:
    def __init__(self, job: Job, loader: Loader, states: _States, skips: Skips, last_step: int, stop: int) -> None:
        self._job, self._loader, self._skips, self._last_step, self._stop = job, loader, skips, last_step, stop
        self.is_revised, self.searched = bool(loader.revisions), 0
        revised_at = loader.revisions[-1][0] if loader.revisions else 0
        self._history = [each for each in states if each[0].position >= revised_at]
        self.start = self._history[0][0].position if self._history and self.is_revised else 0
        is_missed = job.saved and any(revised_at < each.position < stop for each in job.saved.revisions)
        if is_missed or max(self.start, revised_at) >= stop or (job.config.revise_at or 0) > loader.position:
            raise ConfigError(
                f"The data was revised, so step {last_step} needs the config that was in force at it, and a checkpoint "
                "that was saved under that config. After a revision, the checkpoint must lie before the step."
            )

    def of_source(self, source: int, row: FileRow, planner: Planner) -> dict[str, Any]:
        planner.open(source)
        why = "filtered" if row.is_filtered() else "held out" if row.is_held_out(planner.rounds[source].saved) else None
        found = [] if why else self._found(source, row)
        name = sorted(self._job.config.data or ())[source]
        return {"name": name, "never": why, "samples": list(map(self._sample, found))}

    def _found(self, source: int, row: FileRow) -> list[Found]:
        """Two states tell whether the row was read between them. Only there is the stream read again."""
        spans, marks = [], [*([] if self.is_revised else [None]), *self._history, None]
        for first, after in pairwise(marks):
            start = first[0].step_start if first else 0
            stop = min(after[0].step_start, self._stop) if after else self._stop
            if start < stop and (after is None or self._is_between(source, row, first and first[0], after[0])):
                spans.append((first, self._skips.reached(start), self._skips.reached(stop)))
        found, total = [], sum(stop - start for _, start, stop in spans)
        with tqdm(desc="samestep: searching", total=total, unit=" samples", leave=False, disable=None) as bar:
            for first, start, stop in spans:
                if first:
                    self._loader.load_state_dict(first[1].required_state())
                found += find_row(self._loader.planner(start), source, row, stop, bar.update)
        self.searched += total
        return found

    def _is_between(self, source: int, row: FileRow, first: LoaderState | None, after: LoaderState) -> bool:
        if first and len(first.revisions) < len(after.revisions):
            return True  # A state from before a revision numbers the sources and their files otherwise.
        before = row.times_read(first.sources[source], at_most=False) if first else 0
        return row.times_read(after.sources[source], at_most=True) > before

    def _sample(self, found: Found) -> dict[str, Any]:
        index, skips = found.order_index, self._skips
        is_skipped = index is not None and skips.index(skips.position(index)) != index
        step = None if index is None or is_skipped else step_at(self._job, skips.position(index), self._last_step)
        return {
            "pass": found.pass_index + 1,
            "step": step,
            "index": index,
            "skipped": is_skipped,
            "tokens": found.tokens,
        }


def _rows(planner: Planner, file: str, row: int) -> list[tuple[int, FileRow]]:
    """The row in each source that has the file. A file is named by its path, or by the end of that."""
    units = [
        (source, reading, unit, reading.stream.unit_name(unit))
        for source, reading in enumerate(each.reading for each in planner.rounds)
        if reading.can_open()
        for unit in range(reading.stream.units)
    ]
    paths = {file, str(Path(file).absolute()), str(Path(file).resolve())}
    found = [each for each in units if each[-1] in paths] or [each for each in units if each[-1].endswith(f"/{file}")]
    if len(names := sorted({name for *_, name in found})) > 1:
        raise ConfigError(f"{file} may be {names[0]} or {names[1]}. Pass more of its path.")
    if not found:
        example = f", such as {units[0][-1]}" if units else ""
        raise ConfigError(f"No source has the file {file}. Name a file as `samestep show` does{example}.")
    return [(source, FileRow(reading, unit, row)) for source, reading, unit, _ in found]


def lines(report: dict[str, Any], options: Namespace) -> Iterator[str]:
    span = "steps {first_step} to {last_step}".format(**report)
    for source in report["sources"]:
        place = f"{source['name']}: {report['file']}, row {report['row']}"
        if source["never"] or not source["samples"]:
            yield f"{place} {_REASONS.get(source['never'], f'is in none of the {span}')}."
        else:
            yield place
            yield from (f"  pass {each['pass']}: {_where(each, report['steps_done'])}" for each in source["samples"])
    yield ""
    yield f"Searched {span}. This is the order under {report['framework']}, seed {report['seed']}."
    if report["is_revised"]:
        yield "The data was revised. For earlier steps, pass the config of that time, and its last step as --steps."


def _where(sample: dict[str, Any], steps_done: int) -> str:
    if sample["index"] is None:
        return "left out by packing, since it is empty, too long or has no answer that fits"
    tokens = ", tokens {} to {}".format(sample["tokens"][0], sample["tokens"][1] - 1) if sample["tokens"] else ""
    if sample["skipped"]:
        return f'left out by "skip", sample {sample["index"]}{tokens}'
    ahead = " (still to come)" * (0 < steps_done < sample["step"])
    return f"step {sample['step']}{ahead}, sample {sample['index']}{tokens}"
