"""`samestep state`: what a checkpoint says about the data."""

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from samestep.cli.checkpoints import find_checkpoints, loader_state, steps_done_at
from samestep.cli.terminal import table
from samestep.errors import StateError
from samestep.hooks.resume import Checkpoint
from samestep.state.envelope import unseal, verify
from samestep.state.loader import SourceState
from samestep.state.prepared import KIND, PreparedState

NO_CHANGE = "no file, weight or order setting differs; what is left of the pass is dealt anew"


def report(options: Namespace) -> dict[str, Any]:
    framework, checkpoints = find_checkpoints(options.checkpoint)
    loaders = [_of_checkpoint(checkpoint, framework.title if framework else None) for checkpoint in checkpoints]
    return loaders[0] if len(loaders) == 1 else {"loaders": loaders}


def _of_checkpoint(checkpoint: Checkpoint, framework: str | None) -> dict[str, Any]:
    state = checkpoint.required_state()
    try:
        content = verify(state)
    except StateError as error:
        raise StateError(f"{checkpoint.path}: {error}") from None
    result = {"path": str(checkpoint.path), "framework": framework, "kind": content.get("kind")}
    return result | (_of_prepare(checkpoint) if result["kind"] == KIND else _of_loader(checkpoint))


def _of_prepare(checkpoint: Checkpoint) -> dict[str, Any]:
    saved = unseal(checkpoint.state, KIND, PreparedState)
    names = ("position", "epoch", "batches_in_epoch", "ranks", "batch_size", "settings")
    return {"step": checkpoint.step, "passes": saved.pass_index, **{name: getattr(saved, name) for name in names}}


def _of_loader(checkpoint: Checkpoint) -> dict[str, Any]:
    saved, steps_done = loader_state(checkpoint)
    offset, total = steps_done - saved.step, sum(source.samples for source in saved.sources)
    sizes = [{"step": offset + step + 1, "position": at, "global_batch_size": size} for step, at, size in saved.steps]
    return {
        "step": steps_done,
        "position": saved.position,
        "epoch": saved.epoch,
        "settings": saved.order,
        "batch_sizes": sizes,
        "skipped": saved.skipped,
        "revisions": [
            {
                "position": each.position,
                "step": steps_done_at(saved, steps_done, each.position),
                "changes": each.changes,
            }
            for each in saved.revisions
        ],
        "sources": [_source(source, total) for source in saved.sources],
    }


def _source(source: SourceState, total: int) -> dict[str, Any]:
    latest = source.weights.latest if source.weights else []
    return {
        "name": source.name,
        "removed": source.is_removed,
        "samples": source.samples,
        "share": source.samples / total if total else 0.0,
        "weights": [{"index": index, "share": share} for index, share in latest],
        "passes": source.passes,
        "in_first_pass": source.round is not None and source.round.pass_index == 0,
        "files": source.data.files if source.data else 0,
        "bad_units": [bad._asdict() for bad in source.bad_units],
    }


def lines(report: dict[str, Any], options: Namespace) -> Iterator[str]:
    for number, loader in enumerate(report.get("loaders", [report])):
        if number:
            yield ""
        yield from _lines_of_loader(loader)


def _lines_of_loader(report: dict[str, Any]) -> Iterator[str]:
    rows = [
        ("checkpoint", report["path"]),
        ("framework", report["framework"]),
        ("saved by", f"samestep.{report['kind']}"),
        ("steps done", report["step"]),
        ("position", f"{report['position']} samples"),
        ("epoch", report["epoch"]),
        ("settings", json.dumps(report["settings"], ensure_ascii=False)),
    ]
    if report["kind"] == KIND:
        rows += [
            (name.replace("_", " "), report[name]) for name in ("passes", "batches_in_epoch", "ranks", "batch_size")
        ]
    else:
        sizes = ", ".join("{global_batch_size} from step {step}".format(**each) for each in report["batch_sizes"])
        rows += [("batch size", sizes or None), ("skipped", json.dumps(report["skipped"]))]
    yield from table(row for row in rows if row[1] is not None)
    if sources := report.get("sources"):
        yield ""
        head = ("source", "samples", "share", "weight", "passes", "files", "bad units")
        yield from table([head, *map(_source_row, sources)])
    for revision in report.get("revisions", ()):
        yield ""
        step = "" if revision["step"] is None else f", after step {revision['step']}"
        yield f"Revision at position {revision['position']}{step}:"
        yield from (f"  {change}" for change in revision["changes"] or [NO_CHANGE])


def _source_row(source: dict[str, Any]) -> tuple[object, ...]:
    weight = f"{source['weights'][-1]['share']:.1%}" if source["weights"] else "-"
    weight = "removed" if source["removed"] else weight
    # A stream's length is known only once it has been read to the end.
    passes = "<1" if source["in_first_pass"] else f"{source['passes']:.2f}"
    figures = source["samples"], f"{source['share']:.1%}", weight, passes, source["files"] or "-"
    return source["name"], *figures, len(source["bad_units"])
