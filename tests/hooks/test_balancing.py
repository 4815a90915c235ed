"""Under each hook, balanced steps move a real model as the mean over the step's labels does.

The oracle runs every row of a step alone, with no loader's batch and no framework.
"""

import os
import random
from itertools import islice
from unittest import mock

import datasets
import deepspeed
import pytest
import torch
import transformers
import trl
from accelerate import DeepSpeedPlugin
from deepspeed.pipe import PipelineModule

import samestep
from samestep import Balance, ConfigError, Loader, Pack, Topology
from samestep.transformers import Trainer, TrainerMixin
from tests.accelerate.test_accelerate import fresh
from tests.support.ranks import run_processes
from tests.support.tokenizers import words
from tests.transformers.conftest import fresh_accelerate  # noqa: F401
from tests.transformers.jobs import arguments, forget_accelerate
from tests.transformers.test_packed import model_of

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Its JIT build takes a minute.

MICRO, ACCUMULATION, STEP, STEPS, RATE, SEED = 3, 2, 12, 2, 0.01, 5
SECTIONS = {
    "flat": {"balance": {"layout": "flat"}},
    "padded": {"balance": True},
    "packed": {"balance": True, "pack": {"seq_length": 24, "method": "best_fit"}},
}


def chat_rows():
    """Rows of very different lengths, with prompts of any length. The longest have no label, and come alone."""
    draw, rows = random.Random(0), []
    for length in draw.choices([2, 3, 5, 9, 22], [3, 3, 3, 3, 2], k=128):
        prompt = length if length == 22 and draw.random() < 0.5 else draw.randrange(length)
        mask = [int(place >= prompt) for place in range(length)]
        rows.append({"input_ids": draw.choices(range(1, 40), k=length), "completion_mask": mask})
    return datasets.Dataset.from_list(rows)


def labelled_rows():
    pairs = [zip(row["input_ids"], row["completion_mask"], strict=True) for row in chat_rows()]
    labels = [[token if counted else -100 for token, counted in each] for each in pairs]
    return chat_rows().remove_columns("completion_mask").add_column("labels", labels)


def weights_of(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return torch.cat([each.detach().flatten() for each in model.parameters()])


def oracle(layout, step_sizes=(STEP,) * STEPS):
    """How far the weights move."""
    model, pack = model_of("llama"), SECTIONS[layout].get("pack")
    before, optimizer = weights_of(model), torch.optim.SGD(model.parameters(), RATE)
    samples = Loader(chat_rows(), 1, seed=SEED, pack=pack and Pack(**pack), topology=Topology.simulated(0, 1))
    rows, batches = chat_rows(), iter(samples.samples(0, STEP * STEPS))
    for size in step_sizes:
        total = count = 0
        for row in (rows[origin.row] for sample in islice(batches, size) for origin in sample.origins):
            ids, counted = torch.tensor(row["input_ids"]), torch.tensor(row["completion_mask"][1:]) == 1
            losses = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
            total, count = total + losses[counted].sum(), count + counted.sum()
        optimizer.zero_grad()
        (total / count).backward()
        optimizer.step()
    return before, weights_of(model)


def deepspeed_engine(section, stage=0, model=None):
    model = model or model_of("llama")
    config = {
        "train_micro_batch_size_per_gpu": MICRO,
        "gradient_accumulation_steps": ACCUMULATION,
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0,
        "samestep": {"seed": SEED, **section},
    }
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    return samestep.deepspeed.initialize(model=model, optimizer=optimizer, config=config, training_data=chat_rows())[
        ::2
    ]


def under_deepspeed(folder, layout, stage, weighs=True, **section):
    engine, loader = deepspeed_engine(SECTIONS[layout] | section, stage)
    for batch in islice(loader, STEPS * ACCUMULATION):
        engine.backward(engine(**batch).loss * (loader.loss_weight if weighs else 1))
        engine.step()
    return weights_of(engine.module)


def under_accelerate(folder, layout, stage, weighs=True, **options):
    settings = {"gradient_accumulation_steps": ACCUMULATION}
    if stage is not None:
        config = {"train_micro_batch_size_per_gpu": MICRO, "zero_optimization": {"stage": stage}, **settings}
        settings = {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=config | {"gradient_clipping": 0})}
    accelerator, model = fresh(**settings), model_of("llama")
    loader = Loader(chat_rows(), MICRO, seed=SEED, **SECTIONS[layout], **options)
    wrapped, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), RATE), loader)
    for batch in islice(loader, STEPS * ACCUMULATION):
        with accelerator.accumulate(wrapped):
            accelerator.backward(wrapped(**batch).loss * (loader.loss_weight if weighs else 1))
            optimizer.step()
            optimizer.zero_grad()
    return weights_of(model)


def trainer_of(folder, section, model=None, cls=Trainer, init=None, **options):
    forget_accelerate()
    model = model or model_of("llama")  # After the arguments of ZeRO-3, it would get other weights.
    sizes = {"per_device_train_batch_size": MICRO, "gradient_accumulation_steps": ACCUMULATION, "max_steps": STEPS}
    plain = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    args = arguments(folder, seed=SEED, use_cache=True, **sizes | plain | {"save_strategy": "no"} | options)
    return cls(model, args, train_dataset=chat_rows(), samestep=section, **init or {})


def under_trainer(folder, layout, stage, **init):
    sizes = dict.fromkeys(
        ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
    )
    config = None if stage is None else {"zero_optimization": {"stage": stage}, **sizes}
    trainer = trainer_of(folder, SECTIONS[layout], init=init, deepspeed=config)
    trainer.train()
    return weights_of(trainer.model)


def with_a_collator(folder, layout, stage):
    collator = transformers.DataCollatorForLanguageModeling(words(pad_token="_"), mlm=False)
    collator.tokenizer.pad_token_id = 0  # No row has it.
    return under_trainer(folder, layout, stage, data_collator=collator)


CASES = [
    *((under_deepspeed, layout, stage) for layout in SECTIONS for stage in (0, 3)),
    *((run, layout, None) for run in (under_accelerate, under_trainer) for layout in SECTIONS),
    (with_a_collator, "flat", None),
    (with_a_collator, "padded", None),
    (under_accelerate, "flat", 2),
    (under_trainer, "flat", 3),
]


def evaluations(folder):
    rows = chat_rows().select(range(23)).add_column("number", range(23))
    accelerator = fresh()
    loader = accelerator.prepare(Loader(rows, MICRO, shuffle=False, drop_last=False, balance=Balance("flat")))
    numbers = [number for batch in loader for number in accelerator.gather_for_metrics(batch["number"]).tolist()]
    predicted = trainer_of(folder, SECTIONS["flat"]).predict(rows).label_ids
    return numbers, (predicted != -100).sum(axis=1).tolist()


def scheduled(folder):
    return under_deepspeed(folder, "flat", 0, batch_size_schedule={"0": 6, "6": 18})


def refusals(folder):
    with pytest.raises(ConfigError, match=r"engine.backward\(loss \* loader.loss_weight\)"):
        under_deepspeed(folder, "packed", 0, weighs=False)
    with pytest.raises(ConfigError, match="PipelineModule"):
        deepspeed_engine(SECTIONS["packed"], model=PipelineModule([torch.nn.Linear(1, 1)] * 2, num_stages=1))
    with pytest.raises(ConfigError, match="average_tokens_across_devices=True"):
        trainer_of(folder, SECTIONS["flat"], average_tokens_across_devices=False).train()


def on_two_ranks(folder):
    deepspeed.init_distributed()
    results = {}
    for run, *case in [(evaluations,), (scheduled,), (refusals,), *CASES]:
        with mock.patch.dict(os.environ):
            results[run.__name__, *case] = run(folder, *case)
    return results


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return run_processes(2, on_two_ranks, tmp_path_factory.mktemp("balanced"))[0]


@pytest.fixture(scope="module")
def expected():
    rows = oracle("flat")
    return {"flat": rows, "padded": rows, "packed": oracle("packed")}


@pytest.mark.parametrize(("run", "layout", "stage"), CASES)
@pytest.mark.newest  # DeepSpeed 0.18 divides these gradients by the accumulation steps twice.
def test_the_gradient_is_that_of_the_mean_over_the_steps_labels(two_ranks, expected, run, layout, stage):
    before, after = expected[layout]
    assert (two_ranks[run.__name__, layout, stage] - after).norm() < 1e-3 * (after - before).norm()


def test_the_gradient_follows_a_schedule_of_batch_sizes(two_ranks):
    before, after = oracle("flat", (6, 18))
    assert (two_ranks["scheduled",] - after).norm() < 1e-3 * (after - before).norm()


def test_an_evaluation_gives_each_row_once_and_in_order(two_ranks):
    labels = [sum(mask) for mask in chat_rows()["completion_mask"][:23]]
    assert two_ranks["evaluations",] == (list(range(23)), labels)


def test_accelerate_refuses_a_loss_that_is_not_weighed_over_the_whole_step(tmp_path):
    with pytest.raises(ConfigError, match=r"accelerator.backward\(loss \* loader.loss_weight\)"):
        under_accelerate(tmp_path, "flat", None, weighs=False)
    with pytest.raises(ConfigError, match="grad_accum_steps=2"):
        under_accelerate(tmp_path, "flat", None, drop_last=False)
    under_accelerate(tmp_path, "flat", None, drop_last=False, grad_accum_steps=2)


def test_trainer_refuses_a_loss_that_is_a_mean_over_each_batch(tmp_path):
    class Means(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    class PassesOn(Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    classifier = transformers.LlamaForSequenceClassification(model_of("llama").config)
    sizes = {"vocab_size": 40, "d_model": 16, "decoder_layers": 1, "decoder_ffn_dim": 16}
    bart = transformers.BartForCausalLM(transformers.BartConfig(**sizes))
    for options in ({"cls": Means}, {"model": classifier}, {"model": bart}):
        with pytest.raises(ConfigError, match="compute_loss_func"):
            trainer_of(tmp_path, SECTIONS["padded"], **options).train()
    assert trainer_of(tmp_path, SECTIONS["padded"], cls=PassesOn).train().global_step == STEPS


def moved(folder, rows, section, model=None, **init):
    model = model or model_of("llama")
    before, trainer = weights_of(model), trainer_of(folder, section, model, init=init)
    trainer.train_dataset = rows
    trainer.train()
    return weights_of(model) - before


def test_trainer_counts_only_the_labels_that_gpt2_predicts(tmp_path):
    def gpt2():
        model = model_of("gpt2")
        for each in model.modules():
            if isinstance(each, torch.nn.Dropout):
                each.p = 0.0
        return model

    rows = chat_rows().remove_columns("completion_mask")
    flat, padded = (moved(tmp_path, rows, SECTIONS[layout], gpt2()) for layout in ("flat", "padded"))
    assert (flat - padded).norm() < 1e-3 * flat.norm()


def test_documents_that_a_collator_or_the_data_has_joined_stay_apart_in_the_padded_layout(tmp_path):
    ids = list(chat_rows()["input_ids"])
    pairs = [
        {"input_ids": a + b, "position_ids": [*range(len(a)), *range(len(b))]}
        for a, b in zip(ids[::2], ids[1::2], strict=True)
    ]
    joining = {"data_collator": transformers.DataCollatorWithFlattening()}
    for rows, init in ((datasets.Dataset.from_list(pairs), {}), (labelled_rows(), joining)):
        flat, padded = (moved(tmp_path, rows, SECTIONS[layout], **init) for layout in ("flat", "padded"))
        assert (flat - padded).norm() < 1e-3 * flat.norm()


def test_rows_need_no_collator_under_a_trainer_that_has_a_tokenizer(tmp_path):
    for rows in (labelled_rows(), chat_rows().remove_columns("completion_mask")):
        found = moved(tmp_path, rows, SECTIONS["padded"], processing_class=words(pad_token="_"))
        assert found.equal(moved(tmp_path, rows, SECTIONS["padded"]))


def test_trainer_refuses_batches_that_would_grow_or_lose_a_column(tmp_path):
    collator = transformers.DataCollatorForSeq2Seq(words(pad_token="_"), padding="max_length", max_length=64)
    with pytest.raises(ConfigError, match="padding=True"):
        moved(tmp_path, labelled_rows(), SECTIONS["padded"], data_collator=collator)
    rows = chat_rows().map(lambda row: {"inputs_embeds": [[0.0] * 16] * len(row["input_ids"])})
    with pytest.raises(ConfigError, match="'inputs_embeds' differ in shape"):
        moved(tmp_path, rows, SECTIONS["padded"])


def test_trainer_logs_the_gain_and_resumes_with_balance_switched(tmp_path, expected):
    first = trainer_of(tmp_path, SECTIONS["flat"], save_strategy="steps", save_steps=1, per_device_train_batch_size=6)
    first.train()
    assert (
        first.state.log_history[0]["samestep/padding"] == 0 < first.state.log_history[0]["samestep/unbalanced_padding"]
    )
    collator = transformers.DataCollatorForSeq2Seq(words(pad_token="_"))
    second = trainer_of(tmp_path, {}, init={"data_collator": collator}, per_device_train_batch_size=6)
    second.train(str(tmp_path / "checkpoint-1"))
    before, after = expected["flat"]
    assert (weights_of(second.model) - after).norm() < 1e-3 * (after - before).norm()


@pytest.mark.parametrize("layout", ["flat", "padded"])
def test_trls_trainer_keeps_the_gradient(tmp_path, expected, layout):
    class SFTTrainer(TrainerMixin, trl.SFTTrainer):
        pass

    plain = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "max_steps": STEPS}
    args = trl.SFTConfig(
        str(tmp_path),
        use_cpu=True,
        bf16=False,
        seed=SEED,
        dataset_kwargs={"skip_prepare_dataset": True},
        **plain | sizes,
    )
    model, options = model_of("llama"), {"processing_class": words(pad_token="_"), "samestep": SECTIONS[layout]}
    SFTTrainer(model, args, train_dataset=labelled_rows(), **options).train()
    before, after = expected[layout]
    assert (weights_of(model) - after).norm() < 1e-3 * (after - before).norm()


def with_flash(model):
    model.config._attn_implementation = "flash_attention_2"
    return model


def prepared(model, balance, **options):
    return fresh().prepare(model, Loader(chat_rows(), MICRO, grad_accum_steps=4, balance=balance, **options))[1]


def test_rows_are_joined_by_default_only_for_a_model_that_skips_the_attention_between_them():
    assert "position_ids" in next(iter(prepared(with_flash(model_of("llama")), True)))
    for model in (model_of("llama"), with_flash(model_of("bloom", "eager")), torch.nn.Embedding(40, 8)):
        assert "attention_mask" in next(iter(prepared(model, True)))


def test_the_flat_layout_is_refused_for_a_model_that_cannot_keep_rows_apart(tmp_path):
    with pytest.raises(ConfigError, match=r'BloomForCausalLM.*layout="padded"'):
        next(iter(prepared(model_of("bloom", "eager"), Balance("flat"))))
    with pytest.raises(ConfigError, match='layout="padded"'):
        trainer_of(tmp_path, SECTIONS["flat"], model_of("bloom", "eager")).train()


def test_a_script_that_hides_the_borders_of_a_flat_batch_is_refused():
    model = model_of("llama")
    batch = next(batches := iter(prepared(model, Balance("flat"))))
    ids = batch["input_ids"]
    for more in ({"position_ids": None}, {"attention_mask": torch.ones_like(ids)}, {"use_cache": True}):
        with pytest.raises(ConfigError, match=r"model\(\*\*batch\)"):
            model(**batch | more)
    with pytest.raises(ConfigError, match="position_ids"):
        model.forward(ids, labels=batch["labels"])  # As PEFT calls it, past the outer model's hooks.
    assert model(**batch).loss.requires_grad and model(ids[:, :2]).logits.requires_grad
    batches.close()


@pytest.mark.parametrize("model", [lambda: model_of("llama"), lambda: torch.nn.Embedding(40, 16)])
def test_the_hidden_size_is_the_models(model):
    def batches(hidden_size, model=None):
        loader = Loader(chat_rows(), MICRO, grad_accum_steps=4, balance=Balance("flat", hidden_size))
        return [batch["input_ids"].tolist() for batch in (fresh().prepare(model, loader)[1] if model else loader)]

    assert batches(None, model()) == batches(16) != batches(None) == batches(4096, model())
