"""Lightning reads one batch ahead of a loader that has no length, and ends evaluations early."""

import subprocess
import sys
from argparse import Namespace

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import samestep
from tests.support.chat import tiny_model

ROWS = [{"input_ids": torch.tensor([2 * n, 2 * n + 1])} for n in range(8)]
LOADERS = {
    "sized": lambda: samestep.Loader(ROWS, 2),
    "packed": lambda: samestep.Loader(ROWS, 1, pack=samestep.Pack(4)),
    "repeating": lambda: samestep.Loader(ROWS, 2, repeat=True),
    "foreign": lambda: samestep.prepare(DataLoader(ROWS, 2, shuffle=True), repeat=True),
}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch, _):
        self.seen.append(batch["input_ids"].tolist())
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(folder, loader, steps, resume=None, module=None, validation=None, **options):
    saves = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=0 if resume else -1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, callbacks=[saves], **quiet, **options)
    trainer.fit(module := module or Module(), loader, validation, ckpt_path=resume and folder / f"{resume}.ckpt")
    return trainer, module.seen


def test_loss_weight_is_that_of_the_batch_in_training_and_not_of_the_one_read_ahead(tmp_path):
    class Weighing(Module):
        def training_step(self, batch, _):
            self.seen.append(loader.loss_weight)
            return self.weight.sum()

    rows = [{"input_ids": [1] * length} for length in range(2, 10)]
    loader, oracle = (samestep.Loader(rows, 2, grad_accum_steps=2, pack=samestep.Pack(5)) for _ in range(2))
    expected = [oracle.loss_weight for _ in oracle]
    assert len(set(expected)) > 1
    assert fit(tmp_path, loader, len(expected), module=Weighing())[1] == expected


def plain(kind, steps):
    loader, batches = LOADERS[kind](), []
    while len(batches) < steps:
        batches += [batch["input_ids"].tolist() for _, batch in zip(range(steps), loader, strict=False)]
    return batches[:steps]


@pytest.mark.parametrize("kind", LOADERS)
def test_a_resume_at_any_step_goes_on_with_the_next_batch(tmp_path, kind):
    expected = plain(kind, 7)
    assert fit(tmp_path, LOADERS[kind](), 7)[1] == expected
    for step in range(1, 7):
        assert fit(tmp_path, LOADERS[kind](), 7, f"step={step}")[1] == expected[step:]


@pytest.mark.parametrize("kind", ["packed", "repeating"])
def test_a_batch_that_lightning_read_and_dropped_is_put_back(tmp_path, kind):
    trainer, seen = fit(tmp_path, LOADERS[kind](), 3, limit_train_batches=2)
    trainer.save_checkpoint(tmp_path / "end.ckpt")
    assert seen + fit(tmp_path, LOADERS[kind](), 6, "end", limit_train_batches=2)[1] == plain(kind, 6)


class MakesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_the_command_reads_a_checkpoint_and_runs_none_of_its_code(cli, tmp_path):
    module = Module()
    module.hparams.update(options=Namespace(folder=tmp_path), own=MakesFile(tmp_path / "made"))
    trainer, seen = fit(tmp_path, LOADERS["repeating"](), 3, module=module, accumulate_grad_batches=2)
    assert cli.json("state", tmp_path / "step=3.ckpt")["position"] == 2 * len(seen) == 12
    assert not (tmp_path / "made").exists()

    trainer.save_checkpoint(other := tmp_path / "other.ckpt")
    other.write_bytes(other.read_bytes()[:-100])
    assert "damaged" in cli.error("state", other)
    torch.save({"state_dict": module.state_dict()}, other)
    assert "holds no data state" in cli.error("state", other)


class Wrapper:
    """A script's own iterable around the loader."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)


def test_a_loader_inside_the_scripts_own_iterable_resumes_too(tmp_path):
    expected = fit(tmp_path, Wrapper(LOADERS["repeating"]()), 5)[1]
    assert fit(tmp_path, Wrapper(LOADERS["repeating"]()), 5, "step=2")[1] == expected[2:] == plain("repeating", 5)[2:]


class Validating(Module):
    def __init__(self):
        super().__init__()
        self.evaluations = []

    def on_validation_start(self):
        self.evaluations.append([])

    def validation_step(self, batch, _):
        self.evaluations[-1].append(batch["input_ids"].tolist())

    def predict_step(self, batch, _):
        return batch["input_ids"].tolist()


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("kind", ["sized", "packed"])
def test_every_evaluation_starts_at_the_first_sample(tmp_path, kind, limit):
    module, loader, rows = Validating(), LOADERS[kind](), plain(kind, limit or 4)
    limits = {"limit_val_batches": limit, "limit_predict_batches": limit}
    trainer, _ = fit(tmp_path, LOADERS["sized"](), 8, module=module, validation=loader, **limits)
    assert module.evaluations == [rows[:2], rows, rows]
    assert [trainer.predict(module, loader) for _ in range(2)] == [rows, rows]


@pytest.mark.parametrize("kind", ["sized", "repeating"])
def test_validating_on_the_training_loader_leaves_training_and_its_checkpoints_alone(tmp_path, kind):
    def run(resume=None):
        loader, options = LOADERS[kind](), {"val_check_interval": 2, "limit_val_batches": 3}
        return fit(tmp_path, loader, 7, resume, module=Validating(), validation=loader, **options)[1]

    assert run() == plain(kind, 7)
    for step in range(1, 7):
        assert run(f"step={step}") == plain(kind, 7)[step:]


def test_the_hook_is_in_place_in_any_order_of_imports():
    code = """
import lightning, samestep, pytorch_lightning
for package in (lightning, pytorch_lightning):
    class Module(package.LightningModule):
        def predict_step(self, batch, _): return batch.item()
    trainer = package.Trainer(accelerator="cpu", limit_predict_batches=2, logger=False, enable_progress_bar=False)
    loader = samestep.Loader(range(9), 1, shuffle=False)
    assert trainer.predict(Module(), loader) == trainer.predict(Module(), loader) == [0, 1]
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_transformers_model_keeps_the_borders_of_packed_documents(tmp_path):
    class Language(Module):
        def training_step(self, batch, _):
            logits = self.model(**batch).logits[0]
            second = int(batch["position_ids"][0].eq(0).nonzero()[1])
            torch.testing.assert_close(logits[second:], self.model(batch["input_ids"][:, second:]).logits[0])
            return super().training_step(batch, _)

    module = Language()
    module.model = tiny_model(20)
    assert len(fit(tmp_path, LOADERS["packed"](), 2, module=module)[1]) == 2


def test_a_checkpoint_keeps_the_count(tmp_path):
    (loader := LOADERS["packed"]()).count()
    fit(tmp_path, loader, 2)
    trainer, seen = fit(tmp_path, LOADERS["packed"](), 3, "step=2", val_check_interval=0.5)
    assert (trainer.num_training_batches, seen) == (4, plain("packed", 3)[2:])
