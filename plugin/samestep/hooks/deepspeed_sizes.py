"""The batch sizes in a DeepSpeed config, which Trainer reads too."""

from collections.abc import Mapping
from typing import Any

from samestep.checks import whole_number
from samestep.errors import ConfigError
from samestep.hooks.framework import BatchSizes

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def configured_sizes(document: Mapping[str, Any], given: BatchSizes) -> BatchSizes:
    """`given`, completed by the config's numbers."""
    return BatchSizes(*(size or _configured(document, key) for size, key in zip(given, BATCH_KEYS, strict=True)))


def _configured(document: Mapping[str, Any], key: str) -> int | None:
    if document.get(key) in (None, "auto"):
        return None
    size, parallel = whole_number(key, document[key]), document.get("tensor_parallel")
    if key != "train_batch_size" or not (isinstance(parallel, dict) and parallel.get("autotp_size")):
        return size
    # DeepSpeed counts each tensor-parallel rank as if it had samples of its own.
    peers = whole_number("autotp_size", parallel["autotp_size"])
    if size % peers:
        raise ConfigError(f"train_batch_size {size} is not a multiple of autotp_size {peers}. Change one of them.")
    return size // peers
