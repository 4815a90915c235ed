"""fsspec's clients for remote storage."""

import os
import sys
from typing import Any

import fsspec

from samestep.runtime.workers import is_starting_workers
from samestep_adapters.datasets import internals

_ON_THIS_HOST = ("file", "local", "memory", "quoted-file")
_S3_CONNECTIONS = 64
"""botocore allows ten by default, and other requests wait for those."""


def is_on_a_server(path: str) -> bool:
    """Whether an fsspec chain names the same file on every rank."""
    protocol, found, _ = path.rpartition("::")[2].partition("://")
    return bool(found) and protocol not in _ON_THIS_HOST


def client_for(url: str, config: Any, *, as_in_datasets: bool = False) -> tuple[Any, str]:
    """A file system, and the path in it. fsspec keeps the file system for all who ask with the same options."""
    url, options = internals.with_storage_options(url, config)
    if (protocol := url.partition("://")[0]) in ("s3", "s3a") and not as_in_datasets:
        own = options.get(protocol, {})
        pool = {"max_pool_connections": _S3_CONNECTIONS} | (own.get("config_kwargs") or {})
        options = options | {protocol: own | {"config_kwargs": pool}}
    found: tuple[Any, str] = fsspec.core.url_to_fs(url, **options)
    return found


def _keep_workers_from_grpc() -> None:
    """gcsfs opens a gRPC channel by default, and gRPC hangs or crashes in the child of a process that has used it.

    So a forked worker gets gcsfs's other file system, which speaks only HTTP.
    """
    if is_starting_workers() and (core := sys.modules.get("gcsfs.core")):
        for protocol in ("gs", "gcs"):
            if getattr(fsspec.registry.get(protocol), "__module__", "gcsfs.").startswith("gcsfs."):
                fsspec.register_implementation(protocol, core.GCSFileSystem, clobber=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_workers_from_grpc)
