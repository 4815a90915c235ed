"""`samestep plan`: each source's size, and what a run of so many steps takes from it."""

import math
import operator
import os
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samestep.cli.job import Job
from samestep.cli.plot import drawing
from samestep.cli.speed import speed
from samestep.cli.steps import find_steps, step_at
from samestep.cli.terminal import counted, table
from samestep.errors import ConfigError
from samestep.feeds.stream.bytes_read import share_read
from samestep.feeds.stream.courses import Courses
from samestep.feeds.stream.estimates import Size, count, estimate
from samestep.feeds.stream.planner import Planner
from samestep.feeds.stream.reading import Reading
from samestep.order.mixing import Phase, expected_caps, phase_after, phase_at, with_caps
from samestep.order.skips import Skips
from samestep.runtime.exchange import LocalExchange

_TRUSTED_MARGIN, _MUCH_UNSEEN = 0.03, 0.1


def report(options: Namespace) -> dict[str, Any]:
    job, last = Job(options), options.steps
    job.require_data()
    job.framework.check(job.config, job.launch)
    if last <= job.steps_done:
        raise ConfigError(f"The checkpoint is at step {job.steps_done} already. --steps is the last step of the run.")
    skips, positions = Skips(job.config.skip), find_steps(job, range(last, last + 1))[0].stop
    with job.loader(job.config) as loader:
        if (job.config.revise_at or 0) > loader.position:
            raise ConfigError(
                f"This config holds from position {job.config.revise_at} on. Pass a --checkpoint from there."
            )
        planner = loader.planner()
        start, stop = planner.anchor, skips.reached(positions)
        revision, names = planner.weighting.revision, sorted(job.config.data or ())
        sizes = _sizes(planner, names, stop, options)
        before = planner.turns.counts(start)
        done = {source: _passes_done(planner, source, size, bool(revision)) for source, size in sizes.items()}
        speeds = {source: speed(planner.rounds[source].reading) for source in sizes}
    most = planner.weighting.mix.max_passes
    limits = {
        source: before[source] + (cap - done[source]) * size.samples
        for source, size in sizes.items()
        if (cap := most[source]) and source not in planner.caps
    }
    caps = expected_caps(planner.weighting.phases, limits, planner.caps)
    phases = with_caps(planner.weighting.phases, caps)
    ends = _samples_at(phases, stop)

    def step(index: int) -> int | None:
        return step_at(job, skips.position(max(index, start)), last) if index < stop else None

    sources = {}
    for source, name in enumerate(names):
        if size := sizes.get(source):
            coming = max(min(ends[source], limits.get(source, math.inf)) - before[source], 0)
            passes = min(done[source] + coming / size.samples, most[source] or math.inf)
            figures = size._asdict() | {"rows_per_second": speeds[source][0], "tokens_per_second": speeds[source][1]}
        else:
            coming, passes, figures = 0, planner.rounds[source].saved.passes, dict.fromkeys(Size._fields)
        skipped = sum(
            _samples_at(phases, min(after, stop))[source] - _samples_at(phases, first)[source]
            for first, after in skips.behind(positions)
            if first >= start
        )
        coming = max(coming - skipped, 0)
        is_capped = source in planner.caps or done.get(source, 0) >= (most[source] or math.inf)
        sources[name] = figures | {
            "passes": passes,
            "samples_to_come": coming,
            "tokens_to_come": size and size.tokens and coming * size.tokens / size.samples,
            "max_passes": most[source],
            "cap_step": step(caps[source].index) if source in caps and not is_capped else None,
            "is_capped_already": is_capped,
        }
    in_run = [phase_at(phases, start), *(phase for phase in phases if start < phase.start < stop)]
    result = {
        "framework": job.framework.title,
        "exact": options.exact,
        "first_step": job.steps_done + 1,
        "last_step": last,
        "sources": sources,
        "phases": [{"step": step(each.start), "shares": dict(zip(names, each.shares, strict=True))} for each in in_run],
        "data_ends_at_step": next((step(phase.start) for phase in in_run if not any(phase.shares)), None),
        **_speed(job, list(sources.values())),
    }
    if options.plot:
        _write(options.plot, drawing(result["phases"], last))
    return result


def _sizes(planner: Planner, names: list[str], stop: int, options: Namespace) -> dict[int, Size]:
    """Of the sources that can get a share in the run. The others' files need not exist."""
    phases = [phase_at(planner.phases, planner.anchor), *(p for p in planner.phases if planner.anchor < p.start < stop)]
    sizes = {}
    for source, name in enumerate(names):
        if share := next((phase.shares[source] for phase in phases if phase.shares[source]), None):
            sizes[source] = size = _size(planner, planner.rounds[source].reading, share, options.exact)
            if not size.samples and size.margin:
                raise ConfigError(f"A sample of {name!r} has no rows. If its filters keep very few, pass --exact.")
            if not size.samples:
                raise ConfigError(f"A pass over {name!r} has no rows. Check its files, filters and holdout.")
    return sizes


def _size(planner: Planner, reading: Reading, share: float, is_exact: bool) -> Size:
    if is_exact:
        return count([reading], os.cpu_count() or 1, share)[0]
    # An estimate for the weight "size" was made before the share was known, which matters only to best_fit.
    known = (
        None if reading.pack and reading.pack.method == "best_fit" else planner.weighting.estimates.get(reading.name)
    )
    return known or estimate([reading], LocalExchange(), share)[0]


def _passes_done(planner: Planner, source: int, size: Size, is_revised: bool) -> float:
    """After a revision a pass may be partly of other data, so what is left of it is told by its bytes."""
    planner.open(source)
    rounds = planner.rounds[source]
    start, samples = rounds.next, rounds.saved.samples
    share = (samples - start.pass_start_cells / rounds.sample_cells) / size.samples
    if is_revised and start.plan:
        read = share_read(start, Courses(start.plan), rounds.reading)
        share = read + (samples - start.cells / rounds.sample_cells) / size.samples
    return start.pass_index + min(max(share, 0), 1)


def _samples_at(phases: list[Phase], index: int) -> tuple[float, ...]:
    phase = phase_at(phases, index)
    return phase_after(phase, index, phase.shares).owed


def _speed(job: Job, sources: list[dict[str, Any]]) -> dict[str, Any]:
    """A reader divides its time among the sources, by what the run takes from each."""
    used = [each for each in sources if each["samples_to_come"] > 0]
    unit = "tokens" if all(each["tokens"] for each in used) else "rows"
    amounts = [each["samples_to_come"] * each[unit] / each["samples"] for each in used]
    rates = [each[f"{unit}_per_second"] for each in used]
    rate = sum(amounts) / sum(map(operator.truediv, amounts, rates)) if rates and all(rates) else None
    ranks = job.options.ranks
    readers = ranks and min(ranks * max(job.setting("num_workers"), 1), job.setting("lanes"))
    return {"speed_unit": unit, "per_second_and_reader": rate, "readers": readers}


def _write(file: str, text: str) -> None:
    try:
        Path(file).write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write the plot to {file}: {error.strerror}. Name another file.") from None


def lines(report: dict[str, Any], options: Namespace) -> Iterator[str]:
    sources = report["sources"]
    unit = "tokens" if all(each["tokens"] for each in sources.values() if each["samples"]) else "samples"
    yield "Steps {first_step:,} to {last_step:,} under {framework}.".format(**report)
    yield ""
    head = "source", "rows", f"{unit} in a pass", "error", f"{unit} in these steps", "passes at the end"
    yield from table([head, *(_row(name, each, unit) for name, each in sources.items())])
    yield ""
    for name, each in sources.items():
        yield from (f"{name}: {note}" for note in _notes(each))
    if len(sources) > 1:
        shares = ([f"{each['step']:,}", *(f"{s:.1%}" for s in each["shares"].values())] for each in report["phases"])
        yield from ("", *table([["from step", *sources], *shares]), "")
    if report["data_ends_at_step"]:
        yield f"The data ends at step {report['data_ends_at_step']:,}, before the run does. Raise a max_passes."
    if rate := report["per_second_and_reader"]:
        readers = report["readers"]
        together = f", and {counted(readers, 'reader')} up to {_short(rate * readers)}" if (readers or 0) > 1 else ""
        yield f"On this machine one reader gives about {_short(rate)} {report['speed_unit']} a second{together}."


def _row(name: str, source: dict[str, Any], unit: str) -> tuple[str, ...]:
    if source["samples"] is None:
        return name, "-", "-", "not opened", "0", f"{source['passes']:.2f}"
    error = f"{source['margin']:.1%}" + " or more" * (source["unseen"] > _MUCH_UNSEEN)
    size, coming = _short(source[unit]), _short(source[f"{unit}_to_come"])
    return (
        name,
        _short(source["rows"]),
        size,
        error if source["margin"] else "counted",
        coming,
        f"{source['passes']:.2f}",
    )


def _notes(source: dict[str, Any]) -> Iterator[str]:
    if source["cap_step"]:
        yield f"reaches its max_passes of {source['max_passes']} at about step {source['cap_step']:,}."
    if source["is_capped_already"]:
        yield "has reached its max_passes already."
    if source["truncated"] or source["left_out"]:
        rows = source["rows"] + source["left_out"]
        truncated, left_out = source["truncated"] / rows, source["left_out"] / rows
        yield f"{truncated:.1%} of its rows are truncated, and {left_out:.1%} are left out."
    if (source["unseen"] or 0) > _MUCH_UNSEEN:
        yield (
            f"{source['unseen']:.0%} of its bytes lie far into files or row groups that are read from the front, and "
            "are taken to be like their starts. If they are sorted, the size may be far off. --exact counts it."
        )
    elif (source["margin"] or 0) > _TRUSTED_MARGIN:
        yield "its parts differ so much that a sample gives only a rough size. --exact counts it."


def _short(number: float) -> str:
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if number >= size:
            return f"{number / size:,.2f}{letter}"
    return f"{number:,.0f}"
