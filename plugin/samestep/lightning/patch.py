"""Wraps Lightning's loops, which have no hook for a loader. A loader may lie inside the script's own iterable."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from samestep.imports import after_import, patch_function
from samestep.lightning.positions import held_back, rewound
from samestep.lightning.ranks import follow_strategy, is_loader
from samestep.lightning.training import Training
from samestep.releases import require_releases

type Method = Callable[..., Any]

_trainer: ContextVar[Any] = ContextVar("trainer", default=None)
"""The Trainer whose loop is running."""
_evaluation: ContextVar[ExitStack | None] = ContextVar("evaluation", default=None)
"""During a validation, test or prediction loop: what to undo at its end."""


def install(pytorch: Any) -> None:
    loops: Any = getattr(pytorch, "loops", None)
    if not hasattr(loops, "fetchers"):
        return  # Lightning 1 is laid out otherwise. Importing it must still work.
    after_import("samestep.runtime.topology", "samestep.lightning.ranks:wait_for_group")
    wrappers: dict[type, dict[str, Method]] = {
        pytorch.trainer.connectors.data_connector._DataConnector: {"_prepare_dataloader": _prepare},
        loops.fetchers._DataFetcher: {"__iter__": _iterate, "__next__": _fetch},
        loops.evaluation_loop._EvaluationLoop: {"run": _evaluate, "increment_progress_to_evaluation_end": _evaluate},
        loops.prediction_loop._PredictionLoop: {"run": _evaluate},
        loops.training_epoch_loop._TrainingEpochLoop: {"advance": _advance},
        loops.fit_loop._FitLoop: {
            "run": _fit,
            "setup_data": _set_up,
            "_load_combined_loader_states": _move_loaders,
            "state_dict": _save,
            "load_state_dict": _load,
        },
    }
    for cls, methods in wrappers.items():
        for name, wrapper in methods.items():
            if hasattr(cls, name):
                patch_function(cls, name, wrapper)
    steps = pytorch.Trainer.estimated_stepping_batches
    pytorch.Trainer.estimated_stepping_batches = steps.getter(
        lambda trainer: Training.of(trainer.fit_loop).estimated_steps(steps.fget(trainer))
    )


@contextmanager
def _holding[T](variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _prepare(method: Method, connector: Any, dataloader: Any, shuffle: bool, mode: Any) -> Any:
    if is_loader(dataloader):
        from samestep.hooks.borders import keep_borders, requires_borders

        require_releases(type(connector).__module__.partition(".")[0])
        trainer = connector.trainer
        follow_strategy(trainer.strategy, dataloader)
        # With drop_last=False, Lightning closes an epoch's short last step itself, and padding would train rows twice.
        if mode == "train" and trainer.accumulate_grad_batches > 1 and (dataloader.repeat or dataloader.drop_last):
            dataloader.configure(grad_accum_steps=trainer.accumulate_grad_batches)
        if requires_borders(dataloader):
            keep_borders(trainer.lightning_module, dataloader)
    return method(connector, dataloader, shuffle, mode)


def _fit(method: Method, loop: Any) -> Any:
    with _holding(_trainer, loop.trainer):
        # `estimated_stepping_batches` sets the data up before the checkpoint is read, so Lightning would not load it.
        if loop._combined_loader is not None and Training.of(loop).move_loaders():
            iter(loop._data_fetcher)
        return method(loop)


def _set_up(method: Method, loop: Any) -> Any:
    training = Training.of(loop)
    training.replaced = training.loader
    try:
        with _holding(_trainer, loop.trainer):
            return method(loop)
    finally:
        training.replaced = None


def _move_loaders(method: Method, loop: Any) -> Any:
    Training.of(loop).accumulation = loop.trainer.accumulate_grad_batches
    Training.of(loop).move_loaders()
    return method(loop)


def _save(method: Method, loop: Any, *args: Any, **kwargs: Any) -> Any:
    saved = method(loop, *args, **kwargs)
    Training.of(loop).add_to(saved)
    return saved


def _load(method: Method, loop: Any, saved: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    saved, begins_epoch = Training.of(loop).fit_counts(saved)
    method(loop, saved, *args, **kwargs)
    if begins_epoch:
        loop.epoch_loop.restarting = False


def _advance(method: Method, epoch_loop: Any, *args: Any) -> Any:
    Training.of(epoch_loop.trainer.fit_loop).before_batch()
    return method(epoch_loop, *args)


def _evaluate(method: Method, loop: Any, *args: Any, **kwargs: Any) -> Any:
    with _holding(_trainer, loop.trainer), ExitStack() as undo, _holding(_evaluation, undo):
        return method(loop, *args, **kwargs)


def _training_with(fetcher: Any) -> Training | None:
    trainer = _trainer.get()
    return Training.of(trainer.fit_loop) if trainer and fetcher is trainer.fit_loop._data_fetcher else None


def _iterate(method: Method, fetcher: Any) -> Any:
    # Lightning reads ahead to see the end coming, but a loader knows its end, and `gather` goes by its latest batch.
    training = _training_with(fetcher)
    if training and training.loader:
        training.before_epoch(training.loader)
        fetcher.prefetch_batches = 0
    elif not training and any(map(is_loader, fetcher.combined_loader.flattened)):
        fetcher.prefetch_batches = 0
    return _seeing_loaders(method, fetcher)


def _fetch(method: Method, fetcher: Any) -> Any:
    batch, training = _seeing_loaders(method, fetcher), _training_with(fetcher)
    if training and training.loader:
        training.after_fetch(training.loader, fetcher)
    elif not training and fetcher.length is None and is_loader(last := fetcher.combined_loader.flattened[-1]):
        fetcher.done = last.ends_epoch and batch[2] == len(fetcher.combined_loader.flattened) - 1
    return batch


def _seeing_loaders(method: Method, fetcher: Any) -> Any:
    from samestep.loader.base import around_all

    with _holding(around_all, functools.partial(_around, fetcher)):
        return method(fetcher)


def _around(fetcher: Any, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
    if trainer := _trainer.get():
        follow_strategy(trainer.strategy, loader)
    if (undo := _evaluation.get()) is not None:
        undo.enter_context(rewound(loader))
    else:
        if training := _training_with(fetcher):
            training.has_inner_loader = training.loader is None
        if getattr(fetcher, "prefetch_batches", 0) and fetcher.length is None:
            batches = held_back(loader, batches)
    yield from batches
