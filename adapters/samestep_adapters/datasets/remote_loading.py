"""Loads a config's remote data set on one rank, at a fixed commit if it is on the Hub, and hands it to the others."""

import glob
import io
import pickle
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
from datasets.data_files import DataFilesList

from samestep.runtime.faults import public
from samestep.runtime.sharing import has_other_ranks, same_reads, shared
from samestep_adapters.datasets.storage.clients import is_on_a_server
from samestep_adapters.datasets.storage.hub import Commits
from samestep_adapters.datasets.storage.listing import described, matches, strictly

_HUB_NAME = re.compile(r"(?:hf://datasets/)?(?!buckets/)(\w[\w.-]*/\w[\w.-]*)")

type Load = Callable[[dict[str, Any]], Any]


def load_once(load: Load, path: str, arguments: dict[str, Any], commits: Commits, filters: object) -> Any:
    """`load(arguments)`. Where any of the files are local, each rank lists them itself: its disk may hold others."""
    config = datasets.DownloadConfig(token=arguments.get("token"))
    config.storage_options.update(arguments.get("storage_options") or {})
    patterns, folder = list(_leaves(arguments.get("data_files") or [])), arguments.get("data_dir") or ""
    name = None if Path(path).exists() or datasets.config.HF_HUB_OFFLINE else _HUB_NAME.fullmatch(path)
    if not all(isinstance(each, str) for each in [*patterns, folder]):
        return load(arguments)
    if name:
        arguments = arguments | {"revision": commits.of(name[1], arguments.get("revision"), config)}
        attempt = partial(strictly, partial(load, arguments), f"hf://datasets/{name[1]}", config)
    elif patterns and all(map(is_on_a_server, patterns)) and not Path(path).exists():
        arguments = arguments | {"data_files": _at_commits(arguments["data_files"], commits, config)}
        attempt = partial(_load_listed, load, arguments, config)
    elif urls := [each for each in [folder, *patterns] if is_on_a_server(each)]:
        return strictly(partial(load, arguments), urls[0], config)
    else:
        return load(arguments)
    if not has_other_ranks():
        return attempt()
    # The store is open to the cluster's network, so the data set travels without the config's credentials.
    secrets = [*_leaves([arguments.get("token"), arguments.get("storage_options")])]
    if any(public(each) != each for each in [*patterns, folder]) or not all(isinstance(each, str) for each in secrets):
        # `datasets` copies such URLs and objects into other values, where they would not be found.
        with same_reads():
            return attempt()
    answer = shared(f"the data set {path} {described(arguments)} {filters}", lambda: _pickled(attempt(), secrets))
    return _unpickled(answer, secrets)


def _at_commits(files: Any, commits: Commits, config: Any) -> Any:
    if isinstance(files, dict):
        return {split: _at_commits(each, commits, config) for split, each in files.items()}
    return [commits.in_pattern(pattern, config) for pattern in _leaves(files)]


def _load_listed(load: Load, arguments: dict[str, Any], config: Any) -> Any:
    """`datasets` takes a finished list as it is. It would make several requests for each file, one after another."""
    given, listed = arguments["data_files"], {}
    for split, patterns in given.items() if isinstance(given, dict) else [("train", given)]:
        found = matches(patterns, config)
        for pattern, files in zip(patterns, found, strict=True):
            if not files and (split == arguments.get("split", "train") or not glob.has_magic(pattern)):
                raise FileNotFoundError(f"Unable to find '{pattern}'")
        files = [file for each in found for file in each]
        listed[split] = DataFilesList(files, [()] * len(files))
    return load(arguments | {"data_files": listed})


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    elif not (value is None or isinstance(value, int | float)):
        yield value


def _pickled(dataset: Any, secrets: list[Any]) -> bytes:
    places = {secret: place for place, secret in enumerate(secrets)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return places.get(value) if isinstance(value, str) else None

    Pickler(file := io.BytesIO()).dump(dataset)
    return file.getvalue()


def _unpickled(data: bytes, secrets: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return secrets[place]

    return Unpickler(io.BytesIO(data)).load()
