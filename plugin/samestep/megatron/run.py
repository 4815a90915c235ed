"""What samestep needs to know about the running Megatron job. All differences between releases end here."""

from functools import reduce
from pathlib import Path
from typing import Any

import torch

from samestep.errors import TopologyError
from samestep.hooks.gpt_batches import NO_PAD, BatchForm
from samestep.runtime.topology import Topology

# From 0.21 on, the run config is the authority and the arguments may be out of date.
_IN_RUN_CONFIG = {
    "calculate_per_token_loss": "model.transformer.calculate_per_token_loss",
    "create_attention_mask_in_dataloader": "data.dataset.create_attention_mask",
    "dataloader_inter_document_masking": "data.dataset.inter_document_masking",
    "dataloader_type": "data.dataloader.dataloader_type",
    "eod_mask_loss": "data.dataset.eod_mask_loss",
    "eval_global_batch_size": "validation.eval_global_batch_size",
    "eval_iters": "validation.eval_iters",
    "eval_micro_batch_size": "validation.eval_micro_batch_size",
    "full_validation": "validation.full_validation",
    "global_batch_size": "train.global_batch_size",
    "hidden_size": "model.transformer.hidden_size",
    "load": "checkpoint.load",
    "log_interval": "logger.log_interval",
    "micro_batch_size": "train.micro_batch_size",
    "multiple_validation_sets": "validation.multiple_validation_sets",
    "non_persistent_ckpt_type": "checkpoint.non_persistent_ckpt_type",
    "non_persistent_global_ckpt_dir": "checkpoint.non_persistent_global_ckpt_dir",
    "num_workers": "data.dataloader.num_workers",
    "padded_vocab_size": "tokenizer.padded_vocab_size",
    "pin_memory": "data.dataloader.pin_memory",
    "reset_attention_mask": "data.dataset.reset_attention_mask",
    "reset_position_ids": "data.dataset.reset_position_ids",
    "save": "checkpoint.save",
    "seed": "rng.seed",
    "seq_length": "data.dataset.sequence_length",
    "sequence_packing_scheduler": "model.transformer.sequence_packing_scheduler",
    "skip_train": "validation.skip_train",
}


def topology() -> Topology:
    """This rank's data-parallel group, from `megatron.core.parallel_state`."""
    from megatron.core import parallel_state

    if not parallel_state.model_parallel_is_initialized():
        raise TopologyError(
            "Megatron has no process groups yet. Call parallel_state.initialize_model_parallel() first."
        )
    return Topology.of(parallel_state.get_data_parallel_group())


def saved_dataloader_type(folder: Path) -> str | None:
    """The --dataloader-type in a checkpoint that Megatron has just loaded. It needs no other rank."""
    from megatron.core import dist_checkpointing

    if (run_config := folder / "run_config.yaml").is_file():
        import yaml

        # The base loader builds only strings, lists and dicts, whatever tags the file has.
        document = yaml.load(run_config.read_text(encoding="utf-8"), yaml.BaseLoader)
        path = _IN_RUN_CONFIG["dataloader_type"].split(".")
        if found := reduce(lambda part, name: part.get(name) or {}, path, document):
            return str(found)
    if dist_checkpointing.check_is_distributed_checkpoint(str(folder)):
        content = dist_checkpointing.load_common_state_dict(str(folder))
    elif file := min(folder.glob("mp_rank_*/model_optim_rng.pt"), default=None):
        content = torch.load(file, map_location="cpu", mmap=True)
    elif (folder / ".metadata").is_file():
        from torch.distributed.checkpoint.state_dict_loader import load

        content = {"args": None}
        load(content, checkpoint_id=folder, no_dist=True)
    else:
        return None
    return getattr(content.get("args"), "dataloader_type", None)


class Run:
    """A live view of `pretrain()`'s settings and counters."""

    def __init__(self) -> None:
        from megatron.training import get_args, global_vars

        self._args = get_args()
        # The arguments come first: 0.20 has a train state too, but does not restore it from a checkpoint.
        older = hasattr(self._args, "consumed_train_samples")
        self._config = None if older else global_vars.get_run_config()
        self.counters: Any = self._args if older else global_vars.get_train_state()
        """Has `consumed_train_samples`, `consumed_valid_samples` and, until training starts, the right `iteration`."""

    def __getitem__(self, name: str) -> Any:
        """The setting behind the argument of this name. None if this release has no such setting."""
        path = _IN_RUN_CONFIG[name].split(".") if name in _IN_RUN_CONFIG else [name]
        value = reduce(lambda owner, part: getattr(owner, part, None), path, self._config)
        return getattr(self._args, name, None) if value is None else value

    @property
    def micro_batches(self) -> int:
        """Micro-batches in the current step, which a batch-size schedule changes."""
        from megatron.core.num_microbatches_calculator import get_num_microbatches

        return int(get_num_microbatches())

    @property
    def on_middle_stage(self) -> bool:
        """Whether this rank is in neither the first nor the last pipeline stage."""
        from megatron.core import parallel_state

        stage = parallel_state.get_pipeline_model_parallel_rank()
        return bool(0 < stage < parallel_state.get_pipeline_model_parallel_world_size() - 1)

    @property
    def on_first_tensor_rank(self) -> bool:
        from megatron.core import parallel_state

        return bool(parallel_state.get_tensor_model_parallel_rank() == 0)

    @property
    def has_tensor_peers(self) -> bool:
        from megatron.core import parallel_state

        return bool(parallel_state.get_tensor_model_parallel_world_size() > 1)

    def reads_batches(self, vp_stage: int | None) -> bool:
        """Whether Megatron is sure to take batches on this rank, in this virtual stage."""
        from megatron.core import parallel_state

        ends = parallel_state.is_pipeline_first_stage, parallel_state.is_pipeline_last_stage
        return self.on_first_tensor_rank and any(is_end(vp_stage is None, vp_stage) for is_end in ends)

    @property
    def may_rerun(self) -> bool:
        """Whether the rerun state machine is on."""
        from megatron.core.rerun_state_machine import RerunMode, get_rerun_state_machine

        return bool(get_rerun_state_machine().get_mode() != RerunMode.DISABLED)

    @property
    def samples_before_phase(self) -> int:
        """Where Megatron last started its own data sets from their beginning (--phase-transition-iterations)."""
        begun = [each for each in self["phase_transition_iterations"] or () if each <= self.counters.iteration]
        return int(max(begun, default=0) * self["global_batch_size"])

    @property
    def wants_lists(self) -> bool:
        """Whether Megatron packs the samples itself, and so takes a micro-batch as a plain list."""
        varlen = self["use_varlen_dataset"] and not self["varlen_sbhd_validation"]
        return bool(varlen or self["sequence_packing_scheduler"])

    @property
    def evaluates_mean_of_means(self) -> bool:
        """Whether each micro-batch weighs alike in a validation loss, however many labels it has."""
        from megatron.core import package_info

        return bool(self["sft"]) and (package_info.MAJOR, package_info.MINOR) < (0, 20)

    def checkpoint_root(self, root: str, non_persistent: bool) -> Path:
        """The folder of the `iter_*` folders, given that of --save or --load."""
        if non_persistent:
            return Path(self["non_persistent_global_ckpt_dir"] or Path(root, "non_persistent"))
        return Path(root)

    def batch_form(self) -> BatchForm:
        """How `GPTDataset` would shape batches in this run."""
        from megatron.training import get_tokenizer

        tokenizer = get_tokenizer()
        pad, eod = _optional(tokenizer, "pad"), tokenizer.eod
        special = [
            value for key, value in (_optional(tokenizer, "special_tokens_dict") or {}).items() if key != "pad_token"
        ]
        ambiguous = pad in (special or [_optional(tokenizer, "eos"), eod]) and not self["allow_ambiguous_pad_tokens"]
        return BatchForm(
            sequence_length=self["seq_length"],
            eod=eod,
            pad=NO_PAD if pad is None or ambiguous else pad,
            eod_mask_loss=self["eod_mask_loss"],
            reset_position_ids=self["reset_position_ids"],
            reset_attention_mask=self["reset_attention_mask"],
            create_attention_mask=self["create_attention_mask_in_dataloader"],
            inter_document_masking=bool(self["dataloader_inter_document_masking"]),
        )


def _optional(tokenizer: Any, name: str) -> Any:
    """Megatron's tokenizers raise all sorts of errors for a token that they do not have."""
    try:
        return getattr(tokenizer, name)
    except Exception:
        return None
