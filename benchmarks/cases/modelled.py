"""What a step would cost on many ranks under the cost model, and how long planning it takes. No model runs here."""

# ruff: noqa: E402  Megatron can be imported only once the stand-ins are in place.

import time
from contextlib import suppress
from functools import partial

from tests.megatron import cpu_shim

cpu_shim.import_megatron("megatron.core")

import numpy as np
from megatron.core.datasets.data_schedule import DpBalancedScheduler
from transformers.trainer_pt_utils import BatchRebalanceSampler

from benchmarks import lengths
from benchmarks.tables import MODELLED_DATA, MODELLED_RANKS
from benchmarks.timing import Case
from samestep import Balance, Pack
from samestep.feeds.dealing import plan_steps
from samestep.feeds.feed import NextStep
from samestep.order import packing
from samestep.order.steps import Sizes, Work
from samestep.runtime.settings import Settings

HIDDEN_SIZE = 4096
RANK_STEPS = 512
"""Each figure is a sum over so many steps of one rank: 64 steps on 8 ranks, and one on 512."""
SHAPES = {"chat": (None, 4, 2), "code_32k": (2**15, 2, 4), "code_128k": (2**17, 1, 8)}
"""The length that is packed to, the micro-batch size and the accumulation steps."""

prepare = lengths.code


def _documents(seq_length, samples, seed):
    """The length of each document of a step, and the sample that it lies in."""
    if seq_length is None:
        return lengths.chat(samples, seed), np.arange(samples)
    files, random = lengths.code(), np.random.default_rng(seed)
    passes = [random.permutation(files) for _ in range(samples * seq_length // files.sum() + 1)]
    segments, _ = packing.plan(Pack(seq_length), np.concatenate(passes), 0)
    inside = segments.cells < samples * seq_length
    return segments.lengths[inside], segments.cells[inside] // seq_length


def _planner(documents, owners, sizes, seq_length, layout="flat"):
    """The call by which a loader plans this step."""
    tokens, squares = (np.bincount(owners, each).astype(np.int64) for each in (documents, documents**2))
    settings = Settings(balance=Balance(layout, HIDDEN_SIZE), pack=seq_length and Pack(seq_length))
    work = Work(0, tokens, squares, tokens, tokens)
    return partial(plan_steps, NextStep(0, 0, None, sizes, 0), sizes.step, settings, work)


def _cost(batches, costs, ranks):
    """`batches` lists the ranks' batches of the first micro-step, then of the second. None pays for padding."""
    return np.reshape([costs[batch].sum() for batch in batches], (-1, ranks)).max(axis=1).sum()


def _bound(costs, sizes):
    """No plan beats the mean rank, or the dearest sample. With one sample in a batch, sorting is the best plan."""
    forced = np.sort(costs)[:: -sizes.ranks].sum() if sizes.micro_batch_size == 1 else costs.max()
    return max(costs.sum() / sizes.ranks, forced)


def _rebalanced(tokens, sizes):
    """Every rank's sampler computes all ranks' batches, so one is asked for all."""
    sampler = BatchRebalanceSampler(tokens, sizes.step, sizes.ranks, sizes.grad_accum_steps)
    per_rank = sampler._assign(range(sizes.step), tokens)
    return [batch for micro_step in zip(*per_rank, strict=True) for batch in micro_step]


def _scheduled(documents, ranks, capacity):
    groups = DpBalancedScheduler(capacity, 1, ranks, None).get_groups_and_subsamples(list(enumerate(documents)))
    return [batch for micro_step in groups for batch in micro_step]


def _costs(data, ranks):
    seq_length, sizes = SHAPES[data][0], Sizes(ranks, *SHAPES[data][1:])
    totals = dict.fromkeys(["samestep", "bound", "mean", "plain", "rebalance"], 0)
    capacities = [(seq_length or lengths.LONGEST_CHAT) * factor for factor in (1, 2, 4) if factor <= SHAPES[data][1]]
    scheduled = dict.fromkeys(capacities, 0)
    for seed in range(RANK_STEPS // ranks):
        documents, owners = _documents(seq_length, sizes.step, seed)
        own = 6 * HIDDEN_SIZE * documents + documents**2
        costs, plan = np.bincount(owners, own), _planner(documents, owners, sizes, seq_length)()
        totals["samestep"] += _cost(np.split(plan.positions, plan.counts.cumsum()[:-1]), costs, ranks)
        totals["bound"] += _bound(costs, sizes)
        totals["mean"] += costs.sum() / ranks
        totals["plain"] += _cost(np.arange(sizes.step).reshape(-1, sizes.micro_batch_size), costs, ranks)
        totals["rebalance"] += _cost(_rebalanced(np.bincount(owners, documents).tolist(), sizes), costs, ranks)
        for capacity in capacities:
            cost = np.inf
            with suppress(AssertionError):  # It finds no plan for some steps.
                cost = _cost(_scheduled(documents.tolist(), ranks, capacity), own, ranks)
            scheduled[capacity] += cost
    totals["megatron"] = min(scheduled.values())
    return {f"{name}_cost": float(total / totals["mean"]) for name, total in totals.items() if name != "mean"}


def _planning():
    figures = {}
    for layout, data in [("flat", "chat"), ("padded", "chat"), ("packed", "code_32k")]:
        seq_length, sizes = SHAPES[data][0], Sizes(512, *SHAPES[data][1:])
        plan = _planner(*_documents(seq_length, sizes.step, 0), sizes, seq_length, None if seq_length else layout)
        seconds = []
        for _ in range(20):
            started = time.process_time()
            plan()
            seconds.append(time.process_time() - started)
        figures[f"{layout}_ms"] = float(np.median(seconds) * 1e3)
    return figures


CASES = {
    **{f"{data}_{n}": Case(partial(_costs, data, n), runs=1) for data in MODELLED_DATA for n in MODELLED_RANKS},
    "planning": Case(_planning, runs=2),
}
