"""Measurements on one GPU. They print figures, and fail only on a wrong result."""

import statistics
import time
from itertools import islice

import numpy as np
import torch
from torch.utils.data import DataLoader

import samestep
from samestep import Loader, Pack
from tests.gpu.flash import with_flash
from tests.gpu.job import documents, llama

LLAMA_1B = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5504, "num_hidden_layers": 16}


def model_of(job):
    if not job.on_gpu:
        return with_flash(llama(job.device))
    return with_flash(llama(job.device, torch.bfloat16, **LLAMA_1B, num_attention_heads=16))


def on_device(job, batch):
    return {name: x.to(job.device, non_blocking=True) if torch.is_tensor(x) else x for name, x in batch.items()}


def seconds_per_step(job, batches, step, steps):
    """The mean over so many steps, after a fifth as many to warm up."""
    batches = iter(batches)
    for count in (steps // 5, steps):
        job.synchronize()
        started = time.perf_counter()
        for batch in islice(batches, count):
            step(on_device(job, batch))
        job.synchronize()
    return (time.perf_counter() - started) / steps


def compare(job, title, step, steps, loaders):
    """Prints each loader's time for a step, over that with the same batches already on the device."""
    ready = [on_device(job, batch) for batch in islice(next(iter(loaders.values()))(), steps + steps // 5)]
    loaders, times = {"on the device": lambda: ready} | loaders, {}
    for _ in range(3 if job.on_gpu else 1):
        for name, make in loaders.items():
            times.setdefault(name, []).append(seconds_per_step(job, make(), step, steps))
    floor = statistics.median(times["on the device"])
    print(title)
    for name, each in times.items():
        spread = f"{min(each) * 1e3:.1f} to {max(each) * 1e3:.1f} ms"
        print(f"    {name:32} {statistics.median(each) / floor:5.3f} ({spread})")


def speed_of_packed_text(job):
    model, length = model_of(job), 8192 if job.on_gpu else 64
    stream = job.stream("web", lambda: documents(length // 2, length // 16, 1.1, length))

    def loader(**options):
        return lambda: Loader(stream, 1, pack=Pack(length), shuffle_buffer=128, repeat=True, **options)

    loaders = {"defaults": loader(), "1 worker, pinned": loader(num_workers=1, pin_memory=True)}
    title = f"Llama, forward and backward on {length} packed tokens from Parquet"
    compare(job, title, lambda batch: model(**batch).loss.backward(), 15 if job.on_gpu else 2, loaders)


class Images:
    def __init__(self, side):
        self.pixels = np.random.default_rng(0).integers(0, 256, (64, 3, side, side), np.uint8)

    def __len__(self):
        return 10**5

    def __getitem__(self, index):
        return {"image": torch.from_numpy(self.pixels[index % 64]).flip(-1)}


def speed_of_images(job):
    side, size, width, workers = (224, 256, 1024, 8) if job.on_gpu else (16, 2, 8, 1)
    layers = [torch.nn.Conv2d(3, width, 16, 16), *(torch.nn.Conv2d(width, width, 3, padding=1) for _ in range(8))]
    model, images = torch.nn.Sequential(*layers).to(job.device, torch.bfloat16), Images(side)

    def step(batch):
        model(batch["image"].bfloat16() / 255).float().square().mean().backward()

    def stock():
        return DataLoader(images, size, shuffle=True, num_workers=workers, pin_memory=job.on_gpu)

    loaders = {
        "Loader": lambda: Loader(images, size, num_workers=workers),
        "Loader, pinned": lambda: Loader(images, size, num_workers=workers, pin_memory=True),
        "prepare, pinned": lambda: samestep.prepare(stock()),
        "torch's DataLoader, pinned": stock,
    }
    title = f"Convolutions on {size} images of {side} x {side}, {workers} workers"
    compare(job, title, step, 40 if job.on_gpu else 2, loaders)


MEASUREMENTS = [speed_of_packed_text, speed_of_images]
