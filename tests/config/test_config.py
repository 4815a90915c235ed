import codecs
import inspect
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from samestep import ConfigError, Loader, Topology, prepare
from samestep.config.build import build_loader
from samestep.config.model import Config, parse_config, read_config


def build(section, data=range(64), **defaults):
    shape = {"micro_batch_size": 2, "grad_accum_steps": 3, "topology": Topology.simulated(1, 2)}
    return build_loader(parse_config(section), data, **shape, defaults=defaults)


@pytest.mark.parametrize("target", [Loader, prepare])
def test_the_config_has_the_options_of_the_loaders_with_their_defaults(target):
    options = {name: each.default for name, each in inspect.signature(target).parameters.items()}
    from_code = {"data", "dataloader", "micro_batch_size", "grad_accum_steps", "collate_fn", "topology", "skip"}
    from_code |= {"validation", "timeout"}  # The default timeout follows the process group.
    assert all(options[name] in (getattr(Config(), name), None) for name in set(options) - from_code)


def test_the_config_overrides_the_frameworks_defaults():
    def first(loader):
        return next(iter(loader)).tolist()

    assert first(build({}, seed=5)) == first(build({"seed": 5}, seed=1)) != first(build({}))
    assert build({}).global_batch_size == 12


@pytest.mark.parametrize(
    ("section", "data", "message"),
    [
        ({"num_worker": 2}, [1], "Unknown key 'num_worker'. Did you mean 'num_workers'"),
        ({"pack": {"seq_length": 8, "colum": "x"}}, [1], "Unknown key 'pack.colum'. Did you mean 'column'"),
        ({"repeat": "false"}, [1], "'repeat' must be true or false"),
        ({"data": {"a": {"path": "x", "weight": "0.5"}}}, None, r"valid. 'data.a.weight' must be a number[^']*$"),
        ({"data": {"a": {"path": "x", "weight": {"x": 1}}}}, None, r"valid. 'data.a.weight' must be a number[^']*$"),
        ({"data": {"a": "x.jsonl"}}, None, "'data.a' must be an object"),
        ({"data": {"a": {}}}, None, "'data.a.path' is missing"),
        ({"pack": 2048}, [1], "'pack' must be an object"),
        ({"pack": {"seq_length": 0}}, [1], "pack.seq_length must be a whole number from 1"),
        ({"pack": {"seq_length": 8, "method": "x"}}, [1], "packing method 'x'.*best_fit, concat"),
        ({"skip": [3, 4]}, [1], r"list of \[start, stop\] pairs"),
        ({"batch_size_schedule": {"1e3": 8}}, [1], "key in 'batch_size_schedule.1e3' must be a whole number"),
        (True, [1], "must be an object"),
        ({"split_batches": True}, [1], r"\['split_batches'\], which has no effect on a data set"),
        ({"shuffle": False}, DataLoader([1], 2), r"\['shuffle'\], which has no effect on a DataLoader"),
        ({"seed": 1}, Loader([1], 1), "finished samestep loader"),
        ({}, None, "There is no data"),
        ({"skip": json.loads("[" * 40 + "]" * 40)}, [1], "limit of 32 levels"),
    ],
)
def test_a_mistake_is_named(section, data, message):
    with pytest.raises(ConfigError, match=message):
        build(section, data)


def weighted(*weights):
    entries = [{"path": "x"} | ({} if weight is None else {"weight": weight}) for weight in weights]
    return parse_config({"data": dict(zip("abc", entries, strict=True))})


@pytest.mark.parametrize("weights", [(0.6, 0.3), (0.7, 0.3), (60, 30), ({"0": 0, "9": 0.5}, 0.2)])
def test_a_weight_may_not_be_left_out_beside_shares(weights):
    with pytest.raises(ConfigError, match="'c' has no \"weight\""):
        weighted(*weights, None)


@pytest.mark.parametrize("weights", [(None, None), (2, 5), (0, None), (1, 0.5), (90, 9)])
def test_beside_other_weights_the_default_is_one(weights):
    assert weighted(*weights, None).data["c"].weight == 1


def test_credentials_stay_out_of_errors_and_reprs():
    source = {"path": "json", "token": "s3cret", "storage_options": {"secret": "s3cret"}}
    assert "s3cret" not in repr(parse_config({"data": {"a": source}}))
    with pytest.raises(ConfigError) as caught:
        parse_config({"data": {"a": source | {"weight": "s3cret", "path": None}}, "key": "s3cret"})
    assert "s3cret" not in str(caught.getrepr(style="native")).rpartition("ConfigError")[2]


def test_a_file_may_hold_the_section_or_be_it_and_may_come_from_windows(tmp_path):
    path = tmp_path / "config.json"
    for text in ('{"seed": 3}', '{"train_batch_size": 8,\r\n\r\n"samestep": {"seed": 3}}\r\n'):
        path.write_bytes(codecs.BOM_UTF8 + text.encode())
        assert read_config(path).seed == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"seed": 1,}', "line 1"), ('{"seed": 1, "seed": 2}', "twice"), ("[]", "object"), (" " * (17 << 20), "16 MiB")],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_config(tmp_path / "config.json")


names = st.sampled_from([*Config.model_fields, "path", "weight", "seq_length", "0"])
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3))


@settings(max_examples=400)
@given(st.dictionaries(names, values, max_size=2))
def test_any_config_is_taken_as_written_or_refused_with_a_config_error(section):
    try:
        config = parse_config(section)
    except ConfigError as error:
        assert any(name in str(error) for name in section)
        assert not re.search("Input should|Config|constrained|another value", str(error))
    else:
        plain = {name: value for name, value in section.items() if not isinstance(value, dict) and name != "balance"}
        assert {name: getattr(config, name) for name in plain} == plain
        assert (config.balance is None) == (section.get("balance") in (None, False))
