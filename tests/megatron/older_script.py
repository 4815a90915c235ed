"""examples/megatron_pretrain.py for megatron-core 0.17 to 0.20, whose `pretrain()` is called in other ways."""

import inspect
import sys
from functools import partial

import torch
from megatron.core import mpu, utils
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.training import argument_utils, arguments, get_args, get_tokenizer, global_vars, pretrain
from megatron.training import utils as training_utils

import samestep.megatron
from tests.megatron.launch import RELEASE

KEYS = (
    "tokens",
    "labels",
    "loss_mask",
    "position_ids",
    "attention_mask",
    "cu_seqlens",
    "cu_seqlens_padded",
    "max_seqlen",
)


def packed():
    return getattr(get_args(), "dataloader_inter_document_masking", False)


def reads_data(vp_stage):
    return packed() or training_utils.is_first_or_last_pipeline_stage(vp_stage)


def gpt_datasets(sample_counts, vp_stage=None):
    args = get_args()
    blend, blend_per_split = training_utils.get_blend_and_blend_per_split(args)
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=blend,
        blend_per_split=blend_per_split,
        multiple_validation_sets=args.multiple_validation_sets,
        split=args.split,
        full_validation=args.full_validation,
        path_to_cache=args.data_cache_path,
        tokenizer=get_tokenizer(),
        reset_position_ids=args.reset_position_ids,
        reset_attention_mask=args.reset_attention_mask,
        eod_mask_loss=args.eod_mask_loss,
        create_attention_mask=args.create_attention_mask_in_dataloader,
        **({"inter_document_masking": True} if packed() else {}),
    )
    built_here = mpu.get_tensor_model_parallel_rank() == 0 and reads_data(vp_stage)
    return BlendedMegatronDatasetBuilder(GPTDataset, sample_counts, lambda: built_here, config).build()


gpt_datasets.is_distributed = True


def model_provider(pre_process=True, post_process=True, vp_stage=None, config=None, pg_collection=None):
    args = get_args()
    return GPTModel(
        config or arguments.core_transformer_config_from_args(args),
        get_gpt_layer_local_spec(),
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        vp_stage=vp_stage,
    )


def get_batch(data_iterator):
    if RELEASE < (0, 18):
        return utils.get_batch_on_this_cp_rank(training_utils.get_batch_on_this_tp_rank(data_iterator))
    args, rank = get_args(), mpu.get_tensor_model_parallel_rank()
    batch = {} if rank else next(data_iterator)
    batch = utils.get_batch_on_this_tp_rank(
        {key: batch.get(key) for key in KEYS},
        packed(),
        False,
        args.create_attention_mask_in_dataloader,
        mpu.get_tensor_model_parallel_src_rank(),
        mpu.get_tensor_model_parallel_group(),
        args.context_parallel_size,
        rank,
        args.micro_batch_size,
        args.seq_length,
        False,
        args.pipeline_model_parallel_size,
        mpu.is_pipeline_first_stage(),
        mpu.is_pipeline_last_stage(),
    )
    if packed():
        return utils.flatten_batch_for_packed_sequences(batch)
    return utils.get_batch_on_this_cp_rank(batch, False, mpu.get_context_parallel_group())


def loss_func(loss_mask, losses):
    loss, tokens = (losses.view(-1).float() * loss_mask.view(-1)).sum(), loss_mask.sum().int()
    return loss, tokens, {"lm loss": torch.cat([loss.detach().view(1), tokens.view(1)])}


def forward_step(data_iterator, model):
    vp_stage = utils.get_attr_wrapped_model(model, "vp_stage")
    batch = get_batch(data_iterator) if reads_data(vp_stage) else dict.fromkeys(KEYS)
    borders = PackedSeqParams("thd", batch["cu_seqlens"][0], batch["cu_seqlens"][0]) if packed() else None
    inputs = (batch["tokens"], batch["position_ids"], batch["attention_mask"])
    return model(*inputs, labels=batch["labels"], packed_seq_params=borders), partial(loss_func, batch["loss_mask"])


def main():
    add_arguments = samestep.megatron.add_arguments
    has_files = "--data-path" in sys.argv or "--train-data-path" in sys.argv
    provider = samestep.megatron.datasets_provider(gpt_datasets if has_files else None)
    shared = {"model_type": ModelType.encoder_or_decoder, "forward_step_func": forward_step}
    if RELEASE < (0, 18):
        pretrain(provider, model_provider, extra_args_provider=add_arguments, **shared)
        return
    args = arguments.parse_and_validate_args(extra_args_provider=add_arguments)
    if inspect.signature(pretrain).parameters["model_provider"].default is inspect.Parameter.empty:
        config = argument_utils.pretrain_cfg_container_from_args(args)
        shared["model_provider"] = model_provider
    else:
        config = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
    if RELEASE == (0, 20):
        global_vars.set_run_config(config)
        global_vars.initialize_runtime_services(args, training=True)
        argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    pretrain(config, provider, **shared)
