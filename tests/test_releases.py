"""A framework that is too old is refused at the start."""

import tomllib
from pathlib import Path

import datasets
import lightning
import pytest
import torch

import samestep.accelerate
import samestep.deepspeed
from samestep import Loader
from samestep.config.source import SourceConfig
from samestep.errors import ConfigError
from samestep.releases import OLDEST, require_releases
from samestep.sources.opening import open_data
from samestep.transformers import Trainer

ROOT = Path(__file__).parents[1]


def test_the_package_asks_for_the_oldest_releases_and_the_suite_runs_them():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    floors = {tuple(each.split(">=")) for extra in extras.values() for each in extra}
    assert {floor for floor in floors if floor[0] in OLDEST} == set(OLDEST.items())
    pins = {line.removesuffix(".0") for line in (ROOT / "constraints-oldest.txt").read_text().splitlines()}
    assert pins >= {f"{name}=={version}" for name, version in OLDEST.items()}


def predict_with_lightning():
    module = type("Module", (lightning.LightningModule,), {"forward": lambda _, batch: batch})()
    lightning.Trainer(accelerator="cpu", logger=False).predict(module, Loader(range(4), 2))


@pytest.mark.parametrize(
    ("name", "version", "start"),
    [
        ("transformers", "5.6.2", lambda: Trainer(torch.nn.Linear(1, 1))),
        ("accelerate", "1.11.0", lambda: Trainer(torch.nn.Linear(1, 1))),
        ("accelerate", "1.9.0", lambda: samestep.accelerate.prepare(None, Loader(range(4), 2))),
        ("datasets", "4.0.0", lambda: Loader(datasets.Dataset.from_dict({"a": [1]}).to_iterable_dataset(), 1)),
        ("datasets", "4.8.3", lambda: open_data(SourceConfig(path="text", data_files=__file__))),
        ("lightning", "2.4.0", predict_with_lightning),
        ("deepspeed", "0.18.5+cu130", lambda: samestep.deepspeed.initialize(config={"samestep": {}})),
    ],
)
def test_a_release_that_is_too_old_is_refused(monkeypatch, name, version, start):
    monkeypatch.setattr(f"{name}.__version__", version)
    with pytest.raises(ConfigError) as error:
        start()
    assert f"{name} {OLDEST[name]} or later, but {version} is installed" in str(error.value)


@pytest.mark.parametrize("version", ["5.17.0", "5.17.0.dev0", "5.100.1", "6.0.0rc1", "[none]"])
def test_later_releases_and_builds_from_source_are_taken(monkeypatch, version):
    monkeypatch.setattr("transformers.__version__", version)
    assert require_releases("transformers") is None
