"""All of Accelerate's private names that the hooks use."""

from typing import Any

PREPARING = ("prepare", "_prepare_one", "_prepare_deepspeed", "_prepare_megatron_lm")
"""`Accelerator.prepare`, and the methods that it hands its arguments to, each backend to at least one."""


def models(accelerator: Any) -> list[Any]:
    return list(accelerator._models)


def optimizers(accelerator: Any) -> list[Any]:
    return list(accelerator._optimizers)


def schedulers(accelerator: Any) -> list[Any]:
    return list(accelerator._schedulers)


def add_running_loader(accelerator: Any, loader: Any) -> None:
    accelerator.gradient_state._add_dataloader(loader)


def remove_running_loader(accelerator: Any, loader: Any) -> None:
    accelerator.gradient_state._remove_dataloader(loader)
