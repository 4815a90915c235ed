"""Seeded runs that are killed at random moments and restarted in another shape."""

import random
import time
from collections import Counter

from tests.campaign.corpus import RECIPES, write_corpus
from tests.campaign.launcher import Launch, Loopback, kill
from tests.campaign.training import Order, Start, check_samples, train

VICTIMS = ("one rank", "one worker", "all ranks but no worker", "every process")
MOMENTS = ("start-up", "training", "training", "a save", "a save")


def main(folder, runs, first_seed):
    """A seed fixes a run's data, shapes and victims. The instant of a kill also depends on the scheduler."""
    data, tally, failed = write_corpus(folder / "data"), Counter(), []
    for seed in range(first_seed, first_seed + runs):
        story, began = [], time.monotonic()
        try:
            run(seed, data, folder / f"run-{seed}", story, tally)
        except AssertionError as error:
            failed.append(seed)
            print(f"seed {seed}: FAILED", *story, error, sep="\n  ", flush=True)
        else:
            print(f"seed {seed}: ok, {story[0].recipe}, {time.monotonic() - began:.1f} s", flush=True)
    for name, number in sorted(tally.items()):
        print(f"{number:8} {name}")
    print(f"{runs - len(failed)} of {runs} runs delivered the unbroken run's samples and left no process.")
    assert not failed, f"These seeds have failed: {failed}"


def run(seed, data, checkpoints, story, tally):
    draw, batches = random.Random(seed), []
    story.append(order := _order(seed, draw))
    kills = [(draw.choice(VICTIMS), draw.choice(MOMENTS)) for _ in range(draw.randint(1, 3))]
    for planned in [*kills, None]:
        start = _start(draw, planned)
        story.append((start, planned))
        with Launch([Loopback] * start.ranks, train, order, start, [data] * start.ranks, checkpoints) as job:
            if planned:
                _strike(job, start, *planned, random.Random(draw.random()), tally)
            else:
                job.succeed()
        batches += job.events["batch"]
    tally["samples compared"] += check_samples(order, data, batches)


def check_errors(errors):
    """What the survivors of a kill may raise: an error of samestep's that names the cause, or the script's own."""
    for error in errors:
        explained = error["ours"] and any(cause in error["text"] for cause in ("lost the other", "worker has died"))
        # torch raises this from its signal handler, wherever the script happens to be.
        from_torch = "DataLoader worker (pid" in error["text"]
        assert explained or from_torch or error["type"] == "LostPeer", f"Rank {error['rank']}: {error['traceback']}"


def _order(seed, draw):
    options = {
        "seed": seed,
        "shuffle": draw.random() < 0.85,
        "repeat": draw.random() < 0.5,
        "lanes": draw.choice([1, 3, 6, 64]),
        "shuffle_buffer": draw.choice([24, 60, 200]),
    }
    skip = [(first, first + draw.randint(1, 60)) for first in draw.sample(range(300), draw.choice([0, 0, 1, 3]))]
    return Order(list(RECIPES)[seed % len(RECIPES)], options, skip)


def _start(draw, planned):
    return Start(
        ranks=draw.choice([1, 2, 2, 3, 3, 4, 5]),
        num_workers=draw.choice([1, 2] if planned and planned[0] == "one worker" else [0, 0, 1, 2, 3]),
        micro_batch_size=draw.choice([1, 2, 3, 5, 8]),
        grad_accum_steps=draw.randint(1, 3),
        batches=300 if planned else 24,
        batches_per_save=draw.randint(1, 8),
        synchronous=draw.random() < 0.5,
        # A rank that dies before the loaders have connected closes no socket, so only the timeout tells of it.
        timeout=5 if planned and planned[1] == "start-up" else 600,
    )


def _strike(job, start, victim, moment, draw, tally):
    batches = draw.randint(1, 48)
    event, times, seconds = {
        "start-up": ("ready", 1, 0.15),
        "training": ("batch", batches, 0.01),
        "a save": ("saving", 1 + batches // start.batches_per_save, 0.004),
    }[moment]
    job.wait_for(event, times * start.ranks)
    time.sleep(draw.uniform(0, seconds))
    ranks = [process.pid for process in job.ranks]
    workers = job.workers() if victim == "one worker" else []
    if victim == "one worker" and not workers:  # They are threads, or have not started yet.
        victim = "one rank"
    one = [draw.choice(workers or ranks)]
    for pid in {"all ranks but no worker": ranks, "every process": [-pid for pid in ranks]}.get(victim, one):
        kill(pid)
    codes = job.finish()
    check_errors(job.events["error"])
    tally.update(f"survivors raised {error['type']}" for error in job.events["error"])
    if not any(codes):
        tally["kills that the job outlived"] += 1
        return
    tally.update([f"kills of {victim}", f"kills aimed at {moment}"])
    tally["kills that left a save unfinished"] += len(job.events["saving"]) > len(job.events["saved"])
