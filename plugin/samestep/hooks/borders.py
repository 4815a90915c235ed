"""What a transformers model needs to keep attention within the documents of a packed sample."""

import inspect
import re
import sys
from typing import Any
from weakref import WeakSet

import torch

from samestep.loader.base import BaseLoader
from samestep.rows.borders import KeepsPositions, borders_lost

_MASKED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_MASK_BY_POSITION = re.compile(r"""mask\w*(\(| = \{)[^(){}]*position_ids["']?(=|: )(?!None)""")

_checked: WeakSet[Any] = WeakSet()
_hooked: WeakSet[Any] = WeakSet()


def requires_borders(loader: BaseLoader) -> bool:
    return bool(loader.pack and loader.pack.require_borders)


def keep_borders(model: torch.nn.Module, loader: BaseLoader) -> None:
    """From now on, each transformers model in `model` keeps the borders of the loader's batches, or raises."""
    watch_forward(model)
    if pretrained_models(model) and loader.collate_fn and not isinstance(loader.collate_fn, KeepsPositions):
        loader.change_settings(collate_fn=KeepsPositions(loader.collate_fn))


def watch_forward(model: torch.nn.Module) -> None:
    """From now on, each transformers model in `model` keeps the borders in the position_ids that it gets."""
    for each in pretrained_models(model):
        if each not in _hooked:
            _hooked.add(each)
            each.register_forward_pre_hook(_before_forward, with_kwargs=True)


def pretrained_models(model: torch.nn.Module) -> list[Any]:
    """The transformers models in a module, the outermost first."""
    library = sys.modules.get("transformers.modeling_utils")
    return [each for each in model.modules() if isinstance(each, library.PreTrainedModel)] if library else []


def is_causal(module: torch.nn.Module) -> bool:
    return any(each.can_generate() and not each.config.is_encoder_decoder for each in pretrained_models(module)[:1])


def check_model(model: Any) -> None:
    """Refuse a transformers model that cannot take the borders from position_ids."""
    if cause := why_no_borders(model):
        raise borders_lost(cause, "Train it without packing.")


def why_no_borders(model: Any) -> str | None:
    if model in _checked:
        return None
    layers = set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _MASKED_LAYERS
    homes = {cls.__module__ for each in pretrained_models(model) for cls in type(each).__mro__}
    homes = {name for name in homes if name.startswith("transformers.models.")}
    if layers:
        cause = f"has {min(layers)!r} layers, which take no borders from position_ids"
    elif "position_ids" not in inspect.signature(model.forward).parameters:
        cause = "takes no position_ids"
    elif homes and not (uses_flash(model) or any(map(_masks_by_position, homes))):
        cause = "does not build its attention mask from position_ids"
    else:
        _checked.add(model)
        return None
    return f"{type(model).__name__} {cause}"


def drops_mask(accelerator: Any) -> bool:
    return bool((parallel := accelerator.parallelism_config) and parallel.cp_size > 1)


def check_parallelism(accelerator: Any) -> None:
    if drops_mask(accelerator):
        raise borders_lost("Context parallelism (cp_size) drops the attention mask", "Use another kind of parallelism.")


def check_ulysses(module: torch.nn.Module, micro_batch_size: int) -> None:
    for model in pretrained_models(module)[:1]:
        check_model(model)
        if micro_batch_size > 1 or not uses_flash(model):
            raise borders_lost(
                "Ulysses sequence parallelism drops the attention mask",
                "Use flash attention and a micro-batch size of 1.",
            )


def uses_flash(model: Any) -> bool:
    return "flash" in (model.config.get_text_config()._attn_implementation or "")


def flash_borders(position_ids: torch.Tensor) -> dict[str, Any]:
    """Flash attention finds the borders by itself only in a batch of one sample."""
    is_start = position_ids == 0
    is_start[..., 0] = True
    starts = is_start.flatten().nonzero().flatten()
    borders = torch.cat([starts, starts.new_tensor([position_ids.numel()])]).to(torch.int32)
    longest = int(borders.diff().max())
    return {"cu_seq_lens_q": borders, "cu_seq_lens_k": borders, "max_length_q": longest, "max_length_k": longest}


def _masks_by_position(module: str) -> bool:
    """Whether a model's code hands position_ids to transformers' mask builders. No attribute tells this."""
    return bool(_MASK_BY_POSITION.search(inspect.getsource(sys.modules[module])))


def _before_forward(model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    positions = kwargs.get("position_ids")
    generates = kwargs.get("use_cache") or kwargs.get("past_key_values") is not None
    if positions is None or positions.ndim != 2 or generates or kwargs.get("attention_mask") is not None:
        return args, kwargs
    check_model(model)
    # A model looks for borders only if it has no cache, and it makes one by default.
    added = {"use_cache": False} if hasattr(model.config.get_text_config(), "use_cache") else {}
    if uses_flash(model) and len(positions) > 1 and kwargs.get("cu_seq_lens_q") is None:
        added |= flash_borders(positions)
    return args, kwargs | added
