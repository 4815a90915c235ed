"""A packed batch must give a real model the losses that its documents give alone."""

import copy
from contextlib import nullcontext

import datasets
import deepspeed
import pytest
import torch
import transformers
import trl
from accelerate import Accelerator, ParallelismConfig
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import samestep
from samestep.hooks.borders import check_model
from samestep.transformers import Trainer, TrainerMixin
from tests.support.ranks import run_processes
from tests.support.tokenizers import words
from tests.transformers.jobs import arguments

# Each document starts with a token of its own, and fits a sample.
DOCUMENTS = [[first, *((first * 7 + i * i) % 40 for i in range(2 + first * 5 % 9))] for first in range(1, 13)]
PACK = {"seq_length": 16, "method": "best_fit"}


def model_of(kind, attention="sdpa"):
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    more = {"intermediate_size": 32, "num_key_value_heads": 2} if kind == "llama" else {}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, **more, initializer_range=0.5, bos_token_id=0, eos_token_id=0
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


@torch.no_grad()
def alone(model):
    return {ids[0]: model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item() for ids in DOCUMENTS}


@torch.no_grad()
def packed(model, batches, **more):
    """The mean loss of each document, found by its first token."""
    losses = {}
    for batch in batches:
        output = model(**batch, **more)
        labels = batch["labels"].roll(-1, 1).flatten()
        per_token = cross_entropy(output.logits.flatten(0, 1), labels, reduction="none")
        assert per_token.sum() / (labels != -100).sum() == pytest.approx(output.loss.item(), rel=1e-5)
        starts = batch["position_ids"].flatten() == 0
        for number, first in enumerate(batch["input_ids"].flatten()[starts].tolist(), 1):
            if (counted := (starts.cumsum(0) == number) & (labels != -100)).any():
                losses[first] = per_token[counted].mean().item()
    return losses


def trainer_of(folder, model, init=None, **options):
    rows = [{"input_ids": ids, "attention_mask": [1] * len(ids), "offsets": ids} for ids in DOCUMENTS]
    return Trainer(
        model=model,
        args=arguments(folder, max_steps=2, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        samestep={"pack": PACK, "drop_last": False},
        **init or {},
    )


@pytest.mark.parametrize(("kind", "attention"), [("gpt2", "sdpa"), ("llama", "sdpa"), ("llama", "eager")])
def test_attention_stays_within_documents_if_there_is_no_cache(kind, attention):
    model, rows = model_of(kind, attention), [{"input_ids": ids} for ids in DOCUMENTS]
    batches = list(samestep.Loader(rows, 2, pack=samestep.Pack(**PACK), drop_last=False))
    assert packed(model, batches, use_cache=False) == pytest.approx(alone(model), rel=1e-4)
    assert packed(model, batches, use_cache=True) != pytest.approx(alone(model), rel=1e-2)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("collator", ["default", "padding", "causal", "own"])
def test_no_trainer_setting_lets_attention_cross_borders(tmp_path, collator, use_cache):
    tokenizer, model = words(pad_token="_"), model_of("llama")
    init = {
        "default": {},
        "padding": {"processing_class": tokenizer},
        "causal": {"data_collator": transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)},
        "own": {"data_collator": lambda samples: tokenizer.pad(samples, return_tensors="pt")},
    }[collator]
    batches = trainer_of(tmp_path, model, init, use_cache=use_cache).get_train_dataloader()
    assert packed(model, batches) == pytest.approx(alone(model), rel=1e-4)


def test_flash_attention_is_told_the_borders_of_a_batch_of_several_samples(tmp_path, monkeypatch):
    """transformers' own flash path, with the GPU kernels replaced by their definition."""

    def dense(q, k, v, **_):
        return scaled_dot_product_attention(*(x.transpose(-2, -3) for x in (q, k, v)), is_causal=True).transpose(-2, -3)

    def varlen(q, k, v, cu_seqlens_q, **_):
        lengths = cu_seqlens_q.diff().tolist()
        return torch.cat([dense(*parts) for parts in zip(*(x.split(lengths) for x in (q, k, v)), strict=True)])

    def options(**_):
        return {}

    is_oldest = transformers.__version__.startswith("5.17.")
    kernels = (dense, varlen, None, None, None), options if is_oldest else (options, None)
    monkeypatch.setattr("transformers.modeling_flash_attention_utils.lazy_import_flash_attention", lambda *_: kernels)
    model = model_of("llama")
    expected = alone(model)
    model.config._attn_implementation = "flash_attention_2"
    batches = list(trainer_of(tmp_path, model).get_train_dataloader())
    assert packed(model, batches) == pytest.approx(expected, rel=1e-4)
    bare = [{name: batch[name] for name in ("input_ids", "position_ids", "labels")} for batch in batches]
    assert packed(model, bare) != pytest.approx(expected, rel=1e-2)
    hooked, loader = Accelerator(cpu=True).prepare(copy.deepcopy(model), packed_loader())
    assert packed(hooked, loader) == pytest.approx(expected, rel=1e-4)
    flat = [{name: values.view(1, -1) for name, values in batch.items()} for batch in bare]
    assert packed(model, flat) == pytest.approx(expected, rel=1e-4)


def drops(samples):
    return {name: torch.stack([each[name] for each in samples]) for name in ("input_ids", "labels")}


def rebuilds(samples):
    return drops(samples) | {"position_ids": torch.arange(16).expand(len(samples), -1)}


@pytest.mark.parametrize(("collator", "cause"), [(drops, "drops position_ids"), (rebuilds, "replaces position_ids")])
def test_a_collator_that_loses_the_borders_is_refused(tmp_path, collator, cause):
    with pytest.raises(samestep.ConfigError, match=cause):
        trainer_of(tmp_path, model_of("gpt2"), {"data_collator": collator}).train()
    with pytest.raises(samestep.ConfigError, match=cause):
        packed(*Accelerator(cpu=True).prepare(model_of("gpt2"), packed_loader(collate_fn=collator)))
    assert list(packed_loader(require_borders=False, collate_fn=collator))


def test_a_plain_loaders_collator_may_drop_the_borders_but_not_add_a_padding_mask():
    assert list(packed_loader(collate_fn=drops))
    with pytest.raises(samestep.ConfigError, match="adds an attention_mask"):
        list(packed_loader(collate_fn=transformers.DataCollatorWithPadding(words(pad_token="?"))))


def packed_loader(require_borders=True, **options):
    pack = samestep.Pack(**PACK, require_borders=require_borders)
    return samestep.Loader([{"input_ids": ids} for ids in DOCUMENTS], 2, pack=pack, drop_last=False, **options)


@pytest.mark.parametrize("options", [{}, {"padding_free": True}, {"padding_free": True, "pad_to_multiple_of": 24}])
def test_trls_collator_keeps_the_borders(tmp_path, options):
    class Mine(TrainerMixin, trl.SFTTrainer):
        pass

    expected, rows = alone(model_of("llama")), datasets.Dataset.from_dict({"input_ids": DOCUMENTS})
    args = trl.SFTConfig(str(tmp_path), use_cpu=True, bf16=False, max_length=None, max_steps=1, **options)
    section = {"pack": PACK, "drop_last": False}
    made = Mine(model_of("llama"), args, train_dataset=rows, processing_class=words(pad_token="?"), samestep=section)
    assert packed(model_of("llama"), made.get_train_dataloader(), use_cache=False) == pytest.approx(expected, rel=1e-4)
    assert made.train().training_loss > 0


def losses_under_deepspeed():
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Its JIT build takes a minute.
    config = {"train_batch_size": 2, "samestep": {"pack": PACK, "drop_last": False}}
    rows = [{"input_ids": ids} for ids in DOCUMENTS]
    engine, _, loader, _ = samestep.deepspeed.initialize(model=model_of("llama"), training_data=rows, config=config)
    return packed(engine, loader)


def test_under_accelerate_and_deepspeed_a_plain_call_of_the_model_keeps_the_borders():
    expected = pytest.approx(alone(model_of("llama")), rel=1e-4)
    assert packed(*Accelerator(cpu=True).prepare(model_of("llama"), packed_loader())) == expected
    assert run_processes(1, losses_under_deepspeed) == [expected]


@pytest.mark.parametrize("kind", ["mamba", "bloom", "openai-gpt"])
def test_a_model_that_cannot_keep_the_borders_is_refused_unless_they_are_not_required(tmp_path, kind):
    model = model_of(kind, "eager")
    with pytest.raises(samestep.ConfigError, match="attend to each other"):
        trainer_of(tmp_path, model).train()
    with pytest.raises(samestep.ConfigError, match="attend to each other"):
        packed(*Accelerator(cpu=True).prepare(model, packed_loader()))
    made = Trainer(model_of(kind, "eager"), arguments(tmp_path, max_steps=1), train_dataset=packed_loader(False))
    assert made.train().training_loss > 0


@pytest.mark.parametrize("task", ["CausalLM", pytest.param("MaskedLM", marks=pytest.mark.newest)])
def test_the_models_that_are_refused_are_those_whose_documents_see_each_other(task):
    kinds = {
        "CausalLM": ["mistral", "qwen3", "gemma2", "gpt_neox", "opt", "phi3", "mpt", "minimax", "qwen3_next", "xlm"],
        "MaskedLM": ["bert", "roberta", "albert", "distilbert", "modernbert", "deberta-v2"],
    }
    sizes = {"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "head_dim": 16}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 16, "moe_intermediate_size": 4, "initializer_range": 0.3}
    for kind in kinds[task]:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **sizes, pad_token_id=0, bos_token_id=0, eos_token_id=0)
        model = getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()
        options = {"position_ids": torch.arange(4).repeat(1, 2), "use_cache": False}
        with torch.no_grad():
            first, second = (model(torch.tensor([[n, n, 3, 4, 5, 6, 7, 8]]), **options).logits[0, 4:] for n in (1, 2))
        with nullcontext() if first.allclose(second, atol=1e-4) else pytest.raises(samestep.ConfigError):
            check_model(model)


def test_context_parallelism_and_flash_attention_under_data_parallel_are_refused(tmp_path):
    made = trainer_of(tmp_path, model_of("llama"))
    made.model.config._attn_implementation, made.args._n_gpu = "flash_attention_2", 2
    with pytest.raises(samestep.ConfigError, match="DataParallel"):
        made.get_train_dataloader()
    # Accelerate accepts a mesh only on accelerators, so it is added to a CPU job afterwards.
    made.accelerator.state.parallelism_config = ParallelismConfig(cp_size=2)
    with pytest.raises(samestep.ConfigError, match="cp_size"):
        made.train()
    with pytest.raises(samestep.ConfigError, match="cp_size"):
        made.accelerator.prepare(packed_loader())


@pytest.mark.parametrize("raw", [True, False])
def test_evaluation_data_is_tokenized_if_it_is_text_and_packed(tmp_path, raw):
    words().save_pretrained(tmp_path)
    texts, ids = ["a b", "c c a", "b"], [[1, 2, 4], [3, 3, 1, 4], [2, 4]]
    data = datasets.Dataset.from_dict({"text": texts} if raw else {"input_ids": ids})
    model = model_of("gpt2")
    made = Trainer(model, arguments(tmp_path), samestep={"tokenizer": str(tmp_path), "pack": {"seq_length": 16}})
    with torch.no_grad():
        total = sum(model(each := torch.tensor([row]), labels=each).loss.item() * (len(row) - 1) for row in ids)
    assert made.evaluate(data)["eval_loss"] == pytest.approx(total / 6, rel=1e-4)
