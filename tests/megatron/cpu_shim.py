"""Lets the real Megatron train on the CPU over gloo. Devices and kernels are replaced, nothing that touches data."""

import argparse
import builtins
import collections
import contextlib
import copy
import functools
import linecache
import multiprocessing
import os
import sys
import types
import warnings
from importlib import import_module
from unittest import mock

import torch


def import_megatron(package):
    """Import Megatron, with or without triton. There is no way back, so call it in a process of its own."""
    os.environ.update(TORCHDYNAMO_DISABLE="1", CUDA_DEVICE_MAX_CONNECTIONS="1")
    builtins.__import__ = functools.partial(_import_without_triton, builtins.__import__)
    vars(torch.jit).setdefault("script", None)  # Megatron before 0.21 names it, and then uses torch.compile.
    with warnings.catch_warnings(action="ignore"):
        import_module(package)


def install(*, training):
    """Import Megatron, and put the stand-ins in place."""
    _keep_broadcasts_working()
    import_megatron("megatron.training" if training else "megatron.core")
    _keep_tensors_on_the_cpu()
    _replace_cuda()
    _replace_attention()
    _send_copies()
    if training:
        _skip_compilers()
        _accept_typed_flags()
        # A spawned checkpoint writer would start without these stand-ins.
        torch.multiprocessing.get_context = lambda method=None: multiprocessing.get_context("fork")


def _keep_broadcasts_working():
    """Megatron replaces torch's unpickling of tensors by one that torch 2.16 refuses, and fails in its own saves."""
    as_it_was = mock.patch("torch.storage._load_from_bytes", torch.storage._load_from_bytes)
    torch.distributed.broadcast_object_list = as_it_was(torch.distributed.broadcast_object_list)


def _accept_typed_flags():
    """Older releases give their on-off flags a `type`, which argparse ignored until Python 3.14 and now refuses."""
    real = argparse.BooleanOptionalAction.__init__
    argparse.BooleanOptionalAction.__init__ = lambda self, *args, type=None, **kwargs: real(self, *args, **kwargs)


def _import_without_triton(real, name, globals=None, locals=None, fromlist=(), level=0):
    """A few kernel modules import triton with no `try` around it. The others must go on finding it missing."""
    if name.partition(".")[0] == "triton" and _called_by_megatron():
        caller = sys._getframe(1)
        if not linecache.getline(caller.f_code.co_filename, caller.f_lineno).startswith(" "):
            return mock.MagicMock(__version__="3.0.0")
    return real(name, globals, locals, fromlist, level)


def _called_by_megatron():
    return sys._getframe(2).f_globals.get("__name__", "").startswith(("megatron.", "nvidia_resiliency_ext."))


def _nothing(*args, **kwargs):
    return None


def _keep_tensors_on_the_cpu():
    def on_cpu(create):
        def created(*args, **kwargs):
            if str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = "cpu"
            kwargs.pop("pin_memory", None)
            return create(*args, **kwargs)

        return created

    for name in ("arange", "empty", "full", "ones", "rand", "randn", "tensor", "zeros"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *args, **kwargs: self
    real_type = torch.Tensor.type

    def type_name(self, *args, **kwargs):
        result = real_type(self, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) and _called_by_megatron() else result

    torch.Tensor.type = type_name


def _replace_cuda():
    from megatron.core.tensor_parallel import random

    def get_state(*args, **kwargs):
        return torch.get_rng_state()

    def set_state(state, *args, **kwargs):
        torch.set_rng_state(state)

    idle = types.SimpleNamespace(wait_stream=_nothing, wait_event=_nothing, synchronize=_nothing)
    device = types.SimpleNamespace(major=8, minor=0, name="cpu", total_memory=0, uuid="cpu")
    memory = [
        "device_memory_used",
        "max_memory_allocated",
        "max_memory_reserved",
        "memory_allocated",
        "memory_reserved",
    ]
    vars(torch.cuda).update(
        dict.fromkeys(["empty_cache", "reset_peak_memory_stats", "set_device", "synchronize"], _nothing),
        **dict.fromkeys(memory, lambda *args, **kwargs: 0),
        is_available=lambda: _called_by_megatron(),  # torch itself must know the truth.
        device_count=lambda: int(_called_by_megatron()),
        current_device=lambda: "cpu",
        get_device_properties=lambda *args: device,
        memory_stats=lambda *args: collections.defaultdict(int),
        Stream=lambda *args, **kwargs: idle,
        current_stream=lambda *args: idle,
        stream=lambda stream: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=get_state,
        set_rng_state=set_state,
    )
    random._get_cuda_rng_state, random._set_cuda_rng_state = get_state, set_state


def _replace_attention():
    """Only Transformer Engine's kernels take packed or context-parallel batches. These stand-ins just accept them."""
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    real_init, real_forward = DotProductAttention.__init__, DotProductAttention.forward

    def init(self, config, *args, **kwargs):
        alone = copy.copy(config)
        alone.context_parallel_size = 1
        real_init(self, alone, *args, **kwargs)

    def forward(self, query, key, value, attention_mask, *args, packed_seq_params=None, **kwargs):
        if packed_seq_params is None:
            square = attention_mask is None or attention_mask.shape[-1] == len(key)
            return real_forward(self, query, key, value, attention_mask if square else None, *args, **kwargs)
        places = torch.arange(len(query))
        documents = torch.bucketize(places, packed_seq_params.cu_seqlens_q, right=True)
        mask = (documents[:, None] != documents) | (places[:, None] < places)
        return real_forward(self, query[:, None], key[:, None], value[:, None], mask[None, None], *args, **kwargs)

    DotProductAttention.__init__, DotProductAttention.forward = init, forward


def _send_copies():
    """Virtual stages free an output as soon as its send is queued. CUDA's streams allow that, and gloo does not."""
    from megatron.core.pipeline_parallel import p2p_communication

    real = p2p_communication._p2p_ops

    def with_copies(**arguments):
        for name in ("tensor_send_prev", "tensor_send_next"):
            if arguments[name] is not None:
                arguments[name] = arguments[name].detach().clone()
        return real(**arguments)

    p2p_communication._p2p_ops = with_copies


def _skip_compilers():
    from megatron.training import initialize, training

    initialize._compile_dependencies = _nothing
    training.set_jit_fusion_options = training.warmup_training_kernels = _nothing
