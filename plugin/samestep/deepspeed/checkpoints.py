"""Makes `engine.save_checkpoint` and `engine.load_checkpoint` carry the data state."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from samestep.config.model import Config
from samestep.deepspeed.saved import KEY, DeepSpeedRecord, decode, encode
from samestep.deepspeed.steps import Steps, wrap
from samestep.errors import StateError
from samestep.hooks.resume import Checkpoint, resume
from samestep.runtime.waiting import all_ranks_waiting


def carry_state(engine: Any, steps: Steps, config: Config) -> None:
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
        saved = DeepSpeedRecord(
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
                # A pipeline's middle stages would wait for the first batch in NCCL, under its time limit.
                with all_ranks_waiting() if steps.mode.pipeline else nullcontext():
                    go_on(decode(Path(path), text, engine.global_steps))
                    if steps.mode.pipeline and steps.mode.must_iterate and loader.position:
                        loader.catch_up()
        return path, client_state

    def go_on(checkpoint: Checkpoint) -> None:
        if checkpoint.state is None and config.start_position == 0:
            return loader.load_state_dict(initial)
        weights_alone = "To take the weights alone, pass load_module_only=True."
        counted = f'It goes in the "samestep" section, and DeepSpeed counted {engine.global_samples} samples.'
        advice = {"if_missing": f"{counted} {weights_alone}", "if_refused": weights_alone}
        resume(loader, checkpoint, config.start_position, config.afresh_at_step, **advice)
        # DeepSpeed forgets set_train_batch_size() when it loads a checkpoint.
        if not steps.schedule and (size := checkpoint.resumed_batch_size(steps.first_batch_size)):
            steps.set_batch_size(size, "the checkpoint")

    wrap(engine, "save_checkpoint", save)
    wrap(engine, "load_checkpoint", load)
