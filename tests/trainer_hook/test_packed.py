"""A packed batch must give a real model the losses that its documents give alone."""

import datasets
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import samestep
from samestep.transformers import Trainer
from tests.test_tokenizing import words
from tests.trainer_hook.jobs import arguments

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

    kernels = (dense, varlen, None, None, None), (lambda **_: {}, None)
    monkeypatch.setattr("transformers.modeling_flash_attention_utils.lazy_import_flash_attention", lambda *_: kernels)
    model = model_of("llama")
    expected = alone(model)
    model.config._attn_implementation = "flash_attention_2"
    batches = list(trainer_of(tmp_path, model).get_train_dataloader())
    assert packed(model, batches) == pytest.approx(expected, rel=1e-4)
    bare = [{name: batch[name] for name in ("input_ids", "position_ids", "labels")} for batch in batches]
    assert packed(model, bare) != pytest.approx(expected, rel=1e-2)
    flat = [{name: values.view(1, -1) for name, values in batch.items()} for batch in bare]
    assert packed(model, flat) == pytest.approx(expected, rel=1e-4)


def test_a_collator_that_drops_the_borders_is_refused(tmp_path):
    made = trainer_of(tmp_path, model_of("gpt2"), {"data_collator": lambda samples: {"input_ids": None}})
    with pytest.raises(samestep.SamestepError, match="drops position_ids"):
        made.train()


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
