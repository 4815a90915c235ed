"""A job's batch sizes: global = micro x accumulation x ranks, and any two give the third."""

from typing import NamedTuple

from samestep.cli.job import Job
from samestep.errors import ConfigError
from samestep.hooks.framework import BatchSizes


class JobSizes(NamedTuple):
    global_batch_size: int
    """That of the coming steps, unless the config's schedule says otherwise."""
    micro_batch_size: int | None
    origin: str


def batch_sizes(job: Job) -> JobSizes:
    """The flags come first, then the config, then the checkpoint's latest step."""
    options, ranks = job.options, job.options.ranks
    flags = BatchSizes(options.global_batch_size, options.micro_batch_size, options.grad_accum_steps)
    total, micro, accum = job.framework.batch_sizes(job.launch.document, flags)
    origin = "the flags" if any(flags) else "the config"
    if not total and micro and accum and ranks:
        total = micro * accum * ranks
    elif not total and job.latest_batch_size:
        total, origin = job.latest_batch_size, "the checkpoint"
    elif not total:
        remedy = "--ranks" if micro and accum else "--global-batch-size, or --micro-batch-size and --grad-accum-steps"
        raise ConfigError(f"The config does not tell the global batch size. Pass {remedy}, or a --checkpoint.")
    if ranks:
        micro = _micro_batch_size(total, micro, accum, ranks, origin)
    resumed = job.checkpoint.resumed_batch_size(total) if job.checkpoint else None
    if resumed and resumed != total and not job.config.batch_size_schedule:
        total, origin = resumed, "the checkpoint"
    return JobSizes(total, micro, origin)


def accumulation(total: int, micro: int, ranks: int, origin: str) -> int:
    """The micro-steps in a step of `total` samples."""
    if total % (micro * ranks):
        raise ConfigError(
            f"The global batch size {total} from {origin} is not a multiple of {micro * ranks} (micro-batch size "
            f"{micro} x {ranks} ranks). Change one of the three."
        )
    return total // (micro * ranks)


def _micro_batch_size(total: int, micro: int | None, accum: int | None, ranks: int, origin: str) -> int | None:
    if micro and accum and total != micro * accum * ranks:
        raise ConfigError(
            f"The global batch size {total} from {origin} is not micro-batch size {micro} x {accum} accumulation "
            f"steps x {ranks} ranks = {micro * accum * ranks}. Change one of them, or leave the accumulation steps out."
        )
    if not micro and total % (ranks * (accum or 1)):
        raise ConfigError(
            f"The global batch size {total} from {origin} cannot be divided among {ranks} ranks and "
            f"{accum or 1} accumulation steps. Change one of the three."
        )
    accumulation(total, micro or 1, ranks, origin)
    return micro or (total // (ranks * accum) if accum else None)
