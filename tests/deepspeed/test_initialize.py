"""`samestep.deepspeed.initialize`: its configs, its data, and the scripts that it stops."""

import base64
import copy
import csv
import gc
import json
import weakref
from argparse import Namespace
from itertools import chain, islice

import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.dataloader import DeepSpeedDataLoader, RepeatingLoader
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import samestep
from samestep import ConfigError
from tests.deepspeed import jobs
from tests.deepspeed.jobs import NUMBERS, Model, config, initialize, order, samples, train, unbroken_and_resumed
from tests.support.ranks import run_processes


def config_forms(folder):
    settings = config(scheduler={"type": "WarmupLR", "params": {}})
    before, text = copy.deepcopy(settings), json.dumps(settings, indent=1)
    (folder / "config.json").write_text("\ufeff" + text, newline="\r\n")
    (folder / "config.hjson").write_text("# A comment\n" + text.replace('"samestep"', "samestep"))
    path = str(folder / "config.json")
    args = Namespace(deepspeed_config=path, local_rank=-1)
    for form in (
        {"config": settings},
        {"config_params": settings},
        {"config": path},
        {"config": folder / "config.hjson"},
        {"config": base64.urlsafe_b64encode(text.encode()).decode()},
        {"args": args},
        {"args": Namespace(deepscale_config=path)},
    ):
        engine, optimizer, loader, scheduler = samestep.deepspeed.initialize(
            model=Model(), training_data=NUMBERS, **form
        )
        assert (optimizer, loader, scheduler) == (engine.optimizer, engine.training_dataloader, engine.lr_scheduler)
        assert samples([train(engine, loader, 1)]) == order([12])
        assert engine.tput_timer.global_step_count == 1
    assert settings == before
    assert args == Namespace(deepspeed_config=path, local_rank=0)
    assert isinstance(samestep.deepspeed.initialize(args, Model(), None, None, NUMBERS)[2], samestep.Loader)

    del settings["samestep"]
    assert isinstance(initialize(settings)[1], DeepSpeedDataLoader)
    own = samestep.Loader(NUMBERS, 2, seed=jobs.SEED)
    assert samples([train(*initialize(settings, own), 1)]) == order([12])


@pytest.mark.newest  # DeepSpeed 0.18 changes the config that it is given.
def test_every_form_of_config_turns_the_plugin_on(tmp_path):
    run_processes(1, config_forms, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": config({"num_worker": 2})}, "Unknown key 'num_worker'. Did you mean 'num_workers'?"),
        ({"config": {"same_step": {}}}, "Did you mean 'samestep'?"),
        ({"config": {"samestep": True}}, "must be an object"),
        ({"training_data": None}, "would train without samestep's loader"),
        ({"training_data": DataLoader(NUMBERS), "collate_fn": list}, "collate_fn has no effect"),
    ],
)
def test_a_mistake_is_refused_before_the_engine_is_built(arguments, message):
    with pytest.raises(ConfigError, match=message):
        samestep.deepspeed.initialize(**{"model": Model(), "config": config(), "training_data": NUMBERS, **arguments})


class TokenBudget:
    """A batch sampler with no batch size."""

    def __iter__(self):
        return (list(range(start, start + 1 + start % 3)) for start in range(36))


class OwnShare(IterableDataset):
    def __iter__(self):
        return iter(NUMBERS[:48][dist.get_rank() :: 2])


def foreign_loaders(folder):
    def sampler():
        return DistributedSampler(NUMBERS[:48], seed=3)

    loaders = [
        lambda: DataLoader(NUMBERS, 2, sampler=sampler()),
        lambda: RepeatingLoader(DataLoader(NUMBERS, 2, sampler=sampler())),
        lambda: DataLoader(NUMBERS, batch_sampler=TokenBudget()),
    ]
    runs = [
        unbroken_and_resumed(folder / str(number), lambda make=make: initialize(data=make()))
        for number, make in enumerate(loaders)
    ]
    own, expected = sampler(), []
    for epoch in range(2):
        own.set_epoch(epoch)
        expected += own
    for steps in runs[:2]:
        assert list(chain(*samples([steps]))) == expected
    assert [batch for step in runs[2] for batch in step.batches] == (list(TokenBudget())[dist.get_rank() :: 2] * 2)[:24]

    steps = unbroken_and_resumed(
        folder / "stream", lambda: initialize(config({"already_sharded": True}), DataLoader(OwnShare(), 2))
    )
    assert list(chain(*samples([steps]))) == list(range(dist.get_rank(), 48, 2)) * 2

    with pytest.raises(ConfigError, match=r"4.*2|2.*4"):
        initialize(data=DataLoader(NUMBERS, 4))


def test_a_dataloader_keeps_its_own_sampler(tmp_path):
    run_processes(2, foreign_loaders, tmp_path)


def wrong_loops():
    foreign = [(torch.tensor([1, 2]), torch.tensor([1, 2]))]
    engine, loader = initialize()
    with pytest.raises(ConfigError, match="Step 1 trained without a batch from samestep's loader"):
        train(engine, foreign, 1)

    engine, loader = initialize()
    with pytest.raises(ConfigError, match="took 14 samples from the loader for step 1, which trained on 12"):
        train(engine, islice(loader, 1, None), 1)

    engine, loader = initialize(data=DataLoader(NUMBERS, batch_sampler=[[0], [1, 2], [3, 4, 5]] * 8))
    with pytest.raises(ConfigError, match="took 7 batches from the loader for step 1, which trained on 6"):
        train(engine, islice(loader, 1, None), 1)

    engine, loader = initialize()
    state = loader.state_dict()
    next(iter(loader))
    loader.load_state_dict(state)
    assert samples([train(engine, loader, 1)]) == order([12])
    # A batch that is dropped later on, say for its length.
    assert samples([train(engine, islice(loader, 1, None), 2)]) == order([12], start=14)


def test_a_loop_that_could_not_be_resumed_is_stopped_at_its_first_step():
    run_processes(1, wrong_loops)


def discarded():
    engine, loader = initialize()
    train(engine, loader, 1)
    reference = weakref.ref(engine)
    engine.destroy()
    del engine
    gc.collect()
    assert reference() is None
    assert samples([train(*initialize(config() | {"samestep": {}}, loader), 1)]) == order([12], start=12)


def test_a_loader_outlives_its_engine_without_holding_it():
    run_processes(1, discarded)


def epochs():
    for drop_last, positions in ((None, [48, 96]), (False, [50, 100])):
        engine, loader = initialize(config(**({} if drop_last is None else {"dataloader_drop_last": drop_last})))
        for position in positions:
            for batch in loader:
                engine.backward(engine(*batch))
                engine.step()
            assert loader.position == position
            assert engine.micro_steps == 3 * engine.global_steps


def test_an_epoch_ends_with_an_optimizer_step():
    run_processes(2, epochs)


def monitored(folder):
    engine, loader = initialize(config(csv_monitor={"enabled": True, "output_path": str(folder), "job_name": "job"}))
    train(engine, loader, 5)
    return list(loader.stats())


def test_stats_reach_the_monitor_at_every_step(tmp_path):
    def read(name):
        with (tmp_path / "job" / f"Train_Data_{name.replace('/', '_')}.csv").open() as file:
            return [(int(samples), float(value)) for samples, value in list(csv.reader(file))[1:]]

    names, _ = run_processes(2, monitored, tmp_path)
    assert read("position") == [(samples, samples) for samples in (12, 24, 36, 48, 60)]
    assert "wait_seconds" in names
    assert all(len(read(name)) == 5 for name in names)


def with_credentials(folder):
    (folder / "rows.jsonl").write_text("".join(f'{{"number": {number}}}\n' for number in range(jobs.ROWS)))
    source = {"path": "json", "data_files": str(folder / "rows.jsonl"), "storage_options": {"secret": "hunter2"}}

    def collate(rows):
        return [torch.tensor([row["number"] for row in rows])] * 2

    engine, loader = initialize(config({"data": {"rows": source}}), None, collate_fn=collate)
    train(engine, loader, 1)
    engine.save_checkpoint(str(folder / "checkpoint"))


def test_credentials_in_the_section_stay_out_of_the_checkpoint(tmp_path):
    run_processes(1, with_credentials, tmp_path)
    (file,) = (tmp_path / "checkpoint").rglob("*.pt")
    assert b"train_batch_size" in file.read_bytes()
    assert b"hunter2" not in file.read_bytes()
