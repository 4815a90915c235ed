"""Balanced against plain steps, on one GPU with a real variable-length attention kernel."""

import time
from itertools import islice

import numpy as np
import pyarrow as pa
import torch
from torch.nn.utils.rnn import pad_sequence

from samestep import Balance, Loader, Pack, Topology
from samestep.hooks.borders import flash_borders
from tests.gpu.flash import with_flash
from tests.gpu.job import documents, llama
from tests.gpu.speed import model_of, on_device

RANKS, MICRO_STEPS = 8, 4


def padded(rows):
    ids = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def train_on_rows(job, model, rows, attention, *, size=8, weighted=True, **options):
    """Seconds and peak bytes for one pass in steps of 32 rows, and the last step's gradient."""
    model.config._attn_implementation = attention
    model.zero_grad()
    if job.on_gpu:
        torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated() if job.on_gpu else 0
    loader = Loader(rows, size, grad_accum_steps=32 // size, pin_memory=True, **options)
    job.synchronize()
    started = time.perf_counter()
    for number, batch in enumerate(loader):
        if number % loader.grad_accum_steps == 0:
            model.zero_grad()
        loss = model(**on_device(job, batch)).loss
        (loss * (loader.loss_weight if weighted else 1) / loader.grad_accum_steps).backward()
    job.synchronize()
    seconds, peak = time.perf_counter() - started, torch.cuda.max_memory_allocated() - held if job.on_gpu else 0
    return seconds, peak, torch.cat([each.grad.flatten() for each in model.parameters()])


def speed_of_balanced_chat(job):
    model, (steps, median, repeats) = model_of(job), (8, 400, 3) if job.on_gpu else (1, 8, 1)
    rows = pa.Table.from_pylist(documents(32 * steps, median, 0.9, 10 * median))
    tokens, width = sum(map(len, rows["input_ids"])), model.config.hidden_size
    flash, plain = "flash_attention_2", {"collate_fn": padded}
    ways = {
        "plain, SDPA": ("sdpa", plain),
        "plain, flash": (flash, plain),
        "padded layout, SDPA": ("sdpa", {"balance": Balance("padded", width)}),
        "padded layout, flash": (flash, {"balance": Balance("padded", width)}),
        "flat layout, flash": (flash, {"balance": Balance("flat", width)}),
        "plain in batches of 4, SDPA": ("sdpa", plain | {"size": 4}),
        "plain, SDPA, no loss_weight": ("sdpa", plain | {"weighted": False}),
    }
    reference, found = None, {}
    for _ in range(repeats):  # The fastest counts, since the first also warms up.
        for name, (attention, options) in ways.items():
            seconds, peak, gradient = train_on_rows(job, model, rows, attention, **options)
            reference = gradient.float() if reference is None else reference
            error = float((gradient - reference).norm() / reference.norm())
            found[name] = min(found.get(name, (np.inf,)), (seconds, peak, error))
    print(f"Llama on {steps} steps of 4 x 8 rows, {tokens} tokens")
    for name, (seconds, peak, error) in found.items():
        speed = f"{tokens / seconds:7.0f} tokens/s ({found['plain, SDPA'][0] / seconds:.2f} x)"
        print(f"    {name:32} {speed}, {peak / 2**30:5.1f} GiB beside the weights, gradient off by {error:.1e}")
    rounding = 3 * found["plain in batches of 4, SDPA"][2] + (0.01 if job.on_gpu else 1e-5)
    assert all(error < rounding for name, (_, _, error) in found.items() if "layout" in name)


def speed_of_balanced_packed_code(job):
    """One GPU takes the micro-batches of all ranks one after the other. A micro-step lasts as long as its slowest."""
    steps, length, sizes = (6, 32768, {"hidden_size": 2048, "intermediate_size": 5504}) if job.on_gpu else (1, 64, {})
    dtype, heads = (torch.bfloat16, 16) if job.on_gpu else (torch.float32, 2)
    model = with_flash(llama(job.device, dtype, num_attention_heads=heads, **sizes))
    rows = pa.Table.from_pylist(documents(9 * steps * RANKS * MICRO_STEPS, length // 20, 1.5, length))

    def seconds(batch):
        batch = on_device(job, batch | flash_borders(batch["position_ids"]))
        job.synchronize()
        started = time.perf_counter()
        model(**batch).loss.backward()
        job.synchronize()
        return time.perf_counter() - started

    def of_rank(rank, balance):
        """Each micro-batch's seconds, and the sum of its documents' squared lengths."""
        options = {"pack": Pack(length, method="best_fit"), "repeat": True, "balance": balance}
        with Loader(
            rows, 1, grad_accum_steps=MICRO_STEPS, topology=Topology.simulated(rank, RANKS), **options
        ) as loader:
            for batch in islice(loader, steps * MICRO_STEPS):
                lengths = flash_borders(batch["position_ids"])["cu_seq_lens_q"].diff().long()
                yield seconds(batch), int(lengths.square().sum())

    width = model.config.hidden_size
    list(islice(of_rank(0, None), 2))
    print(f"2 layers on {steps} steps of {MICRO_STEPS} x {RANKS} ranks x {length} packed tokens, rank after rank")
    for name, balance in {"plain": None, "balanced": Balance(hidden_size=width)}.items():
        times, squares = np.array([list(of_rank(rank, balance)) for rank in range(RANKS)]).transpose(2, 0, 1)
        costs = 6 * width * length + squares
        measured, modelled = (each.max(axis=0).sum() / each.mean(axis=0).sum() for each in (times, costs))
        slope, constant = np.polyfit(squares.ravel(), times.ravel(), 1)
        print(
            f"    {name:9} {times.max(axis=0).sum() / steps * 1e3:.0f} ms a step, imbalance {measured:.3f} (modelled "
            f"{modelled:.3f}); best fit {constant / slope / length / width:.1f} * hidden_size * n + n * n, "
            f"r = {np.corrcoef(squares.ravel(), times.ravel())[0, 1]:.3f}"
        )


MEASUREMENTS = [speed_of_balanced_chat, speed_of_balanced_packed_code]
