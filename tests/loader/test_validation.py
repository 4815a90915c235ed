from itertools import islice

import pytest

import samestep
from samestep import ConfigError, Topology


def rows(first, count, length=1):
    return [{"input_ids": [first + number] * (1 + number % length)} for number in range(count)]


@pytest.mark.parametrize("options", [{}, {"pack": samestep.Pack(8)}, {"balance": True}], ids=str)
def test_each_sample_of_a_batch_is_told_with_its_source(options):
    length = 5 if options else 1
    data = samestep.mix({"low": (rows(1, 300, length), 3), "high": (rows(1000, 200, length), 1)})
    loader = samestep.Loader(
        data, 4, grad_accum_steps=2, repeat=True, skip=[[5, 9]], topology=Topology(1, 2), **options
    )
    for batch in islice(loader, 60):
        assert loader.sources == ["low" if ids[0] < 1000 else "high" for ids in batch["input_ids"]]


def test_padding_has_no_source():
    loader = samestep.Loader(rows(1, 6), 4, drop_last=False)
    assert [loader.sources for _ in loader] == [["data"] * 4, ["data", "data", None, None]]


def test_validation_data_comes_whole_at_each_call_and_leaves_training_alone():
    data = samestep.mix({"a": (rows(1, 30), 1), "b": (rows(100, 30), 1)})
    loader = samestep.Loader(data, 4, repeat=True, validation={"b": rows(500, 7)})
    plain = iter(samestep.Loader(data, 4, repeat=True))
    for batch in islice(loader, 3):
        assert batch["input_ids"].equal(next(plain)["input_ids"])
        ((name, own),) = loader.validation().items()
        next(iter(own))
        own = loader.validation()[name]
        assert (name, [n for each in own for n in own.gather(each["input_ids"][:, 0].tolist())]) == (
            "b",
            list(range(500, 507)),
        )


def test_validation_for_an_unknown_source_is_refused():
    with pytest.raises(ConfigError, match="names 'wbe', which is no source"):
        samestep.Loader(samestep.mix({"web": (rows(1, 9), 1)}), 1, repeat=True, validation={"wbe": rows(1, 2)})


def test_an_error_in_validation_data_names_its_source():
    data = samestep.mix({"a": (rows(1, 9), 1), "b": (rows(100, 9), 1)})
    loader = samestep.Loader(data, 1, repeat=True, pack=samestep.Pack(4), validation={"b": [{"input_ids": []}]})
    with pytest.raises(samestep.SamestepError, match="'b'"):
        list(loader.validation()["b"])
