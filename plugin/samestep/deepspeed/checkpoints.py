"""Makes `engine.save_checkpoint` and `engine.load_checkpoint` carry the data state."""

import inspect
from collections.abc import Callable
from typing import Any

from samestep.deepspeed.saved import KEY, Saved, decode, encode
from samestep.deepspeed.steps import Steps, wrap
from samestep.errors import StateError


def carry_state(engine: Any, steps: Steps, start_position: int | None) -> None:
    """Wrap the two methods of this engine."""
    loader, initial = steps.loader, steps.loader.state_dict()

    def save(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (state := steps.state_to_save()) is None:
            raise StateError(
                f"Under Ulysses sequence parallelism one batch lasts {steps.mode.micro_steps_per_batch} micro-steps, "
                f"and step {engine.global_steps} ended inside one, so a resume would lose its rest. Save after a "
                "multiple of that many micro-steps, or make gradient_accumulation_steps such a multiple."
            )
        call = inspect.signature(method).bind(*args, **kwargs)
        own = call.arguments.get("client_state") or {}
        saved = Saved(
            # A "global_steps" in client_state replaces the engine's own in the file.
            global_steps=int(own.get("global_steps", engine.global_steps)),
            first_batch_size=steps.first_batch_size,
            batch_size=steps.batch_size,
            # Which rank's copy comes back depends on the ZeRO stage and the pipeline, so all save the same.
            loader=steps.mode.from_first_rank(state),
        )
        call.arguments["client_state"] = {**own, KEY: encode(saved)}
        return method(*call.args, **call.kwargs)

    def load(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        path, client_state = method(*args, **kwargs)
        steps.started = True
        if path is not None:
            steps.note_load()
            text = client_state.pop(KEY, None)
            if inspect.signature(method).bind(*args, **kwargs).arguments.get("load_module_only"):
                loader.load_state_dict(initial)
            else:
                resume(path, None if text is None else decode(text))
        return path, client_state

    def resume(path: str, saved: Saved | None) -> None:
        if saved is not None and saved.global_steps == engine.global_steps:
            try:
                loader.load_state_dict(saved.loader)
            except StateError as error:
                raise StateError(f"{path}: {error} To take the weights alone, pass load_module_only=True.") from None
            # DeepSpeed forgets set_train_batch_size(). A job that is started with another size means that size.
            if not steps.schedule and saved.first_batch_size == steps.first_batch_size:
                steps.set_batch_size(saved.batch_size, "the checkpoint")
        elif start_position == 0:
            loader.load_state_dict(initial)
        elif start_position is not None:
            loader.seek(start_position)
        else:
            found = "no data state" if saved is None else f"the stale data state of step {saved.global_steps}"
            raise StateError(
                f"{path} is at step {engine.global_steps} but holds {found}: it was saved without samestep. Say where "
                f'the data starts with "start_position" in the "samestep" section (DeepSpeed counted '
                f"{engine.global_samples} samples), or pass load_module_only=True to take the weights alone."
            )

    wrap(engine, "save_checkpoint", save)
    wrap(engine, "load_checkpoint", load)
