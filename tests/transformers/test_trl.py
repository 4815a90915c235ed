"""TRL's own trainers under the mixin."""

import gc
from itertools import islice

import datasets
import pytest
import trl
from torch.utils.data import DataLoader
from transformers import AutoTokenizer
from trl.trainer.utils import RepeatSampler

import samestep
from samestep.transformers import TrainerMixin
from tests.support.chat import assistant, conversations, tiny_model, trl_templates, user, write_jsonl
from tests.support.ranks import run_processes
from tests.support.tokenizers import words
from tests.transformers.jobs import forget_accelerate, steps_of

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing` is deprecated")

ROWS = conversations(12)
WORDS = [f"w{number}" for number in range(14)]


class SFT(TrainerMixin, trl.SFTTrainer):
    pass


class DPO(TrainerMixin, trl.DPOTrainer):
    def training_step(self, model, inputs, *args):
        self.seen.append(inputs["input_ids"][: len(inputs["input_ids"]) // 2, 0].tolist())
        return super().training_step(model, inputs, *args)


class GRPO(TrainerMixin, trl.GRPOTrainer):
    pass


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """The folder of a tokenizer with SmolLM2's template and few words, since logits take most of a test's time."""
    made = words(["why", "because", "Question", "Answer", *map(str, range(12))], eos_token="<|im_end|>")
    made.add_special_tokens({"bos_token": "<|im_start|>", "pad_token": "<|im_end|>"})
    made.chat_template = trl_templates()["smollm2"]
    made.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return str(folder)


def options(folder, **more):
    gc.freeze()
    forget_accelerate()
    usual = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "logging_steps": 1, "gradient_checkpointing": False}
    return {"output_dir": str(folder), "save_strategy": "no", **usual, **more}


def first_step(cls, folder, tokenizer, data, section=None, **more):
    """The loss and the gradient's norm of a step that holds all rows."""
    args = trl.SFTConfig(**options(folder, max_steps=1, **more))
    section = {"samestep": section} if section else {}
    made = cls(tiny_model(20), args, None, data, processing_class=AutoTokenizer.from_pretrained(tokenizer), **section)
    made.train()
    return [made.state.log_history[0][name] for name in ("loss", "grad_norm")]


@pytest.mark.newest  # transformers 5.17, the oracle, finds the edges of an answer in another way.
def test_sft_on_our_chat_data_has_trls_assistant_only_loss(tmp_path, tokenizer):
    table, entry = datasets.Dataset.from_list(ROWS), write_jsonl(tmp_path / "chat.jsonl", ROWS)
    sizes = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2}
    expected = pytest.approx(
        first_step(trl.SFTTrainer, tmp_path, tokenizer, table, assistant_only_loss=True, **sizes), rel=1e-4
    )
    config, pack = {"data": {"chat": entry}, "tokenizer": tokenizer}, {"pack": {"seq_length": 128}}
    samples = sum(1 for _ in samestep.Loader(samestep.tokenize(ROWS, tokenizer), 1, pack=samestep.Pack(128), seed=42))
    packed = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": samples}
    for data, section, more in [
        (None, config, sizes),
        (None, config | {"balance": {"layout": "flat"}}, sizes | {"assistant_only_loss": True}),
        (None, config | pack | {"balance": True}, packed | {"packing": True}),
        (table, {"tokenizer": tokenizer} | pack, packed | {"padding_free": True, "max_length": None}),
        (samestep.tokenize(ROWS, tokenizer), None, sizes),
    ]:
        assert first_step(SFT, tmp_path, tokenizer, data, section, **more) == expected, section


@pytest.mark.newest  # transformers 5.17, the oracle, finds the edges of an answer in another way.
def test_sft_evaluates_on_the_same_labels(tmp_path, tokenizer):
    def loss(cls, **more):
        args = trl.SFTConfig(**options(tmp_path, assistant_only_loss=True, per_device_eval_batch_size=4))
        table = datasets.Dataset.from_list(ROWS[:4])
        return cls(
            tiny_model(20), args, None, table, table, AutoTokenizer.from_pretrained(tokenizer), **more
        ).evaluate()["eval_loss"]

    assert loss(SFT, samestep={"tokenizer": tokenizer}) == pytest.approx(loss(trl.SFTTrainer), rel=1e-4)


def test_assistant_only_loss_needs_no_template_that_trl_knows(tmp_path, tokenizer):
    own, table = AutoTokenizer.from_pretrained(tokenizer), datasets.Dataset.from_list(ROWS)
    own.chat_template += "{# Changed. #}"
    own.save_pretrained(changed := str(tmp_path / "changed"))
    found = first_step(SFT, tmp_path, changed, table, {"tokenizer": changed}, assistant_only_loss=True)
    assert found == first_step(SFT, tmp_path, tokenizer, table, {"tokenizer": tokenizer})


def sft_epochs(folder, config, accumulation, resume=None):
    """The samples and the learning rate of each step."""

    class Watched(SFT):
        def training_step(self, model, inputs, *args):
            seen.append(inputs["input_ids"].reshape(-1, 96).tolist())
            return super().training_step(model, inputs, *args)

    seen, args = [], trl.SFTConfig(**sizes_of(folder, accumulation, 1) | {"max_steps": -1, "num_train_epochs": 3})
    made = Watched(
        tiny_model(20), args, processing_class=AutoTokenizer.from_pretrained(config["tokenizer"]), samestep=config
    )
    made.train(resume_from_checkpoint=resume)
    return steps_of(seen, accumulation), [each["learning_rate"] for each in made.state.log_history if "loss" in each]


def test_sft_trains_for_its_epochs_on_two_ranks_and_resumes_on_one(tmp_path, tokenizer):
    data = {"chat": write_jsonl(tmp_path / "chat.jsonl", ROWS)}
    config = {"data": data, "tokenizer": tokenizer, "pack": {"seq_length": 96}}
    steps, rates = run_processes(2, sft_epochs, tmp_path / "a", config, 1)[0]
    rows = datasets.load_dataset("json", data_files=data["chat"]["data_files"], split="train", streaming=True)
    loader = samestep.Loader(samestep.tokenize(rows, tokenizer), 1, pack=samestep.Pack(96), seed=42)
    passes = [batch["input_ids"][0].tolist() for _ in range(3) for batch in loader]
    assert [sample for step in steps for sample in step][: len(passes)] == passes
    assert len(steps) == -(-len(passes) // 2)
    assert sft_epochs(tmp_path / "b", config, 2, str(tmp_path / "a/checkpoint-2")) == (steps[2:], rates)


def test_what_would_have_no_effect_or_the_wrong_one_is_refused(tmp_path, tokenizer):
    table = datasets.Dataset.from_list([{"prompt": [user("Hi")], "completion": [assistant("Hello.")]}])
    for more in {"packing": True}, {"chat_template_path": "my.jinja"}, {"completion_only_loss": False}:
        with pytest.raises(samestep.ConfigError, match=f"{next(iter(more))} would have no effect"):
            first_step(SFT, tmp_path, tokenizer, table, {"tokenizer": tokenizer}, **more)
    with pytest.raises(samestep.ConfigError, match="Remove 'tokenizer'"):
        DPO(tiny_model(20), train_dataset=table, samestep={"tokenizer": tokenizer})
    with pytest.raises(samestep.ConfigError, match="without streaming"):
        GRPO(tiny_model(20), len, trl.GRPOConfig(**options(tmp_path)), table.to_iterable_dataset())


def dpo_steps(folder, accumulation, resume):
    args = trl.DPOConfig(**sizes_of(folder, accumulation, 2))
    rows = datasets.Dataset.from_list([{"prompt": f"{word} ", "chosen": "w1", "rejected": "w2"} for word in WORDS])
    made = DPO(tiny_model(20), tiny_model(20), args, train_dataset=rows, processing_class=words(WORDS, pad_token="?"))
    made.seen = []
    made.train(resume_from_checkpoint=resume)
    return steps_of(made.seen, accumulation)


def grpo_steps(folder, accumulation, resume, cls=GRPO):
    """The prompts of each generation, which lasts for two steps."""
    seen = []

    def reward(prompts, **_):
        seen.append(prompts)
        return [float(number) for number in range(len(prompts))]

    more = {"num_generations": 2, "num_iterations": 2, "max_completion_length": 2, "max_steps": 10}
    args = trl.GRPOConfig(**sizes_of(folder, accumulation, 4) | more)
    rows = datasets.Dataset.from_dict({"prompt": WORDS})
    made = cls(tiny_model(20), reward, args, rows, processing_class=words(WORDS, pad_token="?"))
    made.train(resume_from_checkpoint=resume)
    return steps_of(seen, 1)


def sizes_of(folder, accumulation, batch_size):
    sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    return options(folder, max_steps=6, save_strategy="steps", save_steps=1, **sizes)


def unbroken(folder):
    return dpo_steps(folder / "dpo", 1, None), grpo_steps(folder / "grpo", 1, None)


def test_dpo_and_grpo_go_on_with_the_same_prompts_on_another_rank_count(tmp_path):
    dpo, grpo = run_processes(2, unbroken, tmp_path)[0]
    assert len(dpo) == 6 and dpo_steps(tmp_path / "next", 2, str(tmp_path / "dpo/checkpoint-2")) == dpo[2:]
    assert len(grpo) == 5 and grpo == grpo_steps(tmp_path / "stock", 2, None, trl.GRPOTrainer)
    for step in 2, 6, 7:  # In the first pass, at its end, and within a generation of the second.
        assert grpo_steps(tmp_path / "next", 2, str(tmp_path / f"grpo/checkpoint-{step}")) == grpo[step // 2 :]


@pytest.mark.parametrize("taken", [2, 6, 8])
def test_a_state_from_before_the_sampler_had_an_adapter_goes_on_only_in_the_same_order(taken):
    class Unknown(RepeatSampler):
        def __iter__(self):
            return super().__iter__()

    def loader(cls, seed=1):
        sampler = cls(range(7), mini_repeat_count=2, batch_size=2, repeat_count=2, seed=seed)
        return samestep.prepare(DataLoader(range(7), 4, sampler=sampler, collate_fn=list), repeat=True)

    before, now, other = loader(Unknown), loader(RepeatSampler), loader(RepeatSampler, seed=2)
    batches = iter(before)
    list(islice(batches, taken))
    now.load_state_dict(before.state_dict())
    other.load_state_dict(before.state_dict())
    assert list(islice(now, 9)) == list(islice(batches, 9))
    with pytest.raises(samestep.StateError, match="does not yield the indices"):
        next(iter(other))


def test_sft_logs_the_losses_of_each_source_though_its_fused_head_gives_no_logits(tmp_path, tokenizer):
    entries = {name: write_jsonl(tmp_path / f"{name}.jsonl", rows) for name, rows in {"a": ROWS, "b": ROWS[:5]}.items()}
    data = {name: entry | {"validation": entry["data_files"]} for name, entry in entries.items()}
    sizes = {"per_device_train_batch_size": 17, "per_device_eval_batch_size": 2, "max_steps": 1}
    args = trl.SFTConfig(**options(tmp_path, eval_on_start=True, **sizes))
    section = {"data": {"a": data["a"] | {"weight": 12}, "b": data["b"] | {"weight": 5}}, "tokenizer": tokenizer}
    made = SFT(tiny_model(20), args, processing_class=AutoTokenizer.from_pretrained(tokenizer), samestep=section)
    made.train()
    # The one step holds every row once, and so does the validation data.
    validated, trained = made.state.log_history[:2]
    assert [validated[f"eval{name}_loss"] for name in ("", "_a", "_b")] == pytest.approx(
        [trained[name] for name in ("loss", "samestep/a/loss", "samestep/b/loss")]
    )
    assert trained["samestep/a/loss"] != trained["samestep/b/loss"]
