"""Entries of the config's `data`."""

import pickle
import subprocess
import sys

import pytest

from samestep.config.source import SourceConfig
from samestep.errors import ConfigError, DataError
from samestep.sources.opening import open_data
from tests.adapters.datasets.support import FORMATS, configured, load, read_all, write


@pytest.mark.parametrize("suffix", FORMATS)
def test_an_entry_gives_what_load_dataset_gives(corpus, suffix):
    stream = open_data(configured(corpus, suffix, weight=2.0))
    assert read_all(stream) == read_all(pickle.loads(pickle.dumps(stream))) == list(load(corpus, suffix))
    assert stream.pure


def test_splits_folders_features_and_filters_can_be_written_in_json(corpus, tmp_path):
    files = {"train": f"{corpus}/0.jsonl", "test": f"{corpus}/1.jsonl"}
    assert read_all(SourceConfig(path="json", data_files=files, split="test")) == [{"id": 100, "text": "row 0 of 1"}]
    write(tmp_path / "train.jsonl", [{"ids": [1], "meta": {"ok": True}, "other": 1}])
    assert len(read_all(SourceConfig(path=str(tmp_path)))) == 1
    features = {"ids": ["int32"], "meta": {"ok": {"dtype": "bool", "_type": "Value"}}}
    assert read_all(configured(tmp_path, "jsonl", features=features)) == [{"ids": [1], "meta": {"ok": True}}]
    filtered = configured(corpus, "parquet", filters=[["id", "in", [3, 100]]], columns=["text"])
    assert read_all(filtered) == [{"text": "row 3 of 0"}, {"text": "row 0 of 1"}]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"data_files": None, "data_file": "x"}, ConfigError, "'data_file'.*Did you mean 'data_files'"),
        ({"wieght": 1}, ConfigError, "Did you mean 'weight'"),
        ({"data_files": None}, ConfigError, 'Add "data_files"'),
        ({"data_files": "nowhere/*.jsonl"}, DataError, r"No file matches.*nowhere/\*.jsonl"),
        ({"data_files": [__file__, "nowhere/*.jsonl"]}, DataError, r"No file matches.*nowhere/\*.jsonl"),
        ({"data_files": "nowhere.jsonl"}, DataError, r"No file matches.*nowhere\.jsonl"),
        ({"path": "jsonl"}, ConfigError, "must be a format"),
        ({"path": "web/*.jsonl"}, ConfigError, 'Files go in "data_files"'),
        ({"path": "pandas"}, ConfigError, "would run code"),
        ({"split": "test"}, ConfigError, r"Available splits: \['train'\]"),
        ({"streaming": False}, ConfigError, "always streamed"),
        ({"columns": ["txet"]}, ConfigError, "'txet'.*Did you mean 'text'"),
        ({"columns": "text"}, ConfigError, "must be a list"),
        ({"features": {"id": "integer"}}, ConfigError, "integer"),
        ({"features": {"id": 3}}, ConfigError, "not a type"),
    ],
)
@pytest.mark.filterwarnings("ignore:The Pandas builder")
def test_mistakes_are_named(corpus, arguments, error, message):
    with pytest.raises(error, match=message):
        open_data(SourceConfig(**{"path": "json", "data_files": f"{corpus}/*.jsonl", **arguments}))


def test_finding_the_adapters_does_not_import_datasets():
    code = "import sys, samestep_adapters.datasets; sys.exit('datasets' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
