"""A step of six samples, on one, two and three ranks. A pass has 27, so epochs have four or five steps."""

from functools import partial
from itertools import islice

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.strategies import ModelParallelStrategy
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy as ShardingStrategy
from lightning.pytorch.tuner import Tuner
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import samestep
from tests.support.data import Files
from tests.support.kills import all_under_way, note, run_killed, take_notes
from tests.support.ranks import run_processes

ROWS = [{"id": number} for number in range(27)]
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def stream(size=1, **options):
    return samestep.Loader(Files([20, 3, 4], change=lambda row: {"id": row["id"]}), size, shuffle_buffer=8, **options)


def counted():
    loader = stream()
    assert loader.count() == 27
    return loader


LOADERS = {
    "sized": lambda: samestep.Loader(ROWS, 1),
    "sharded stream": stream,
    "counted": counted,
    "mix": lambda: samestep.Loader(samestep.mix({"a": (ROWS[:20], 3), "b": (ROWS[20:], 1)}), 1, repeat=True),
    "foreign": lambda: samestep.prepare(DataLoader(ROWS, shuffle=True)),
}


class Module(lightning.LightningModule):
    def __init__(self, folder, kind, pause=None):
        super().__init__()
        self.layer, self.folder, self.kind, self.pause = torch.nn.Linear(1, 1), folder, kind, pause
        self.validations = []

    def configure_model(self):
        if isinstance(self.trainer.strategy, ShardingStrategy):
            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def train_dataloader(self):
        return stream() if self.kind == "stream" else LOADERS[self.kind]()

    def training_step(self, batch, _):
        if self.pause and self.global_step == 7:
            self.pause()
        note(self.folder, (self.current_epoch, self.global_step), batch["id"].tolist())
        return self.layer(batch["id"].float()[:, None]).mean()

    def val_dataloader(self):
        self.validation = stream(4, shuffle=False, drop_last=False)
        return self.validation

    def on_validation_start(self):
        self.validations.append((self.global_step, []))

    def validation_step(self, batch, _):
        self.validations[-1][1].extend(self.validation.gather(batch["id"]).tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), momentum=0.9)


def fit(module, resume=None, saves=None, loader=None, ranks=1, accumulation=None, **options):
    saves = [] if saves is None else [ModelCheckpoint(module.folder, "{step}", save_top_k=-1, **saves)]
    options = ({"max_steps": 13} if module.kind == "mix" else {"max_epochs": 3}) | options
    options |= {"devices": ranks, "accumulate_grad_batches": accumulation or 6 // ranks, "num_sanity_val_steps": 0}
    if module.kind == "sharded stream" and ranks > 1:
        options["strategy"] = ShardingStrategy(ranks, 1)
    trainer = lightning.Trainer(callbacks=saves, enable_checkpointing=bool(saves), **QUIET, **options)
    if loader:
        module.train_dataloader = lambda: loader
    trainer.fit(module, ckpt_path=resume and module.folder / f"step={resume}.ckpt")
    return trainer


def after(steps, first):
    return {key: samples for key, samples in steps.items() if key[1] >= first}


def train_until_killed(folder, kind, pause):
    loader = None
    if kind == "sized":  # As in a script that passes its loader to fit(), where Lightning makes the process group.
        dist.barrier()
        dist.destroy_process_group()
        loader = LOADERS[kind]()
    fit(Module(folder / kind, kind, pause), saves={"every_n_train_steps": 3}, loader=loader, ranks=2)


def resume_all(folder):
    modules = {kind: Module(folder / kind, kind) for kind in LOADERS}
    for module in modules.values():
        fit(module, 6, ranks=3)
    return {kind: module.validations for kind, module in modules.items()}


def test_a_killed_fit_goes_on_with_the_same_steps_and_epochs_on_other_ranks(cli, tmp_path):
    run_killed(2, all_under_way, partial(train_until_killed, tmp_path), list(LOADERS))
    killed = {kind: take_notes(tmp_path / kind) for kind in LOADERS}
    assert cli.json("state", tmp_path / "sharded stream/step=6.ckpt")["position"] == 36
    results = run_processes(3, resume_all, tmp_path)[0]
    for kind in LOADERS:
        fit(Module(tmp_path / "unbroken", kind))
        unbroken = take_notes(tmp_path / "unbroken")
        epochs = [0] * 13 if kind == "mix" else [0] * 4 + [1] * 5 + [2] * 4
        ends = [] if kind == "mix" else [9, 13]
        if kind == "foreign":  # A DataLoader keeps its last three rows, which two ranks pad to four.
            epochs, ends = sorted([0, 1, 2] * 5), [10, 15]
            assert set(killed[kind].pop((0, 4))) >= set(unbroken[0, 4])
            killed[kind][0, 4] = unbroken[0, 4]
        assert list(unbroken) == [(epoch, step) for step, epoch in enumerate(epochs)], kind
        assert killed[kind] == dict(islice(unbroken.items(), 7)), kind
        assert take_notes(tmp_path / kind) == after(unbroken, 6), kind
        validations = [(step, sorted(rows)) for step, rows in results[kind]]
        assert validations == [(step, list(range(27))) for step in ends], kind


MOMENTS = {
    "step": {"every_n_train_steps": 1},
    "epoch": {"save_on_train_epoch_end": True},
    "validation": {"save_on_train_epoch_end": False},
}


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 13}], ids=["epochs", "steps"])
@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("kind", ["sized", "stream"])
def test_a_checkpoint_at_an_epochs_end_resumes_with_the_next_epoch(tmp_path, kind, moment, limit):
    fit(Module(tmp_path, kind), saves=MOMENTS[moment], **limit)
    unbroken = take_notes(tmp_path)
    for step in [4, 9] if kind == "sized" else [9]:  # The first epoch is shorter than the second.
        loader = stream(2) if kind == "stream" else samestep.Loader(ROWS, 2)
        fit(Module(tmp_path, kind), step, loader=loader, accumulation=3, **limit)
        assert take_notes(tmp_path) == after(unbroken, step)


def test_a_checkpoint_from_within_a_step_takes_that_step_again(tmp_path):
    fit(Module(tmp_path, "stream"), saves=MOMENTS["validation"], val_check_interval=16, max_epochs=2)
    unbroken = take_notes(tmp_path)
    fit(Module(tmp_path, "stream"), 2, max_epochs=2)
    assert take_notes(tmp_path) == after(unbroken, 2)


class Scheduled(Module):
    def configure_optimizers(self):
        optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@pytest.mark.parametrize("kind", ["sized", "counted"])
def test_estimated_stepping_batches_is_exact_and_does_not_lose_the_state(tmp_path, kind):
    trainer = fit(Scheduled(tmp_path, kind), saves=MOMENTS["step"])
    assert trainer.lr_scheduler_configs[0].scheduler.total_steps == trainer.global_step == 13
    unbroken = take_notes(tmp_path)
    fit(Scheduled(tmp_path, kind), 6)
    assert take_notes(tmp_path) == after(unbroken, 6)


def test_a_reloaded_loader_goes_on_where_the_last_one_was(tmp_path):
    fit(Module(tmp_path, "stream"))
    unbroken = take_notes(tmp_path)
    fit(Module(tmp_path, "stream"), reload_dataloaders_every_n_epochs=1)
    assert take_notes(tmp_path) == unbroken


def test_a_checkpoint_without_a_data_state_needs_a_seek(tmp_path):
    fit(Module(tmp_path, "sized"), saves=MOMENTS["step"], loader=DataLoader(ROWS), max_epochs=1)
    take_notes(tmp_path)
    with pytest.raises(samestep.StateError, match=r"no data state for its step 2.*seek"):
        fit(Module(tmp_path, "sized"), 2)
    (loader := samestep.Loader(ROWS, 1, shuffle=False)).seek(12)
    fit(Module(tmp_path, "sized"), 2, loader=loader, max_epochs=1)
    assert take_notes(tmp_path) == {(0, 2): list(range(12, 18)), (0, 3): list(range(18, 24))}


class Manual(Module):
    def __init__(self, folder, accumulation, counted=True):
        super().__init__(folder, "sized")
        self.automatic_optimization, self.accumulation, self.counted = False, accumulation, counted

    def train_dataloader(self):
        return samestep.Loader(ROWS, 6 // self.accumulation, grad_accum_steps=self.accumulation)

    def training_step(self, batch, number):
        note(self.folder, (self.current_epoch, number // self.accumulation), batch["id"].tolist())
        if (number + 1) % self.accumulation == 0:
            self.optimizers(use_pl_optimizer=self.counted).step()
            if number == 2:
                self.trainer.save_checkpoint(self.folder / "step=by hand.ckpt")
        if number == 3:
            self.trainer.save_checkpoint(self.folder / "step=within.ckpt")


@pytest.mark.parametrize("counted", [True, False])
def test_manual_optimization_resumes_with_whole_steps_at_another_accumulation(tmp_path, counted):
    fit(Manual(tmp_path, 3, counted), accumulation=1, max_epochs=1)
    _, *rest = take_notes(tmp_path).items()
    for moment in ("within", "by hand"):
        fit(Manual(tmp_path, 2, counted), moment, accumulation=1, max_epochs=1)
        assert take_notes(tmp_path) == dict(rest), moment


def test_an_accumulation_that_changes_during_fit_is_refused(tmp_path):
    def ramp(trainer, _):
        trainer.accumulate_grad_batches = 1 + trainer.current_epoch

    for callback in (GradientAccumulationScheduler({5: 2}), LambdaCallback(on_train_epoch_start=ramp)):
        trainer = lightning.Trainer(callbacks=callback, max_epochs=2, enable_checkpointing=False, **QUIET)
        with pytest.raises(samestep.ConfigError, match="changes accumulate_grad_batches"):
            trainer.fit(Module(tmp_path, "sized"))


def test_the_search_for_a_learning_rate_uses_up_no_samples(tmp_path):
    module, loader = Module(tmp_path, "sized"), samestep.Loader(ROWS, 3, shuffle=False)
    module.train_dataloader = lambda: loader
    trainer = lightning.Trainer(default_root_dir=tmp_path, max_epochs=1, enable_checkpointing=False, **QUIET)
    Tuner(trainer).lr_find(module, num_training=4, update_attr=False)
    take_notes(tmp_path)
    trainer.fit(module)
    assert [row for rows in take_notes(tmp_path).values() for row in rows] == list(range(27))


def test_overfit_batches_repeats_the_same_batches(tmp_path):
    fit(Module(tmp_path, "sized"), overfit_batches=6)
    first, *later = take_notes(tmp_path).values()
    assert later == [first, first]


class Curriculum(Module):
    def train_dataloader(self):
        return samestep.Loader(ROWS[: 12 + 6 * self.current_epoch], 1)


def test_a_script_that_reloads_other_data_resumes_between_epochs(tmp_path):
    fit(Curriculum(tmp_path, "sized"), saves=MOMENTS["epoch"], reload_dataloaders_every_n_epochs=1)
    unbroken = take_notes(tmp_path)
    fit(Curriculum(tmp_path, "sized"), 2, reload_dataloaders_every_n_epochs=1)
    assert take_notes(tmp_path) == after(unbroken, 2)


def test_other_data_is_refused_with_a_remedy_that_works(tmp_path):
    class Afresh(Module):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = []

    fit(Module(tmp_path, "sized"), saves=MOMENTS["step"], max_epochs=1)
    take_notes(tmp_path)
    loader = samestep.Loader(ROWS[:18], 1, shuffle=False)
    with pytest.raises(samestep.StateError, match="on_load_checkpoint"):
        fit(Module(tmp_path, "sized"), 2, loader=loader)
    fit(Afresh(tmp_path, "sized"), 2, loader=loader, max_epochs=1)
    assert take_notes(tmp_path) == {(0, 2 + n): list(range(6 * n, 6 * n + 6)) for n in range(3)}


def train_with_fabric(folder, case, pause=None):
    ranks, strategy, peers = dist.get_world_size(), "ddp", 1
    if case != "ddp":
        peers = 2 if case == "peers" and ranks == 2 else 1
        strategy = ModelParallelStrategy(
            lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]), ranks // peers, peers
        )
    fabric = lightning.Fabric(accelerator="cpu", devices=ranks, strategy=strategy)
    fabric.launch()
    model = fabric.setup(torch.nn.Linear(1, 6))
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
    loader = fabric.setup_dataloaders(stream(grad_accum_steps=6 * peers // ranks, repeat=True))
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    if not pause:
        fabric.load(folder / case / "checkpoint", state)
    assert state["loader"] is loader
    step = loader.step
    for batch in loader:
        if fabric.global_rank % peers == 0:
            note(folder / case, step, batch["id"].tolist())
        fabric.backward(model(batch["id"].float()[:, None]).mean())
        if loader.step > step:
            optimizer.step()
            optimizer.zero_grad()
            if (step := loader.step) == 3:
                fabric.save(folder / case / "checkpoint", state)
            if step == 5 and pause:
                pause()
            if step == 8:
                break


FABRICS = ["ddp", "sharded", "peers"]


def resume_fabrics(folder):
    for case in FABRICS:
        train_with_fabric(folder, case)


def test_a_killed_fabric_loop_goes_on_with_the_same_steps_on_other_ranks(tmp_path):
    unbroken = [sorted(batch["id"].tolist()) for batch in islice(stream(6, repeat=True), 8)]
    run_killed(2, all_under_way, partial(train_with_fabric, tmp_path), FABRICS)
    for case in FABRICS:
        assert take_notes(tmp_path / case) == dict(enumerate(unbroken[:5])), case
    run_processes(3, resume_fabrics, tmp_path)
    for case in FABRICS:
        assert take_notes(tmp_path / case) == dict(enumerate(unbroken[3:], 3)), case
