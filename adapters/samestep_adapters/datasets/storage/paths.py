"""Local paths that exist, but have characters that `datasets` would take for a pattern or for a chain of URLs."""

import glob
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import fsspec
from datasets.data_files import get_data_patterns
from fsspec.implementations.local import LocalFileSystem

_PROTOCOL = "quoted-file"


def literal_files(data_files: Any, base: Path) -> Any:
    """`data_files` in which the part of each path that exists stands for itself, and only the rest is a pattern."""
    if isinstance(data_files, dict):
        return {split: literal_files(files, base) for split, files in data_files.items()}
    patterns = data_files if isinstance(data_files, list) else [data_files]
    return [found for pattern in patterns for found in _literal(pattern, base)]


def files_in(folder: Path) -> Any:
    """The `data_files` that `datasets` would find in a folder. None if it can look for itself."""
    if not (folder.is_dir() and _is_special(folder)):
        return None
    if "::" in str(folder):
        return literal_files("**", folder)
    escaped = glob.escape(str(folder))
    return {split: [f"{escaped}/{each}" for each in found] for split, found in get_data_patterns(escaped).items()}


def _literal(pattern: Any, base: Path) -> list[Any]:
    if not isinstance(pattern, str) or "://" in pattern:
        return [pattern]
    path = base / pattern
    existing = next(each for each in (path, *path.parents) if each.exists())
    escaped = str(glob.escape(str(existing)) / path.relative_to(existing))
    files = sorted(glob.glob(escaped, recursive=True))  # noqa: PTH207
    if not any("::" in file for file in files):
        return [escaped if _is_special(existing) else pattern]
    # fsspec splits every path at "::", and has no way to escape that.
    fsspec.register_implementation(_PROTOCOL, _QuotedFiles, clobber=True)
    return [f"{_PROTOCOL}://{quote(file)}" for file in files if Path(file).is_file()]


def _is_special(path: Path) -> bool:
    return glob.has_magic(str(path)) or "::" in str(path)


class _QuotedFiles(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Local files, under names that are quoted as in a URL."""

    protocol = _PROTOCOL

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        path = self._strip_protocol(path)
        return dict(LocalFileSystem().info(unquote(path)), name=path)

    def ls(self, path: str, detail: bool = True, **options: Any) -> list[Any]:
        names = [quote(str(each)) for each in Path(unquote(self._strip_protocol(path))).iterdir()]
        return list(map(self.info, names)) if detail else names

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        return LocalFileSystem().open(unquote(path), mode)
