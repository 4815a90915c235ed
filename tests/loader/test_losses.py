"""`record_loss` and `losses`. Each source has its own ids, so the labels alone tell whose a loss is."""

from itertools import islice

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, pad

import samestep
from samestep.loader import losses as module
from tests.support.ranks import run_threads

RANGES = {"code": range(1, 10), "web": range(10, 20)}
TABLE = torch.randn(20, 20, generator=torch.Generator().manual_seed(0))
"""A model: the logits after each id."""


def documents(name, count=23):
    random = np.random.default_rng(len(name))
    rows = [random.choice(RANGES[name], length) for length in random.choice([1, 2, 5, 11], count)]
    return [{"input_ids": ids.tolist(), "loss_mask": (random.random(len(ids)) < 0.8).tolist()} for ids in rows]


def mixed():
    return samestep.mix({"web": (documents("web"), 2), "code": (documents("code"), 1)})


def token_losses(batch):
    logits = TABLE[batch["input_ids"][:, :-1]]
    return cross_entropy(logits.transpose(1, 2), batch["labels"][:, 1:], reduction="none")


def by_label(batches):
    found = {name: [] for name in RANGES}
    for batch in batches:
        for label, loss in zip(batch["labels"][:, 1:].flatten().tolist(), token_losses(batch).flatten(), strict=True):
            if label != -100:
                found["code" if label < 10 else "web"].append(loss.item())
    return {name: np.mean(each) for name, each in found.items()}


def logits(loader, batch):
    loader.record_loss(TABLE[batch["input_ids"]].requires_grad_())


def shifted_losses(loader, batch):
    loader.record_loss(token_losses(batch).masked_fill(batch["labels"][:, 1:] == -100, torch.nan))


def with_targets(loader, batch):
    targets = pad(batch["labels"][:, 1:], (0, 1), value=-100)
    losses = cross_entropy(TABLE[batch["input_ids"]].flatten(0, 1), targets.flatten(), reduction="none")
    loader.record_loss(losses, targets=targets)


def sliced_logits(loader, batch):
    loader.record_loss(TABLE[batch["input_ids"]][:, :-1], targets=batch["labels"][:, 1:])


def sample_means(loader, batch):
    losses, counted = token_losses(batch), batch["labels"][:, 1:] != -100
    if len(losses) < len(loader.sources):
        owners = (batch["position_ids"] == 0).cumsum(1)[:, 1:] - 1
        return loader.record_loss(
            torch.stack([losses[counted & (owners == n)].mean() for n in range(len(loader.sources))])
        )
    return loader.record_loss(losses.sum(1) / counted.sum(1))


LAYOUTS = {
    "packed": {"pack": samestep.Pack(8)},
    "packed and balanced": {"pack": samestep.Pack(8), "balance": samestep.Balance()},
    "flat": {"balance": samestep.Balance(layout="flat")},
    "padded": {"balance": samestep.Balance(layout="padded")},
}


@pytest.mark.parametrize("record", [logits, shifted_losses, with_targets, sliced_logits, sample_means])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_source_gets_the_mean_over_its_labels_on_all_ranks(layout, record, monkeypatch):
    monkeypatch.setattr(module, "_CHUNK", 70)

    def rank(topology):
        options = {"grad_accum_steps": 2, "repeat": True, "topology": topology, **LAYOUTS[layout]}
        with samestep.Loader(mixed(), 3, **options) as loader:
            results, batches = [], iter(loader)
            for _ in range(2):
                seen = []
                for batch in islice(batches, 4):
                    record(loader, batch)
                    seen.append(batch)
                results.append((loader.losses(), seen))
            assert loader.losses() == {}
            return results

    for (first, seen), (second, more) in zip(*run_threads(2, rank), strict=True):
        assert first == second == pytest.approx(by_label(seen + more), rel=1e-5)


@pytest.mark.parametrize("layout", ["flat", "padded"])
def test_padding_does_not_count(layout):
    rows, expected = documents("web", 13), []
    for row in rows:
        ids = torch.tensor(row["input_ids"])
        expected += cross_entropy(TABLE[ids[:-1]], ids[1:], reduction="none")[row["loss_mask"][1:]].tolist()

    def rank(topology):
        with samestep.Loader(rows, 2, drop_last=False, topology=topology, **LAYOUTS[layout]) as loader:
            for batch in loader:
                logits(loader, batch)
            return loader.losses()

    assert run_threads(3, rank) == [{"data": pytest.approx(np.mean(expected))}] * 3


def test_samples_without_label_tokens_weigh_alike():
    with samestep.Loader([float(number) for number in range(7)], 3, drop_last=False) as loader:
        for batch in loader:
            loader.record_loss(batch)
        assert loader.losses() == {"data": pytest.approx(3)}


def test_low_precision_logits_are_converted_a_part_at_a_time(monkeypatch):
    monkeypatch.setattr(module, "_CHUNK", 100)
    with samestep.Loader(mixed(), 16, repeat=True, pack=samestep.Pack(8)) as loader:
        batch = next(iter(loader))
        given = TABLE[batch["input_ids"]].bfloat16()
        with torch.profiler.profile(profile_memory=True) as profile:
            loader.record_loss(given)
        assert max(event.self_cpu_memory_usage for event in profile.events()) < given.nbytes / 2
        assert loader.losses() == pytest.approx(by_label([batch]), rel=0.01)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (torch.tensor(1.0), "mean loss cannot be split"),
        (torch.ones(2, 8), "pass targets="),
        (torch.ones(3), "for 2 samples"),
    ],
)
def test_values_that_fit_no_labels_are_refused(values, message):
    with samestep.Loader(mixed(), 2, repeat=True, pack=samestep.Pack(8)) as loader:
        next(iter(loader))
        with pytest.raises(samestep.ConfigError, match=message):
            loader.record_loss(values)
