"""Lightning reads one batch ahead of a loader that has no length."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import samestep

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


def fit(folder, loader, steps, resume=None, **options):
    saves = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=0 if resume else -1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, callbacks=[saves], **quiet, **options)
    trainer.fit(module := Module(), loader, ckpt_path=resume and folder / f"{resume}.ckpt")
    return trainer, module.seen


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
