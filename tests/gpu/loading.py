"""Checks of the loaders in a process that uses its GPU. The oracle is the same loader with no workers or pinning."""

import gc
import os
import time
import weakref
from contextlib import contextmanager
from itertools import islice

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import samestep
from samestep import Loader, Pack
from tests.gpu.job import NCCL_SECONDS, documents

BATCHES = 4


def noisy(row):
    return {"input_ids": row["input_ids"][:4], "noise": torch.rand(3)}


def stacked(rows):
    return {"input_ids": torch.tensor([row["input_ids"][:4] for row in rows]), "noise": torch.rand(3)}


class NoisyRows:
    rows = documents()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return noisy(self.rows[index])


class SeedingRows(NoisyRows):
    def __getitem__(self, index):
        torch.manual_seed(index)  # This also seeds the GPU.
        return super().__getitem__(index)


class NoisyStream(IterableDataset):
    def __iter__(self):
        return map(noisy, NoisyRows.rows)


def loaders(job, **options):
    """One loader for each way in which batches are made, with its name."""
    stream, rows = job.stream("documents", documents), documents()
    yield "indexed", Loader(rows, 3, **options)
    yield "indexed, random", Loader(NoisyRows(), 3, **options)
    yield "indexed, collate_fn", Loader(rows, 3, collate_fn=stacked, **options)
    yield "stream", Loader(stream, 3, shuffle_buffer=16, **options)
    yield "stream, random", Loader(stream.map(noisy), 3, lanes=2, shuffle_buffer=16, **options)
    yield "stream, collate_fn", Loader(stream, 3, collate_fn=stacked, **options)
    yield (
        "packed mix",
        Loader(samestep.mix({"a": (stream, 2), "b": (rows, 1)}), 2, pack=Pack(32), repeat=True, **options),
    )
    yield "indexed, seeds itself", Loader(SeedingRows(), 3, **options)
    yield "prepared sampler", samestep.prepare(DataLoader(NoisyRows(), 3, sampler=range(95, -1, -1), **options))
    options["num_workers"] = min(options.get("num_workers", 0), 1)  # This stream does not split itself.
    yield "prepared stream", samestep.prepare(DataLoader(NoisyStream(), 3, **options))


def tensors(batch):
    if isinstance(batch, torch.Tensor):
        return [batch]
    return [tensor for each in (batch.values() if isinstance(batch, dict) else batch) for tensor in tensors(each)]


def take(job, loader, count=BATCHES, pinned=False):
    """The values of some batches, after a trip to the device. Each is followed by a collective, as in training."""
    values = []
    with loader:
        for batch in islice(loader, count):
            assert all(each.is_pinned() == pinned for each in tensors(batch) if each.is_cpu)
            moved = [each.to(job.device, non_blocking=True) for each in tensors(batch)]
            dist.all_reduce(moved[0].sum())
            values.append([each.tolist() for each in moved])
    assert len(values) == count
    return values


def require_plain_batches(job, default_device, **options):
    """Each kind of loader gives the plain one's batches, and leaves the device's generator alone."""
    generator = torch.cuda if job.on_gpu else torch
    # Without workers, the data's own code draws on the default device.
    with torch.device("cpu") if options.get("num_workers") else default_device:
        expected = {name: take(job, loader) for name, loader in loaders(job)}
    torch.manual_seed(time.time_ns())
    before, wrong = generator.get_rng_state(), {}
    with default_device:
        for name, loader in loaders(job, **options):
            try:
                assert take(job, loader, pinned=job.on_gpu and options["pin_memory"]) == expected[name]
            except Exception as error:
                wrong[name] = error
    assert not wrong, f"with {options}: {wrong}"
    assert generator.get_rng_state().equal(before)


@contextmanager
def device_garbage(job):
    """Garbage that aborts a forked worker if that frees it: CUDA's own objects, or a stand-in on the CPU."""
    gc.collect()
    gc.disable()
    try:
        cycle, parent = [torch.ones(1024, pin_memory=job.on_gpu)], os.getpid()
        weakref.finalize(cycle[0], lambda: os.getpid() == parent or job.on_gpu or os.abort())
        cycle += [cycle, cycle[0].to(job.device, non_blocking=True)]
        if job.on_gpu:
            cycle[2].record_stream(torch.cuda.Stream())
            cycle.append(torch.cuda.current_stream().record_event())
        del cycle
        yield
    finally:
        gc.enable()


def batches_are_pinned(job):
    require_plain_batches(job, torch.device("cpu"), pin_memory=True)


def workers_start_after_cuda_and_their_batches_are_pinned(job):
    require_plain_batches(job, torch.device("cpu"), pin_memory=True, num_workers=2)


def workers_leave_the_devices_garbage_alone(job):
    def collecting(row):
        if row["input_ids"] == NoisyRows.rows[0]["input_ids"]:
            gc.collect()
        return row

    class Rows(NoisyRows):
        def __getitem__(self, index):
            return collecting(self.rows[index])

    for data in (Rows(), job.stream("documents", documents).map(collecting)):
        with Loader(data, 48 // job.size, shuffle=False, num_workers=1) as loader, device_garbage(job):
            assert len(list(loader)) == 2


def the_default_device_makes_no_difference(job):
    require_plain_batches(job, job.device, pin_memory=True)


def the_default_device_makes_no_difference_to_workers(job):
    require_plain_batches(job, job.device, pin_memory=True, num_workers=2)


def a_sampler_may_draw_on_the_default_device(job):
    def dataloader(workers):
        generator = torch.Generator(job.device).manual_seed(1)
        return DataLoader(range(24), 2, shuffle=True, generator=generator, num_workers=workers)

    with job.device:
        expected = [batch.tolist() for batch in dataloader(0)][job.rank :: job.size]
        for workers in (0, 1):
            with samestep.prepare(dataloader(workers)) as loader:
                assert [batch.tolist() for batch in loader] == expected


def data_may_lie_on_the_device(job):
    def batches(device, state=None):
        with Loader(TensorDataset(torch.arange(48, device=device, dtype=torch.bfloat16)), 3) as loader:
            if state:
                loader.load_state_dict(state)
            return [batch.tolist() for (batch,) in islice(loader, 2)], loader.state_dict()

    first, state = batches(job.device)
    assert (first, batches(job.device, state)[0]) == (batches("cpu")[0], batches("cpu", state)[0])


def every_kind_of_loader_resumes_exactly(job):
    options = {"pin_memory": True, "num_workers": 2}
    for (name, unbroken), (_, first), (_, second) in zip(*(loaders(job, **options) for _ in range(3)), strict=True):
        expected, before = take(job, unbroken, 4, job.on_gpu), take(job, first, 2, job.on_gpu)
        second.load_state_dict(first.state_dict())
        assert before + take(job, second, 2, job.on_gpu) == expected, name


def gather_returns_each_row_once_on_the_device(job):
    with Loader(range(23), 4, shuffle=False, drop_last=False) as loader:
        parts = [loader.gather({"logits": batch.to(job.device, torch.bfloat16)[:, None]})["logits"] for batch in loader]
    assert {(each.device, each.dtype) for each in parts} == {(job.device, torch.bfloat16)}
    assert torch.cat(parts).flatten().tolist() == list(range(23))


def the_loader_gives_up_before_nccl_does(job):
    assert Loader(range(8), 1)._settings.timeout == (0.9 * NCCL_SECONDS if job.on_gpu else 1620)


CHECKS = [
    batches_are_pinned,
    workers_start_after_cuda_and_their_batches_are_pinned,
    workers_leave_the_devices_garbage_alone,
    the_default_device_makes_no_difference,
    the_default_device_makes_no_difference_to_workers,
    a_sampler_may_draw_on_the_default_device,
    data_may_lie_on_the_device,
    every_kind_of_loader_resumes_exactly,
    gather_returns_each_row_once_on_the_device,
    the_loader_gives_up_before_nccl_does,
]
