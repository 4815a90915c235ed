"""The iterator that the example script's real `pretrain()` gets from samestep, drained before training would begin."""

# ruff: noqa: E402  Megatron can be imported only once the stand-ins for CUDA are in place.

import os
import sys
from functools import partial
from itertools import islice

from tests.megatron import cpu_shim

cpu_shim.install(training=True)

from megatron.training.global_vars import get_train_state

import samestep.megatron
from benchmarks import peers
from benchmarks.corpora import ROWS_PER_FILE
from benchmarks.setting import MICRO_BATCH, ROOT, SEQ_LENGTH, VOCABULARY
from benchmarks.timing import Case, one_pass
from examples import megatron_pretrain
from tests.megatron.launch import SMALL_ON_CPU
from tests.support.ranks import free_port

FILES = 16
STEPS = FILES * ROWS_PER_FILE // MICRO_BATCH
ARGUMENTS = f"""
    {(ROOT / "configs/megatron.args").read_text()} {SMALL_ON_CPU} --mock-data --no-create-attention-mask-in-dataloader
    --seq-length {SEQ_LENGTH} --max-position-embeddings {SEQ_LENGTH} --vocab-size {VOCABULARY}
    --micro-batch-size {MICRO_BATCH} --global-batch-size {MICRO_BATCH} --train-iters {STEPS}
"""


class Measured(BaseException):
    """Leaves `pretrain()` with the figures."""


def _hook(sample_counts):
    batches, _, _ = datasets_provider(lambda _: (peers.stream("rows", FILES), None, None))(sample_counts)
    counters = get_train_state()
    for batch in islice(batches, STEPS):
        counters.iteration += 1
        counters.consumed_train_samples += MICRO_BATCH
        yield batch["tokens"]


def _bare(sample_counts):
    return islice(samestep.Loader(peers.stream("rows", FILES), MICRO_BATCH, repeat=True), STEPS)


def _measure(build):
    def provider(sample_counts):
        raise Measured(one_pass(partial(build, sample_counts)))

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    sys.argv[1:] = ARGUMENTS.split()
    samestep.megatron.datasets_provider = lambda _: provider
    try:
        megatron_pretrain.main()
    except Measured as measured:
        return {"step_us": measured.args[0]["cpu_seconds"] / STEPS * 1e6}
    raise AssertionError("pretrain() did not ask for its data")


datasets_provider = samestep.megatron.datasets_provider
CASES = {"hook": Case(partial(_measure, _hook)), "bare": Case(partial(_measure, _bare))}
