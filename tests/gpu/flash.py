"""Runs transformers' flash attention path on torch's own variable-length kernel, so that flash-attn is not needed."""

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import modeling_flash_attention_utils as flash


def dense(q, k, v, **_):
    return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True).transpose(1, 2)


def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **_):
    if not q.is_cuda:
        documents = zip(*(x[None].split(cu_seqlens_q.diff().tolist(), 1) for x in (q, k, v)), strict=True)
        return torch.cat([dense(*each) for each in documents], 1)[0]
    sizes = int(max_seqlen_q), int(max_seqlen_k)
    return torch.ops.aten._flash_attention_forward(q, k, v, cu_seqlens_q, cu_seqlens_k, *sizes, 0.0, True, False)[0]


def with_flash(model):
    flash._lazy_imports = lambda *_, **__: (dense, varlen, None, flash._pad_input, flash._unpad_input)
    model.config._attn_implementation = "flash_attention_2"
    return model
