"""Pretrain a GPT with megatron-core 0.21, with samestep as the data path.

On Megatron's .bin and .idx files:

    torchrun --nproc-per-node 8 examples/megatron_pretrain.py $(cat configs/megatron.args) \\
        --data-path my_corpus_text_document --split 98,1,1 --save checkpoints --load checkpoints

On raw text, which a config names:

    torchrun --nproc-per-node 8 examples/megatron_pretrain.py $(cat configs/megatron.args) \\
        --samestep-config configs/megatron.json --eval-iters 0 --save checkpoints --load checkpoints

Leave --eval-iters 0 out if the config's sources hold rows out, as those of configs/pretrain.json do.
"""

from functools import partial

import torch
from megatron.core import mpu
from megatron.core.enums import ModelType
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.utils import (
    flatten_batch_for_packed_sequences,
    get_attr_wrapped_model,
    get_batch_on_this_cp_rank,
    get_batch_on_this_tp_rank,
)
from megatron.training import get_run_config, pretrain
from megatron.training.argument_utils import gpt_data_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.global_vars import set_run_config
from megatron.training.losses import build_loss_func
from megatron.training.utils import is_first_or_last_pipeline_stage

import samestep.megatron

KEYS = "tokens labels loss_mask position_ids attention_mask cu_seqlens cu_seqlens_padded max_seqlen".split()  # noqa: SIM905


def gpt_datasets(sample_counts, vp_stage=None):
    """Megatron's own data sets: the provider of its pretrain_gpt.py."""
    packed = get_run_config().data.has_cu_seqlens()
    built_here = mpu.get_tensor_model_parallel_rank() == 0 and (packed or is_first_or_last_pipeline_stage(vp_stage))
    return build_gpt_datasets(sample_counts, vp_stage, built_on_rank=lambda **_: built_here)


gpt_datasets.is_distributed = True


def get_batch(data_iterator, vp_stage):
    """This rank's part of the next micro-batch. Nothing here knows of samestep."""
    config = get_run_config()
    model, packed = config.model.transformer, config.data.has_cu_seqlens()
    batch = dict.fromkeys(KEYS)
    if not (packed or is_first_or_last_pipeline_stage(vp_stage)):
        return batch
    if mpu.get_tensor_model_parallel_rank() == 0:
        batch |= {key: value.cuda(non_blocking=True) for key, value in next(data_iterator).items() if key in KEYS}
    batch = get_batch_on_this_tp_rank(
        batch,
        has_cu_seqlens=packed,
        dynamic_cp=False,
        create_attention_mask_in_dataloader=config.data.creates_attention_mask(),
        broadcast_src_rank=mpu.get_tensor_model_parallel_src_rank(),
        broadcast_group=mpu.get_tensor_model_parallel_group(),
        cp_size=model.context_parallel_size,
        tp_rank=mpu.get_tensor_model_parallel_rank(),
        micro_batch_size=config.train.micro_batch_size,
        seq_length=config.data.dataset.sequence_length,
        mtp_on_this_rank=False,
        pipeline_model_parallel_size=model.pipeline_model_parallel_size,
        is_pipeline_first_stage=mpu.is_pipeline_first_stage(),
        is_pipeline_last_stage=mpu.is_pipeline_last_stage(),
    )
    batch = flatten_batch_for_packed_sequences(batch)
    return get_batch_on_this_cp_rank(
        batch, dynamic_cp=False, cp_group=mpu.get_context_parallel_group(), use_per_sequence_balancing=True
    )


def forward_step(data_iterator, model):
    batch = get_batch(data_iterator, get_attr_wrapped_model(model, "vp_stage"))
    borders = None
    if batch["cu_seqlens"] is not None:
        ends, longest = batch["cu_seqlens"][0], int(batch["max_seqlen"])
        borders = PackedSeqParams("thd", ends, ends, max_seqlen_q=longest, max_seqlen_kv=longest)
    losses = model(
        batch["tokens"],
        batch["position_ids"],
        batch["attention_mask"],
        labels=batch["labels"],
        packed_seq_params=borders,
    )
    return losses, partial(build_loss_func(get_run_config()), batch["loss_mask"])


def main():
    args = parse_and_validate_args(extra_args_provider=samestep.megatron.add_arguments)
    config = pretrain_cfg_container_from_args(args, data_cfg=gpt_data_config_from_args(args))
    set_run_config(config)
    # With no .bin files named, the data is that of --samestep-config.
    provider = gpt_datasets if args.mock_data or not config.data.dataset.mock else None
    pretrain(config, samestep.megatron.datasets_provider(provider), ModelType.encoder_or_decoder, forward_step)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
