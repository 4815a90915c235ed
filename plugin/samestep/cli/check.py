"""`samestep check`: does what a job does up to its first step, in one process."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import chain, pairwise, repeat
from typing import Any, NamedTuple

from tqdm import tqdm

from samestep.cli.job import Job
from samestep.cli.memory import Footprint, measure
from samestep.cli.shuffling import Spread
from samestep.cli.sizes import accumulation, batch_sizes
from samestep.cli.state import NO_CHANGE
from samestep.cli.terminal import counted, mib, table
from samestep.errors import ConfigError
from samestep.feeds.feed import SourcePlan
from samestep.feeds.stream.pacing import USUAL_EXPANSION
from samestep.hooks.schedule import batch_size_at
from samestep.loader.loader import Loader
from samestep.order.skips import Skips

_MOST_SAMPLES = 16384
_LISTED_RANKS, _LISTED_LANES, _LISTED_UNITS = 16, 8, 3
_FORMAT_1 = 'It keeps the order of state format 1, which mixes less well. To leave that order, add "revise_at": {}.'


class _Reader(NamedTuple):
    plan: SourcePlan
    footprint: Footprint
    spread: Spread


def report(options: Namespace) -> dict[str, Any]:
    job = Job(options)
    config, ranks = job.config, options.ranks
    Skips(config.skip)
    job.framework.check(config, job.launch)
    batches = _batches(job)
    result = {
        "framework": job.framework.title,
        "seed": job.seed,
        "ranks": ranks,
        **batches,
        "sources": [],
        "readers": [],
        "validation": {},
        "checkpoint": _checkpoint(job),
        "revision": None,
    }
    if config.data is None:
        return result
    micro = batches["micro_batch_size"] or 1
    with job.loader(config, ranks, micro, batches["global_batch_size"] // (micro * ranks)) as loader:
        # Before any step is taken, so that these are the plans that the job starts with.
        plans, revisions = loader.plan(), loader.revisions
        shares, saved = loader.shares(), loader.state_dict()["sources"]
        unread = _read_from_each(loader, [plan.name for plan in plans])
        stats, validated = loader.stats(), _read_validation(loader)
    if job.saved and len(revisions) > len(job.saved.revisions):
        result["revision"] = revisions[-1][1]
    in_format_1 = {source["name"] for source in saved if source["round"] and source["round"]["order"] == 1}
    readers: list[_Reader] = []
    for plan in tqdm(plans, "samestep: measuring", unit=" sources", leave=False, disable=None):
        buffer = None if plan.name in in_format_1 else config.shuffle_buffer
        footprint, spread = measure(plan, buffer, skip_bad_units=config.skip_bad_units), Spread(plan)
        readers.append(_Reader(plan, footprint, spread))
        facts = {"share": shares[plan.name], "read": plan.name not in unread, "places": spread.places}
        advice = [_FORMAT_1.format(_position(job))] if buffer is None else _advice(job, readers[-1])
        result["sources"].append(_source(plan, stats) | footprint._asdict() | facts | {"advice": advice})
    result["validation"] = {
        name: {"holdout": entry.holdout or 0, "own_data": entry.validation is not None}
        for name, entry in config.data.items()
        if name in validated or (validated and len(config.data) == 1)
    }
    result["without_weight"] = [name for name, share in shares.items() if not share]
    result["readers"] = list(_ranks(readers, shares, ranks))
    result["reading_ranks"] = sum(any(reader["lanes"].values()) for reader in result["readers"])
    result["more_lanes_help"] = config.lanes / 2 < result["reading_ranks"] < ranks
    return result


def _advice(job: Job, reader: _Reader) -> list[str]:
    if not job.setting("shuffle"):
        return ['"shuffle" is false, so its rows come in their stored order.']
    # The rows of a round are shuffled in any case, so the layout of a source that fills about one does not matter.
    is_small = (
        reader.plan.layout.files and reader.plan.unit_bytes.sum() * USUAL_EXPANSION < reader.footprint.round_bytes
    )
    return [] if is_small else list(reader.spread.advice())


def _ranks(readers: list[_Reader], shares: dict[str, float], ranks: int) -> Iterator[dict[str, Any]]:
    """What each rank reads and holds. Neighbours that get no lane are alike, so one entry stands for them."""
    busy = sorted({rank for reader in readers for rank in reader.plan.readers})
    for first, stop in pairwise(sorted({0, *busy, *(rank + 1 for rank in busy), ranks})):
        lanes, memory, share = {}, 0, 0.0
        for plan, footprint, spread in readers:
            lanes[plan.name] = [lane for lane, rank in enumerate(plan.readers) if rank == first]
            own = [spread.lane_shares[lane] for lane in lanes[plan.name]]
            memory, share = memory + footprint.of_rank(own, ranks), share + shares[plan.name] * sum(own)
        yield {"first_rank": first, "last_rank": stop - 1, "lanes": lanes, "share": share, "memory_bytes": memory}


def _batches(job: Job) -> dict[str, Any]:
    """The sizes of the job's first step, after a test of all those that its schedule has ahead."""
    (default, micro, origin), ranks = batch_sizes(job), job.options.ranks
    schedule, position = job.config.batch_size_schedule or {}, _position(job)
    ahead = {start: size for start, size in sorted(schedule.items()) if start > position}
    total = batch_size_at(schedule, position, default)
    if len(ahead) < len(schedule):
        origin = '"batch_size_schedule"'
    for size in ahead.values():
        accumulation(size, micro or 1, ranks, '"batch_size_schedule"')
    steps = accumulation(total, micro or 1, ranks, origin)
    return {
        "global_batch_size": total,
        "micro_batch_size": micro,
        "grad_accum_steps": steps if micro else None,
        "batch_size_from": origin,
        "batch_sizes_ahead": [{"position": start, "global_batch_size": size} for start, size in ahead.items()],
    }


def _position(job: Job) -> int:
    if job.checkpoint is None or job.starts_afresh:
        return 0
    return job.saved.position if job.saved else job.config.start_position or 0


def _checkpoint(job: Job) -> dict[str, Any] | None:
    if job.checkpoint is None:
        return None
    if job.config.data is None:
        raise ConfigError(
            'The config has no "data", so the script\'s own data is used, and only the script can tell whether the '
            "checkpoint fits it. Leave --checkpoint out; `samestep state` tests that its state is undamaged."
        )
    job.checkpoint.resume_point(job.config.start_position, afresh_at_step=job.config.afresh_at_step)
    return {
        "path": str(job.checkpoint.path),
        "has_state": job.checkpoint.state is not None,
        "afresh": job.starts_afresh,
        "step": job.steps_done if job.saved else job.checkpoint.step,
        "position": _position(job),
    }


def _read_from_each(loader: Loader, names: list[str]) -> set[str]:
    """Take steps until each named source has given a sample, and so has had its digests compared. Gives the rest."""
    before, start = loader.stats(), loader.position
    unread = set(names)
    with tqdm(desc="samestep: reading", total=len(names), unit=" sources", leave=False, disable=None) as bar:
        for _ in chain.from_iterable(repeat(loader)):
            now = loader.stats()
            unread = {name for name in unread if now[f"{name}/samples"] == before[f"{name}/samples"]}
            bar.update(len(names) - len(unread) - bar.n)
            if not unread or loader.position - start > max(_MOST_SAMPLES, loader.global_batch_size):
                break
    return unread


def _read_validation(loader: Loader) -> list[str]:
    """Take a batch of each source's validation data, which training would first open hours later. Gives the names."""
    loaders = loader.validation()
    for each in loaders.values():
        with each:
            next(iter(each), None)
    return list(loaders)


def _source(plan: SourcePlan, stats: dict[str, float]) -> dict[str, Any]:
    stream = plan.stream
    return {
        "name": plan.name,
        "files": len(stream.files()),
        "units": stream.units,
        "first_units": [stream.unit_name(unit) for unit in range(min(stream.units, _LISTED_UNITS))],
        "lanes": plan.lanes,
        "round_rows": plan.round_rows,
        **{name: stats.get(f"{plan.name}/{name}", 0) for name in ("examples", "truncated", "left_out")},
    }


def lines(report: dict[str, Any], options: Namespace) -> Iterator[str]:
    ranks, sources = counted(report["ranks"], "rank"), report["sources"]
    parts = f"{report['micro_batch_size']} per micro-batch x {report['grad_accum_steps']} micro-steps x {ranks}"
    split = f"= {parts}" if report["micro_batch_size"] else f"over {ranks}"
    yield from table(
        [
            ("framework", report["framework"]),
            ("seed", "the framework's" if report["seed"] is None else report["seed"]),
            ("batch size", f"{report['global_batch_size']} {split}, from {report['batch_size_from']}"),
            *(("", "{global_batch_size} from position {position} on".format(**e)) for e in report["batch_sizes_ahead"]),
        ]
    )
    yield ""
    if not sources:
        yield 'The config is valid. It has no "data", so the script\'s own data is used, which was not checked.'
        return
    yield from table([("source", "share", "files", "lanes", "places", "first units"), *map(_source_row, sources)])
    yield "Places: from how many parts of a source a step draws its rows, with uneven lanes counted as fewer."
    yield from (f"{source['name']}: {advice}" for source in sources for advice in source["advice"])
    yield ""
    yield from _readers(report)
    yield ""
    if idle := report["without_weight"]:
        yield f"Not opened, because they have no weight here: {', '.join(idle)}."
    for source in (source for source in sources if source["examples"]):
        yield (
            "Of the first {examples:,} examples of {name}, {truncated:,} were truncated to fit a sample, and "
            "{left_out:,} were left out."
        ).format(**source)
    for name, each in report["validation"].items():
        kinds = [counted(each["holdout"], "held-out row")] * bool(each["holdout"]) + ["its own data"] * each["own_data"]
        yield f"{name} is validated on {' and '.join(kinds)}. The first batch was read."
    if unread := [source["name"] for source in sources if not source["read"]]:
        yield f"The next steps take nothing from {', '.join(unread)}, so those rows were not compared or packed."
    if report["revision"] is not None:
        yield f"The revision at position {report['checkpoint']['position']}:"
        yield from (f"  {change}" for change in report["revision"] or [NO_CHANGE])
    if (checkpoint := report["checkpoint"]) is None:
        yield "OK: the first step was read."
    elif checkpoint["afresh"]:
        yield "OK: the data starts afresh after step {step}. The data state of {path} is not used.".format(**checkpoint)
    elif checkpoint["has_state"]:
        yield "OK: the data of {path} resumes after step {step}, at position {position}.".format(**checkpoint)
    else:
        yield 'OK: {path} has no data state. The job will read up to "start_position" {position}.'.format(**checkpoint)


def _source_row(source: dict[str, Any]) -> tuple[object, ...]:
    units = "; ".join(source["first_units"]) + "; ..." * (source["units"] > _LISTED_UNITS)
    return source["name"], f"{source['share']:.1%}", source["files"], source["lanes"], source["places"], units


def _readers(report: dict[str, Any]) -> Iterator[str]:
    readers, rows = report["readers"], [("rank", "reads", "memory", "lanes")]
    for reader in readers[:_LISTED_RANKS]:
        first, last = reader["first_rank"], reader["last_rank"]
        lanes = "; ".join(f"{name} {_listed(own)}" for name, own in reader["lanes"].items() if own)
        ranks = f"{first}-{last}" if last > first else first
        rows.append((ranks, f"{reader['share']:.1%}", mib(reader["memory_bytes"]), lanes or "none"))
    yield from table(rows)
    if len(readers) > _LISTED_RANKS:
        yield "... (--json lists all ranks)"
    more = ' Raise "lanes" to let more of them read.' * report["more_lanes_help"]
    yield f"Reading: {report['reading_ranks']:,} of {counted(report['ranks'], 'rank')}.{more}"
    most = max(reader["memory_bytes"] for reader in readers)
    yield f"Memory: about {mib(most)} on the busiest rank, for its open units and its part of the rounds."
    yield "It is scaled up from the first rows of a few units, and leaves out libraries, the tokenizer and batches."


def _listed(lanes: list[int]) -> str:
    shown: list[object] = [*lanes] if len(lanes) <= _LISTED_LANES else [*lanes[:3], "...", lanes[-1]]
    return ",".join(map(str, shown))
