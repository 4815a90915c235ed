"""Changing the data under Accelerate at a resume."""

from itertools import chain, islice

import pytest
from torch.utils.data import DataLoader

import samestep
from samestep import StateError
from samestep.accelerate import prepare
from tests.accelerate.test_accelerate import LOADERS, fresh
from tests.support.corpora import Corpus


def job(loader, steps, column="number", *, load=None, save=None, **options):
    accelerator = fresh()
    with prepare(accelerator, loader, **options):
        if load:
            accelerator.load_state(load)
        samples = [batch[column].tolist() for batch in islice(loader, steps)]
        if save:
            accelerator.save_state(save)
    return samples


@pytest.mark.parametrize("foreign", [False, True])
def test_a_revision_gives_what_is_left(tmp_path, foreign):
    def loader(**options):
        data = corpus.open().select_columns("id").shuffle(seed=0)
        return samestep.prepare(DataLoader(data, 1), **options) if foreign else samestep.Loader(data, 1, **options)

    corpus = Corpus(tmp_path / "data", "jsonl")
    corpus.write("a", range(20))
    corpus.write("b", range(20, 40))
    first = job(loader(), 10, "id", save=tmp_path / "10")
    corpus.remove("a")
    corpus.write("c", range(40, 50))
    with pytest.raises(StateError, match="revise_at=10"):
        job(loader(), 1, "id", load=tmp_path / "10")
    rest = job(loader(revise_at=10), None, "id", load=tmp_path / "10")
    assert sorted(chain(*rest)) == sorted(set(range(20, 50)) - set(chain(*first)))


@pytest.mark.parametrize("kind", ["stream", "foreign"])
def test_afresh_at_step_applies_once_although_the_loader_counts_from_0_again(tmp_path, kind):
    job(LOADERS["table"](2), 3, save=tmp_path)
    with pytest.raises(StateError, match=r'"afresh_at_step": 3. It is an argument of samestep.accelerate.prepare'):
        job(LOADERS[kind](2), 1, load=tmp_path)
    steps = [job(LOADERS[kind](2), 3, load=tmp_path, save=tmp_path, afresh_at_step=3) for _ in range(2)]
    assert list(chain(*steps)) == job(LOADERS[kind](2), 6)
    assert job(LOADERS[kind](2), 3, load=tmp_path, afresh_at_step=9) == steps[0]
