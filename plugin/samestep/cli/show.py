"""`samestep show`: the samples of a step, and where they come from."""

import json
import math
from argparse import Namespace
from collections.abc import Iterator, Mapping
from itertools import groupby, islice, pairwise
from typing import Any

from samestep.cli.checkpoints import steps_done_at
from samestep.cli.history import history
from samestep.cli.job import Job
from samestep.cli.steps import Step, find_steps, skips_of_run
from samestep.cli.terminal import Highlighted, counted
from samestep.errors import ConfigError
from samestep.feeds.feed import Sample
from samestep.hooks.resume import Checkpoint
from samestep.order.skips import Skips
from samestep.rows.labels import IGNORED_LABEL, MASKS
from samestep.transforms.encoders import Encoder, open_encoder
from samestep.transforms.text import IDS

_MOST_STEPS, _MOST_SAMPLES = 100_000, 100_000
_SHOWN_CHARACTERS = 160


def report(options: Namespace) -> dict[str, Any]:
    if len(options.step) > _MOST_STEPS:
        raise ConfigError(f"--step spans {len(options.step):,} steps, and the limit is {_MOST_STEPS:,}. Ask for fewer.")
    job = Job(options)
    steps, ranges = find_steps(job, options.step), skips_of_run(job)
    skips = Skips(ranges)
    held = skips.kept(steps[0].start, steps[-1].stop)
    position = job.saved.position if job.saved else 0
    reads = not options.range_only and job.config.data is not None
    nearest = _nearest(job, steps) if reads else None
    samples = iter(_samples(job, ranges, held, steps[0], nearest) if reads else ())
    return {
        "framework": job.framework.title,
        "seed": job.seed,
        "checkpoint": str(job.checkpoint.path) if job.checkpoint else None,
        "read_from": str(nearest.path) if nearest else None,
        "other_skip_than_checkpoint": Skips(job.config.skip).behind(position) != skips.behind(position),
        "skip": held,
        "steps": [
            {
                "step": step.number,
                "recorded": step.recorded,
                "position": step.start,
                "global_batch_size": step.stop - step.start,
                "skip": skips.kept(step.start, step.stop),
                "samples": list(islice(samples, step.stop - step.start)) if reads else None,
            }
            for step in steps
        ],
    }


def _nearest(job: Job, steps: list[Step]) -> Checkpoint | None:
    """The last checkpoint before the steps, unless a revision lies among them."""
    start, stop = steps[0].start, steps[-1].stop
    if job.saved is None or any(start < each.position < stop for each in job.saved.revisions):
        return None
    since = max((each.position for each in job.saved.revisions if each.position <= start), default=None)
    # A state from just before a revision goes on rightly only under the config that makes that revision.
    usable = (
        checkpoint
        for state, checkpoint in reversed(history(job, start))
        if state.position <= start
        and since in (None, job.config.revise_at, *(each.position for each in state.revisions))
    )
    return next(usable, None)


def _samples(
    job: Job, skip: list[list[int]], held: list[tuple[int, int]], first: Step, nearest: Checkpoint | None
) -> list[dict[str, Any]]:
    if (count := sum(stop - start for start, stop in held)) > _MOST_SAMPLES:
        raise ConfigError(
            f"These steps hold {count:,} samples, and the limit is {_MOST_SAMPLES:,}. Ask for fewer, or --range-only."
        )
    job.require_seed()
    config = job.config
    name = job.options.tokenizer or config.tokenizer
    encoder = open_encoder(name) if name else None
    revisions = [each.position for each in job.saved.revisions] if job.saved else []
    if revisions and revisions[-1] > first.start and config.revise_at == revisions[-1]:
        raise ConfigError(_needs_checkpoint(job, first, revisions))
    with job.loader(config.model_copy(update={"skip": skip}), at=nearest) as loader:
        if loader.revisions and first.start < loader.position:
            raise ConfigError(_needs_checkpoint(job, first, [position for position, _ in loader.revisions]))
        samples = [sample for start, stop in held for sample in loader.samples(start, stop)]
    column = config.pack.column if config.pack else None
    return [{"index": sample.order_index, "documents": _documents(sample, column, encoder)} for sample in samples]


def _needs_checkpoint(job: Job, step: Step, revisions: list[int]) -> str:
    """A stream is read again from its beginning for a step before the checkpoint, and a revision rules that out."""
    assert job.saved is not None
    since = max((position for position in revisions if position <= step.start), default=None)
    if since is None:
        which = f"no checkpoint or one from before step {step.number}, and the config from before the first revision"
    else:
        done = steps_done_at(job.saved, job.steps_done, since)
        start = f"position {since}" if done is None else f"step {done}"
        which = f'a checkpoint from {start} to step {step.number - 1}, and the config with "revise_at": {since}'
    return (
        f"The data was revised, so this checkpoint cannot give the samples of step {step.number}. Pass {which}. "
        "--range-only needs neither."
    )


def _documents(sample: Sample, packed_column: str | None, encoder: Encoder | None) -> list[dict[str, Any]]:
    """The row of a sample, or each document's part of a packed one."""
    rows = [_plain(sample.row)]
    if packed_column:
        whole = rows[0]
        starts = [place for place, position in enumerate(whole["position_ids"]) if position == 0]
        borders = pairwise([*starts, len(whole["position_ids"])])
        # Padding looks like one more document, but has no origin.
        rows = [{name: whole[name][a:b] for name in (packed_column, "labels")} for a, b in borders]
    documents = []
    for origin, row in zip(sample.origins, rows, strict=False):
        ids = row.get(packed_column or IDS) if isinstance(row, dict) else None
        text = encoder.decode(ids) if encoder and ids is not None else None
        values = {packed_column: ids} if packed_column else row
        documents.append({**origin._asdict(), "text": text, "values": values, "parts": _parts(ids, row, encoder)})
    return documents


def _parts(ids: Any, row: Any, encoder: Encoder | None) -> list[dict[str, Any]] | None:
    """The stretches of tokens that are trained on, and those between them. None if no token is masked."""
    if not isinstance(ids, list):
        return None
    marks = [
        [value != untrained for value in row[name]]
        for name, untrained in ({"labels": IGNORED_LABEL} | dict.fromkeys(MASKS, 0)).items()
        if isinstance(row.get(name), list) and len(row[name]) == len(ids)
    ]
    trained = list(map(all, zip(*marks, strict=True)))
    if all(trained[1:]):  # Nothing predicts the first token.
        return None
    groups = groupby(zip(trained, ids, strict=True), key=lambda pair: pair[0])
    found = [(is_trained, [token for _, token in group]) for is_trained, group in groups]
    return [{"trained": is_trained, "ids": own, "text": encoder and encoder.decode(own)} for is_trained, own in found]


def _plain(value: Any) -> Any:
    """A row as JSON. What JSON cannot hold becomes its text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)


def lines(report: dict[str, Any], options: Namespace) -> Iterator[str]:
    steps = report["steps"]
    for step in steps:
        yield f"step {step['step']}: {counted(step['global_batch_size'], 'sample')}, {json.dumps(step['skip'])}"
        for sample in step["samples"] or ():
            yield f"  sample {sample['index']}"
            for document in sample["documents"]:
                yield "    {source}: {unit}, row {row}".format(**document)
                yield from _content(document, options.full)
    yield ""
    yield from _grounds(report, options)
    which = "this step" if len(steps) == 1 else "these steps"
    yield f'To leave out {which}, add to "skip": {json.dumps(report["skip"])}'


def _content(document: dict[str, Any], full: bool) -> Iterator[str]:
    if document["parts"] is None:
        yield f"      {_shortened(document['text'], document['values'], full)}"
    for part in document["parts"] or ():
        text = _shortened(part["text"], part["ids"], full)
        yield Highlighted(f"      trained  {text}") if part["trained"] else f"      context  {text}"


def _shortened(text: str | None, values: Any, full: bool) -> str:
    text = json.dumps(values, ensure_ascii=False) if text is None else text
    if full or len(text) <= _SHOWN_CHARACTERS:
        return text
    return f"{text[:_SHOWN_CHARACTERS]}... ({len(text):,} characters)"


def _grounds(report: dict[str, Any], options: Namespace) -> Iterator[str]:
    """The assumptions under which the answer holds."""
    steps, checkpoint = report["steps"], report["checkpoint"]
    if steps[0]["samples"]:
        yield f"Steps count from 1, rows from 0. This is the order under {report['framework']}, seed {report['seed']}."
    elif not options.range_only:
        yield 'The config has no "data". For the script\'s own data, loader.samples(start, stop) gives the samples.'
    if checkpoint is None:
        yield "This holds if the run had this data, batch size and skip list from its start. If not, pass --checkpoint."
    elif not steps[-1]["recorded"]:
        yield f"This holds for a run that goes on from {checkpoint} with this data, batch size and skip list."
    if report["other_skip_than_checkpoint"]:
        yield "Up to the checkpoint, the run left out other ranges than the config's \"skip\". The run's are used here."
