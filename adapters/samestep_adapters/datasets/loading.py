"""Opens an entry of the config's `data`, whose keys are arguments of `datasets.load_dataset`."""

import dataclasses
import glob
import inspect
import re
from functools import partial
from pathlib import Path
from typing import Any

import datasets
from datasets.data_files import DataFilesList, resolve_pattern

from samestep.checks import suggest
from samestep.config.source import SourceConfig
from samestep.errors import ConfigError, DataError, SamestepError
from samestep.rows.filters import Filters
from samestep.runtime.faults import Cause, cause_of, public
from samestep_adapters.datasets import internals
from samestep_adapters.datasets.formats.leaves import find_features
from samestep_adapters.datasets.remote_loading import load_once
from samestep_adapters.datasets.storage import opening_failure
from samestep_adapters.datasets.storage.hub import Commits
from samestep_adapters.datasets.storage.paths import files_in, literal_files
from samestep_adapters.datasets.stream import DatasetStream, Selection, open_stream

_FORMATS = ("arrow", "csv", "json", "parquet", "text", "webdataset")
_FOLDER_FORMATS = ("audiofolder", "imagefolder", "videofolder")
_LOAD_ARGUMENTS = set(inspect.signature(datasets.load_dataset_builder).parameters) - {"config_kwargs"}


def open_source(
    path: str, arguments: dict[str, Any], filters: Filters | None = None, pins: dict[str, str] | None = None
) -> DatasetStream:
    """The stream of `load_dataset(path, **arguments)`. `pins` are the Hub commits of a saved state."""
    commits = Commits(pins)
    try:
        load = partial(
            load_once, lambda own: _load(path, dict(own), filters), path, arguments, commits, filters and filters.groups
        )
        return open_stream(load, commits, partial(open_source, path, arguments, filters))
    except SamestepError:
        raise
    except Exception as error:
        cause = opening_failure(error, [arguments.get("token"), arguments.get("storage_options")], pins)
        if isinstance(error, FileNotFoundError) and "Unable to find" in cause and cause_of(error) is Cause.NO_FILE:
            start = "" if "://" in cause else f"; a relative pattern starts from {Path.cwd()}"
            pattern = cause.partition("Unable to find ")[2]
            raise DataError(f"No file matches {pattern}. Check the spelling{start}.") from None
        is_wrong = isinstance(error, TypeError | ValueError) and cause_of(error) is not Cause.TRANSIENT
        kind = ConfigError if is_wrong else DataError
        raise kind(f"Cannot load the data with path {public(path)!r}: {cause}") from None


def _load(path: str, arguments: dict[str, Any], filters: Filters | None) -> Selection:
    if arguments.pop("streaming", True) is not True:
        raise ConfigError('The config\'s data is always streamed. Remove "streaming" from it.')
    split = arguments.pop("split", "train")
    columns = arguments.pop("columns", None)
    if columns is not None and not (isinstance(columns, list) and columns):
        raise ConfigError(f'"columns" must be a list of column names, but is {columns!r}.')
    if arguments.get("features") is not None:
        arguments["features"] = _features(arguments["features"])
    if path in _FORMATS:
        _check_names(arguments, internals.config_class(path))
    _check_path(path, arguments)
    found, given = {}, arguments.get("data_files")
    is_listed = isinstance(given, dict) and any(isinstance(each, DataFilesList) for each in given.values())
    if not is_listed and (path in _FORMATS + _FOLDER_FORMATS or Path(path).is_dir()):
        base = Path("" if path in _FORMATS + _FOLDER_FORMATS else path, arguments.get("data_dir") or "")
        base = base.expanduser().resolve()
        if arguments.get("data_files"):
            arguments["data_files"] = literal_files(arguments["data_files"], base)
        elif files := files_in(base):
            found["data_files"] = files
    # For a format, `datasets` would report a download to its makers: behind a firewall that takes seconds.
    counts = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counts and path not in _FORMATS
    try:
        builder = datasets.load_dataset_builder(path, **arguments | found)
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counts
    if internals.format_of(builder) == "pandas":
        raise ConfigError("Reading pickled data frames would run code from the files. Save them as Parquet.")
    _check_matches(arguments, builder, split, resolve=path in _FORMATS and not is_listed)
    if filters and arguments.get("features") and internals.format_of(builder) == "parquet":
        # Parquet's reader filters before it casts, and so also by columns that the features leave out.
        stored = find_features(builder, split, None) or {}
        filters.check(datasets.Features({**arguments["features"], **stored}).arrow_schema)
        builder.config.filters, filters = filters, None
    if builder.info.features is None:
        builder.info.features = find_features(builder, split, None if filters else columns)
    dataset = internals.streamed(builder, split)
    if dataset.features and (unknown := [name for name in columns or () if name not in dataset.features]):
        raise ConfigError(f"The data has no column {unknown[0]!r}. {suggest(unknown[0], dataset.features)}")
    if filters and dataset.features:
        filters.check(dataset.features.arrow_schema)
    needed = filters.columns(dataset.features or ()) if filters else []
    dropped = [name for name in needed if columns and name not in columns]
    return Selection(dataset.select_columns(columns + dropped) if columns else dataset, filters, dropped)


def _check_path(path: str, arguments: dict[str, Any]) -> None:
    """Stop what `datasets` would take for the name of a repository, or for "all files in the current folder"."""
    if path in _FORMATS:
        if not (arguments.get("data_files") or arguments.get("data_dir")):
            raise ConfigError(f'The {path} data has no files. Add "data_files": a path, a pattern or a list of them.')
    elif (
        path in ("jsonl", "txt", "tsv")
        or Path(path).is_file()
        or (re.search(r"\*|^(?!hf:)\w+://", path) and not Path(path).is_dir())
    ):
        raise ConfigError(
            f'"path" is {public(path)!r}, but must be a format ({", ".join(_FORMATS)}), a folder or a name on the '
            'Hugging Face Hub. Files go in "data_files", as in {"path": "json", "data_files": "web/*.jsonl"}.'
        )


def _check_names(arguments: dict[str, Any], config_class: Any) -> None:
    known = {*_LOAD_ARGUMENTS, *SourceConfig.model_fields, "split", "columns", "filters"}
    known |= {field.name for field in dataclasses.fields(config_class)}
    if unknown := [name for name in arguments if name not in known]:
        raise ConfigError(f"Unknown key {unknown[0]!r} in an entry of the config's data. {suggest(unknown[0], known)}")


def _check_matches(arguments: dict[str, Any], builder: Any, split: str, *, resolve: bool) -> None:
    """`datasets` passes over a pattern that matches nothing."""
    patterns = arguments.get("data_files") or []
    patterns = patterns.get(split, []) if isinstance(patterns, dict) else patterns
    patterns = [patterns] if isinstance(patterns, str) else patterns
    base = Path(arguments.get("data_dir") or "").expanduser().resolve()
    if resolve and len(patterns) > 1:
        for pattern in filter(glob.has_magic, patterns):
            resolve_pattern(pattern, str(base), download_config=internals.download_config(builder))
    if not (builder.config.data_files or {}).get(split, True):
        raise FileNotFoundError(f"Unable to find {patterns}")


def _features(declared: Any) -> Any:
    """Features from JSON, in which a type is a name such as "int32", a list of one type, or an object of types."""

    def feature(value: Any) -> Any:
        if isinstance(value, str):
            return datasets.Value(value)
        if isinstance(value, list) and len(value) == 1:
            return datasets.List(feature(value[0]))
        if not isinstance(value, dict):
            raise ConfigError(f'"features" holds {value!r}, not a type such as "string", ["int32"] or {{"a": "bool"}}.')
        if "_type" in value:
            return datasets.Features.from_dict({"value": value})["value"]
        return {name: feature(each) for name, each in value.items()}

    return declared if isinstance(declared, datasets.Features) else datasets.Features(feature(declared))
