"""The keys of a source of token files, and the same source in code."""

import os
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from samestep.config.source import SourceConfig
from samestep.errors import ConfigError
from samestep.runtime.validation import Model, Positive
from samestep.sources import Stream
from samestep.sources.opening import open_stream

type Pattern = str | os.PathLike[str]


class TokenOptions(Model):
    """The keys of a source whose path is "tokens"."""

    data_files: str | Annotated[list[str], Field(min_length=1)]
    dtype: Literal["uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"] | None = None
    eos_token_id: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    row_tokens: Positive | None = None
    vocab_size: Positive | None = None
    storage_options: Annotated[dict[str, Any] | None, Field(repr=False)] = None
    token: Annotated[str | bool | None, Field(repr=False)] = None

    @property
    def patterns(self) -> list[str]:
        return [self.data_files] if isinstance(self.data_files, str) else self.data_files

    def given(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]


def token_files(
    files: Pattern | Sequence[Pattern],
    dtype: Any = None,
    *,
    eos_token_id: int | None = None,
    row_tokens: int | None = None,
    vocab_size: int | None = None,
    filters: list[Any] | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Stream:
    """A stream of rows with `input_ids`, from files of Megatron, datatrove, llm.c or NumPy, or of bare tokens.

    `files` is a path, a URL or a pattern, or a list of them. Bare tokens need a `dtype`. Files without an index are cut
    after each `eos_token_id`, or else into rows of `row_tokens`. An id of `vocab_size` or more is an error.
    """
    try:
        patterns = [os.fspath(each) for each in ([files] if isinstance(files, str | os.PathLike) else files)]
        dtype = None if dtype is None else np.dtype(dtype)
    except TypeError as error:
        raise ConfigError(f'token_files() takes paths or patterns, and a dtype such as "uint16": {error}') from None
    if dtype is not None and dtype.byteorder == ">":
        raise ConfigError("Bare tokens must be little-endian. Save the array with numpy.save(), and leave out dtype.")
    dtype = None if dtype is None else dtype.name
    entry = {"path": "tokens", "data_files": patterns, "dtype": dtype, "vocab_size": vocab_size, "filters": filters}
    rest = {"eos_token_id": eos_token_id, "row_tokens": row_tokens, "storage_options": storage_options}
    return open_stream(SourceConfig.of(entry | rest))
