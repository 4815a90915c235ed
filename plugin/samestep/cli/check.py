"""`samestep check`: does what a job does up to its first step, in one process."""

from argparse import Namespace
from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

from tqdm import tqdm

from samestep.cli.job import Job
from samestep.cli.memory import measure
from samestep.cli.sizes import accumulation, batch_sizes
from samestep.cli.terminal import counted, table
from samestep.errors import ConfigError
from samestep.feeds.feed import SourcePlan
from samestep.hooks.schedule import batch_size_at
from samestep.loader.loader import Loader
from samestep.order.mixing import mix
from samestep.order.skips import Skips

_MOST_SAMPLES = 16384
_LISTED_RANKS, _LISTED_LANES, _LISTED_UNITS = 16, 8, 3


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
        "checkpoint": _checkpoint(job),
    }
    if config.data is None:
        return result
    micro = batches["micro_batch_size"] or 1
    with job.loader(config, ranks, micro, batches["global_batch_size"] // (micro * ranks)) as loader:
        shares = _shares(job, loader)
        unread = _read_from_each(loader, [name for name, share in shares.items() if share])
        plans, stats = loader.plan(), loader.stats()
    bar = tqdm(plans, "samestep: measuring", unit=" sources", leave=False, disable=None)
    footprints = [measure(plan, skip_bad_units=config.skip_bad_units) for plan in bar]
    result["sources"] = [
        _source(plan, stats) | footprint._asdict() | {"share": shares[plan.name], "read": plan.name not in unread}
        for plan, footprint in zip(plans, footprints, strict=True)
    ]
    for rank in range(min(ranks, sum(plan.lanes for plan in plans) + 1)):
        lanes = {plan.name: [lane for lane, reader in enumerate(plan.readers) if reader == rank] for plan in plans}
        memory = sum(f.of_rank(plan, len(lanes[plan.name]), ranks) for plan, f in zip(plans, footprints, strict=True))
        # Ranks that get no lane are all alike, so one entry stands for them.
        last = rank if any(lanes.values()) else ranks - 1
        result["readers"].append({"first_rank": rank, "last_rank": last, "lanes": lanes, "memory_bytes": memory})
    return result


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
    return job.saved.position if job.saved else (job.checkpoint and job.config.start_position) or 0


def _checkpoint(job: Job) -> dict[str, Any] | None:
    if job.checkpoint is None:
        return None
    if job.config.data is None:
        raise ConfigError(
            'The config has no "data", so the script\'s own data is used, and only the script can tell whether the '
            "checkpoint fits it. Leave --checkpoint out; `samestep state` tests that its state is undamaged."
        )
    job.checkpoint.resume_point(job.config.start_position)
    step = job.steps_done if job.saved else job.checkpoint.step
    return {"path": str(job.checkpoint.path), "has_state": bool(job.saved), "step": step, "position": _position(job)}


def _shares(job: Job, loader: Loader) -> dict[str, float]:
    """Each source's share at the loader's position."""
    entries = job.config.data or {}
    if len(entries) == 1:
        return {plan.name: 1.0 for plan in loader.plan()}
    weights = mix({name: (None, entry.weight) for name, entry in entries.items()})
    index = Skips(job.config.skip).index(loader.position)
    phase = weights.phases[bisect_right(weights.phases, index, key=lambda phase: phase.start) - 1]
    return dict(zip(weights.sources, phase.shares, strict=True))


def _read_from_each(loader: Loader, names: list[str]) -> set[str]:
    """Take steps until each named source has given a sample, and so has had its digests compared. Gives the rest."""
    before, start = loader.stats(), loader.position
    unread = {plan.name for plan in loader.plan()}
    with tqdm(desc="samestep: reading", total=len(names), unit=" sources", leave=False, disable=None) as bar:
        for _ in chain.from_iterable(repeat(loader)):
            now = loader.stats()
            unread = {name for name in unread if now[f"{name}/samples"] == before[f"{name}/samples"]}
            bar.update(len(set(names) - unread) - bar.n)
            if unread.isdisjoint(names) or loader.position - start > max(_MOST_SAMPLES, loader.global_batch_size):
                break
    return unread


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
    yield from table([("source", "share", "files", "units", "lanes", "first units"), *map(_source_row, sources)])
    yield ""
    yield from _readers(report["readers"], [source["name"] for source in sources])
    yield ""
    for source in (source for source in sources if source["examples"]):
        yield (
            "Of the first {examples:,} examples of {name}, {truncated:,} were truncated to fit a sample, and "
            "{left_out:,} were left out."
        ).format(**source)
    if unread := [source["name"] for source in sources if not source["read"]]:
        yield f"The next steps take nothing from {', '.join(unread)}, so those rows were not compared or packed."
    if (checkpoint := report["checkpoint"]) is None:
        yield "OK: the first step was read."
    elif checkpoint["has_state"]:
        yield "OK: the data of {path} resumes after step {step}, at position {position}.".format(**checkpoint)
    else:
        yield 'OK: {path} has no data state. The job will read up to "start_position" {position}.'.format(**checkpoint)


def _source_row(source: dict[str, Any]) -> tuple[object, ...]:
    units = "; ".join(source["first_units"]) + "; ..." * (source["units"] > _LISTED_UNITS)
    return source["name"], f"{source['share']:.1%}", source["files"], source["units"], source["lanes"], units


def _readers(readers: list[dict[str, Any]], names: list[str]) -> Iterator[str]:
    rows = [("rank", "memory", "lanes")]
    for reader in readers[:_LISTED_RANKS]:
        first, last = reader["first_rank"], reader["last_rank"]
        lanes = "; ".join(f"{name} {_listed(reader['lanes'][name])}" for name in names if reader["lanes"][name])
        rows.append((f"{first}-{last}" if last > first else first, _mib(reader["memory_bytes"]), lanes or "none"))
    yield from table(rows)
    if len(readers) > _LISTED_RANKS:
        yield "... (--json lists all ranks)"
    most = max(reader["memory_bytes"] for reader in readers)
    yield f"Memory: about {_mib(most)} on the busiest rank, for its open units and its part of the rounds."
    yield "It is scaled up from the first rows of a few units, and leaves out libraries, the tokenizer and batches."


def _listed(lanes: list[int]) -> str:
    shown: list[object] = [*lanes] if len(lanes) <= _LISTED_LANES else [*lanes[:3], "...", lanes[-1]]
    return ",".join(map(str, shown))


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
