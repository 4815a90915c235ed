"""Lets the hook see each samestep loader that Lightning iterates. All of Lightning's private names are used here.

Lightning has no hook for a loader, and the loader may lie inside an iterable of the script's own.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

from samestep.imports import patch_function
from samestep.lightning.positions import held_back, rewound

_evaluation: ContextVar[ExitStack | None] = ContextVar("evaluation", default=None)
"""During a validation, test or prediction loop: what to undo at its end."""


def install(pytorch: Any) -> None:
    loops: Any = getattr(pytorch, "loops", None)
    if not hasattr(loops, "fetchers"):
        return  # Lightning 1 is laid out otherwise. Importing it must still work.
    for name in ("__iter__", "__next__"):
        _wrap(loops.fetchers._DataFetcher, name, _fetching)
    for name in ("run", "increment_progress_to_evaluation_end"):
        _wrap(loops.evaluation_loop._EvaluationLoop, name, _evaluating)
    _wrap(loops.prediction_loop._PredictionLoop, "run", _evaluating)


def _wrap(cls: type, name: str, wrapper: Callable[..., Any]) -> None:
    if hasattr(cls, name):
        patch_function(cls, name, wrapper)


def _evaluating(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as undo:
        undo.callback(_evaluation.reset, _evaluation.set(undo))
        return method(*args, **kwargs)


def _fetching(method: Callable[[Any], Any], fetcher: Any) -> Any:
    from samestep.loader.base import around_all

    token = around_all.set(functools.partial(_around, fetcher))
    try:
        return method(fetcher)
    finally:
        around_all.reset(token)


def _around(fetcher: Any, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
    if (undo := _evaluation.get()) is not None:
        undo.enter_context(rewound(loader))
    elif getattr(fetcher, "prefetch_batches", 0) and fetcher.length is None:
        batches = held_back(loader, batches)
    yield from batches
