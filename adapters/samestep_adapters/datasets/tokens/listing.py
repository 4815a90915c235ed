"""Finds the token files that a source names, and the files that belong to them."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from datasets.data_files import resolve_pattern

from samestep.errors import ConfigError, DataError
from samestep.runtime.faults import public
from samestep.runtime.sharing import shared
from samestep_adapters.datasets.storage.clients import is_on_a_server
from samestep_adapters.datasets.storage.listing import described, matches
from samestep_adapters.datasets.storage.paths import literal_files

_COMPANIONS = (".idx", ".index", ".loss", ".metadata", ".csv.gz")
_OTHER_FORMATS = {
    *(".arrow", ".csv", ".json", ".jsonl", ".md", ".npz", ".parquet", ".pkl", ".pt", ".py", ".txt", ".yaml"),
    *(".bz2", ".gz", ".lz4", ".tar", ".xz", ".zip", ".zst"),
}


def token_paths(patterns: list[str], config: Any) -> list[str]:
    """Each file once, in the order of the patterns."""
    paths = list(dict.fromkeys(path for pattern in patterns for path in _matches(pattern, config)))
    for path in paths:
        if PurePosixPath(_split(path)[0]).suffix in _OTHER_FORMATS:
            raise ConfigError(
                f"By its name, {public(path)} is compressed or is no token file. Decompress it, or use a pattern that "
                'leaves it out, such as "*.bin".'
            )
    return paths


def beside(path: str, suffix: str, *, replacing: str = "") -> str:
    name, query = _split(path)
    return name.removesuffix(replacing) + suffix + query


def ends_with(path: str, suffix: str | tuple[str, ...]) -> bool:
    return _split(path)[0].endswith(suffix)


def _split(path: str) -> tuple[str, str]:
    """A URL's query is no part of the file's name."""
    name = path.partition("?")[0] if path.startswith(("http://", "https://")) else path
    return name, path[len(name) :]


def _matches(pattern: str, config: Any) -> list[str]:
    """Megatron's scripts name a pair of files without the suffix, so that works too."""
    for form in pattern, beside(pattern, ".bin", replacing=".idx"):
        if found := [path for path in _resolved(form, config) if not ends_with(path, _COMPANIONS)]:
            return found
    raise DataError(
        f"No token file matches {public(pattern)!r}. Check the spelling; a relative pattern starts from {Path.cwd()}."
    )


def _resolved(pattern: str, config: Any) -> list[str]:
    if is_on_a_server(pattern):
        question = f"the files of {pattern} under {described(config.storage_options)}"
        if public(pattern) != pattern:  # The files' names hold credentials, which must stay out of the store.
            return sorted(matches([pattern], config)[0])
        return sorted(json.loads(shared(question, lambda: json.dumps(matches([pattern], config)[0]).encode())))
    base = Path.cwd()
    try:
        forms = literal_files(pattern, base)
        return [path for form in forms for path in sorted(resolve_pattern(form, str(base), download_config=config))]
    except FileNotFoundError as error:
        if "Unable to find" not in str(error):
            raise
        return []
