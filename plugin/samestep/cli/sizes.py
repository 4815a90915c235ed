"""A job's batch sizes, by DeepSpeed's rule: global = micro x accumulation x ranks, and any two give the third."""

from typing import NamedTuple

from samestep.checks import whole_number
from samestep.cli.job import BATCH_KEYS, Job
from samestep.errors import ConfigError


class Sizes(NamedTuple):
    global_batch_size: int
    """That of the coming steps, unless the config's schedule says otherwise."""
    micro_batch_size: int | None
    origin: str


def batch_sizes(job: Job) -> Sizes:
    """The flags come first, then the config, then the checkpoint's latest step."""
    options, ranks = job.options, job.options.ranks
    flags = options.global_batch_size, options.micro_batch_size, options.grad_accum_steps
    total, micro, accum = (flag or _configured(job, key) for flag, key in zip(flags, BATCH_KEYS, strict=True))
    origin = "the flags" if any(flags) else "the config"
    if job.framework == "deepspeed" and not accum and not (total and micro):
        accum = 1
    if not total and micro and accum and ranks:
        total = micro * accum * ranks
    elif not total and job.saved and job.saved.steps:
        total, origin = job.saved.steps[-1][2], "the checkpoint"
    elif not total:
        remedy = "--ranks" if micro and accum else "--global-batch-size, or --micro-batch-size and --grad-accum-steps"
        raise ConfigError(f"The config does not tell the global batch size. Pass {remedy}, or a --checkpoint.")
    if ranks:
        micro = _micro_batch_size(total, micro, accum, ranks, origin)
    engine = job.checkpoint.engine if job.checkpoint else None
    if engine and not job.config.batch_size_schedule and engine.batch_size != engine.first_batch_size == total:
        total, origin = engine.batch_size, "the checkpoint"  # The hook restores set_train_batch_size().
    return Sizes(total, micro, origin)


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


def _configured(job: Job, key: str) -> int | None:
    value = job.document.get(key)
    if value is None or value == "auto" or job.framework == "megatron":  # Megatron reads only the section.
        return None
    parallel = job.document.get("tensor_parallel")
    if key == "train_batch_size" and isinstance(parallel, dict) and parallel.get("autotp_size"):
        # DeepSpeed counts each tensor-parallel rank as if it had samples of its own.
        peers = whole_number("autotp_size", parallel["autotp_size"])
        if whole_number(key, value) % peers:
            raise ConfigError(f"train_batch_size {value} is not a multiple of autotp_size {peers}. Change one of them.")
        value //= peers
    return whole_number(key, value)
