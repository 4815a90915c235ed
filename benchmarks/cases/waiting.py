"""The time that training spends in `next()`, over a little more than one round of the shuffle."""

import inspect
import time
from functools import partial

from transformers import AutoTokenizer

from benchmarks import peers
from benchmarks.ranks import on_ranks
from benchmarks.setting import MICRO_BATCH, SEQ_LENGTH, SHRINK, TOKENIZER, WORKERS
from benchmarks.timing import Case
from samestep import Loader, Pack, tokenize

STEP_SECONDS = 0.02
ROUND_ROWS = inspect.signature(Loader).parameters["shuffle_buffer"].default
ROW_TOKENS_AT_MOST = {"rows": SEQ_LENGTH, "documents": 650, "text": 850}  # On average.


def _train(corpus):
    data = peers.stream(corpus)
    if corpus == "text":
        data = tokenize(data, AutoTokenizer.from_pretrained(TOKENIZER))
    pack = None if corpus == "rows" else Pack(SEQ_LENGTH)
    with Loader(data, MICRO_BATCH, pack=pack, repeat=True, num_workers=WORKERS) as loader:
        steps = int(1.02 * ROUND_ROWS * ROW_TOKENS_AT_MOST[corpus] / SEQ_LENGTH / loader.total_batch_size / SHRINK)
        batches, waits = iter(loader), []
        next(batches)
        start = time.perf_counter()
        for _ in range(steps):
            time.sleep(STEP_SECONDS)
            asked = time.perf_counter()
            next(batches)
            waits.append(time.perf_counter() - asked)
        return {"share": sum(waits) / (time.perf_counter() - start), "longest_seconds": max(waits), "steps": steps}


def _two_ranks():
    return max(on_ranks(2, partial(_train, "rows")), key=lambda rank: rank["share"])


CASES = {corpus: Case(partial(_train, corpus), runs=1) for corpus in ROW_TOKENS_AT_MOST}
CASES["two_ranks"] = Case(_two_ranks, runs=1)
