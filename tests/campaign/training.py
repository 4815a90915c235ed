"""A training script without a model, and the check of what it was given against an unbroken run."""

import json
import time
import zlib
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path

import torch.distributed as dist

from samestep import Loader
from tests.campaign.corpus import RECIPES


@dataclass
class Order:
    """What stays the same over a run's restarts."""

    recipe: str
    options: dict
    skip: list = field(default_factory=list)

    def loader(self, data_folder, micro_batch_size, **options):
        open_data, needed = RECIPES[self.recipe]
        return Loader(open_data(data_folder), micro_batch_size, **self.options | needed | options)

    def unbroken(self, data_folder, samples):
        """One rank's samples, with no worker and no restart. The skip ranges are cut out here, not by the loader."""
        skipped = {index for start, stop in self.skip for index in range(start, stop)}
        with self.loader(data_folder, 8) as loader:
            order = (sample for batch in epochs(loader) for sample in digests(batch))
            return list(islice((sample for index, sample in enumerate(order) if index not in skipped), samples))


@dataclass
class Start:
    """What may change with each start."""

    ranks: int
    num_workers: int
    micro_batch_size: int
    grad_accum_steps: int
    batches: int
    batches_per_save: int
    synchronous: bool = True
    """Whether the ranks meet after each batch, as for gradients. If not, a death is mostly the loader's to notice."""
    timeout: float = 600


class LostPeer(Exception):
    """The script's own collective has failed."""


def epochs(loader):
    return (batch for _ in count() for batch in loader)


def digests(batch):
    """A number for each sample, from all its values in all columns."""
    rows = zip(*(batch[name] for name in sorted(batch)), strict=True)
    return [
        zlib.crc32(str([value if isinstance(value, str) else value.tolist() for value in row]).encode()) for row in rows
    ]


def train(report, order, start, data_folders, checkpoints):
    """The script counts its samples itself, so that a wrong `position` cannot hide a wrong resume."""
    rank, size = dist.get_rank(), start.micro_batch_size
    _meet()
    report("ready")
    shape = {"grad_accum_steps": start.grad_accum_steps, "num_workers": start.num_workers, "timeout": start.timeout}
    loader = order.loader(data_folders[rank], size, skip=order.skip, **shape)
    consumed = _load(loader, checkpoints)
    for number, batch in enumerate(islice(epochs(loader), start.batches), 1):
        report("batch", first=consumed + rank * size, samples=digests(batch))
        consumed += start.ranks * size
        assert loader.position == consumed
        time.sleep(0.001)
        if start.synchronous:
            _meet()
        if number % start.batches_per_save == 0:
            _save(report, loader, checkpoints, consumed)
    _meet()


def check_samples(order, data_folder, batches):
    """Every batch must be right, also one whose work a kill has undone, and no position may be left out."""
    end = max(batch["first"] + len(batch["samples"]) for batch in batches)
    unbroken, seen = order.unbroken(data_folder, end), set()
    for batch in batches:
        first, stop = batch["first"], batch["first"] + len(batch["samples"])
        assert batch["samples"] == unbroken[first:stop], f"Rank {batch['rank']} got other samples at {first}."
        seen.update(range(first, stop))
    assert seen >= set(range(batches[-1]["first"])), "Some positions were never delivered."
    return sum(len(batch["samples"]) for batch in batches)


def _meet():
    try:
        dist.barrier()
    except RuntimeError as error:
        raise LostPeer(str(error)) from error


def _save(report, loader, checkpoints, consumed):
    """As the frameworks do it: each rank writes a file, and then one rank marks the folder as the latest."""
    report("saving")
    folder = checkpoints / f"{consumed}-on-{dist.get_world_size()}"
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"consumed": consumed, "loader": loader.state_dict()})
    with (folder / f"{dist.get_rank()}.json").open("w") as file:
        print(text[:100], end="", file=file, flush=True)
        time.sleep(0.005)  # Room for a kill to leave half a file.
        file.write(text[100:])
    _meet()
    if dist.get_rank() == 0:
        Path(checkpoints, "next").write_text(folder.name)
        Path(checkpoints, "next").replace(checkpoints / "latest")
    report("saved")


def _load(loader, checkpoints):
    if not (latest := checkpoints / "latest").exists():
        return 0
    texts = {path.read_text() for path in (checkpoints / latest.read_text()).iterdir()}
    assert len(texts) == 1, "The ranks have saved different states."
    saved = json.loads(texts.pop())
    loader.load_state_dict(saved["loader"])
    return saved["consumed"]
