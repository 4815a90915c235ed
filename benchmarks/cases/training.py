"""Real training steps of a small Llama on two ranks, with samestep's balancing and with the other ways to save time."""

import tempfile
import time
from functools import partial

import datasets
import deepspeed
import numpy as np
import torch
import torch.distributed as dist
import transformers
import trl
from torch.nn.functional import scaled_dot_product_attention
from transformers.masking_utils import flash_attention_mask
from transformers.trainer_pt_utils import get_length_grouped_indices

import samestep.deepspeed
import samestep.transformers
from benchmarks import lengths
from benchmarks.ranks import on_ranks
from benchmarks.setting import MICRO_BATCH, SMALL, TOKENIZER
from benchmarks.timing import Case

RANKS, VOCABULARY = 2, 256
CHAT_WIDTH, CHAT_ACCUMULATION, CHAT_STEPS = 256, 2, 1 if SMALL else 6
CODE_SCALE = 32
"""Files, samples and the model's width are all this many times smaller than in a run at 128K with a width of 4,096."""
CODE_WIDTH, CODE_LENGTH = 4096 // CODE_SCALE, 2**17 // CODE_SCALE
CODE_ACCUMULATION, CODE_STEPS = 8, 1 if SMALL else 4
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first.

prepare = lengths.code


def _per_document(module, query, key, value, attention_mask, position_ids, **_):
    """What flash attention computes: each document alone, and nothing for padding."""
    rows = []
    for number, inputs in enumerate(zip(query, key, value, strict=True)):
        real = query.shape[2] if attention_mask is None else int(attention_mask[number].sum())
        starts = (position_ids[number % len(position_ids), :real] == 0).nonzero().flatten()
        sizes = torch.cat([starts, starts.new_tensor([real, query.shape[2]])]).diff().tolist()
        *documents, padding = zip(*(each[None].split(sizes, dim=2) for each in inputs), strict=True)
        outputs = [scaled_dot_product_attention(*document, is_causal=True) for document in documents]
        rows.append(torch.cat([*outputs, padding[0]], dim=2))
    return torch.cat(rows).transpose(1, 2), None


transformers.AttentionInterface.register("per_document", _per_document)
transformers.AttentionMaskInterface.register("per_document", flash_attention_mask)


def _llama(width):
    torch.manual_seed(0)
    shape = {"hidden_size": width, "intermediate_size": width * 8 // 3 // 8 * 8, "num_attention_heads": width // 64}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, use_cache=False, **shape)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="per_document")


def _now():
    return np.array([time.perf_counter(), time.thread_time()])


class _Laps(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        dist.barrier()
        self.times = [_now()]

    def on_step_end(self, *_, **__):
        self.times.append(_now())


class _ByLength(transformers.Trainer):
    """`group_by_length` sorts 50 steps at a time, but fewer in a data set this small. Here it sorts all of them."""

    def _get_train_sampler(self, train_dataset=None):
        widths = list(map(len, self.train_dataset["input_ids"]))
        return get_length_grouped_indices(widths, MICRO_BATCH * CHAT_ACCUMULATION, 50, torch.Generator().manual_seed(0))


def _collate(rows):
    columns = {name: [torch.tensor(row[name]) for row in rows] for name in ("input_ids", "labels")}
    columns["attention_mask"] = list(map(torch.ones_like, columns["input_ids"]))
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    return {name: pad(each, padding_value=-100 * (name == "labels")) for name, each in columns.items()}


def _train_on_chat(trainer_class, options, init):
    """One epoch. Every contender trains on the same rows."""
    widths = lengths.chat(RANKS * MICRO_BATCH * CHAT_ACCUMULATION * CHAT_STEPS)
    rows = datasets.Dataset.from_list(
        [row | {"labels": row["input_ids"]} for row in lengths.rows_of(widths, VOCABULARY)]
    )
    is_trls, laps = trainer_class is trl.SFTTrainer, _Laps()
    shared = {"per_device_train_batch_size": MICRO_BATCH, "gradient_accumulation_steps": CHAT_ACCUMULATION}
    shared |= {"num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    if is_trls:
        shared |= {"bf16": False, "gradient_checkpointing": False, "loss_type": "nll", "max_length": None}
        init = {"processing_class": transformers.AutoTokenizer.from_pretrained(TOKENIZER, pad_token="!")}
    with tempfile.TemporaryDirectory() as folder:
        arguments = (trl.SFTConfig if is_trls else transformers.TrainingArguments)(folder, **shared | options)
        trainer_class(_llama(CHAT_WIDTH), arguments, train_dataset=rows, callbacks=[laps], **init).train()
    return np.diff(laps.times, axis=0), int(widths.sum())


def _trainer(trainer_class=transformers.Trainer, options=None, runs=2, **init):
    def measure():
        laps, tokens = zip(*on_ranks(RANKS, partial(_train_on_chat, trainer_class, options or {}, init)), strict=True)
        wall, busy = laps[0][:, 0].sum(), np.max(laps, axis=0)[:, 1].sum()
        return {"real_tokens": tokens[0], "seconds": wall, "slowest_cpu_seconds": busy}

    return Case(measure, runs)


def _engine(balance):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": CODE_ACCUMULATION,
        "optimizer": {"type": "Adam", "params": {"lr": 1e-4, "torch_adam": True}},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 2**20},
        "samestep": {"pack": {"seq_length": CODE_LENGTH}, "balance": balance},
    }
    rows = lengths.rows_of(lengths.code() // CODE_SCALE + 1, VOCABULARY)
    return samestep.deepspeed.initialize(model=_llama(CODE_WIDTH), config=config, training_data=rows)[::2]


def _train_on_code():
    """For each run, plain or balanced, and micro-step: its seconds, its CPU seconds and its modelled cost."""
    engines, found = [_engine(balance) for balance in (False, True)], []
    for _ in range(2):
        for engine, loader in engines:
            loader.seek(0)
            batches = iter(loader)
            for _ in range(CODE_STEPS * CODE_ACCUMULATION):
                started, batch = _now(), next(batches)
                engine.backward(engine(**batch).loss * loader.loss_weight)
                engine.step()
                cost = 6 * CODE_WIDTH * CODE_LENGTH + int((2 * batch["position_ids"] + 1).sum())
                dist.barrier()  # ZeRO-3 has just waited for both ranks. This only aligns their clocks.
                found.append([*(_now() - started), cost])
    return np.reshape(found, (2, 2, -1, 3))


def _zero_3():
    # Each micro-step counts with the quicker of its two runs, and with its slowest rank.
    found = np.min(on_ranks(RANKS, _train_on_code), axis=1)
    plain, balanced = found.max(axis=0).sum(axis=1)
    gain, cpu_gain, predicted = plain / balanced
    line = np.polynomial.Polynomial.fit(found[:, 0, :, 2].ravel(), found[:, 0, :, 1].ravel(), 1)
    fitted = np.divide(*line(found[..., 2].max(axis=0)).sum(axis=1))
    figures = {"plain_seconds": plain[0], "seconds": balanced[0], "gain": gain, "cpu_gain": cpu_gain}
    return figures | {"predicted_gain": predicted, "fitted_gain": fitted, "gap_points": 100 * abs(gain - predicted)}


CASES = {
    "samestep": _trainer(samestep.transformers.Trainer, samestep={"balance": {"layout": "flat"}}),
    "samestep_padded": _trainer(samestep.transformers.Trainer, runs=1, samestep={"balance": {"layout": "padded"}}),
    "stock": _trainer(runs=1, data_collator=_collate),
    "group_by_length": _trainer(_ByLength, data_collator=_collate),
    "batch_rebalance": _trainer(options={"train_sampling_strategy": "batch_rebalance"}, data_collator=_collate),
    "padding_free": _trainer(trl.SFTTrainer, {"padding_free": True}),
    "packing": _trainer(
        trl.SFTTrainer, {"packing": True, "max_length": lengths.LONGEST_CHAT, "per_device_train_batch_size": 1}
    ),
    "zero_3": Case(_zero_3, runs=1),
}
