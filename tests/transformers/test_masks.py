"""A loss mask reaches the labels. Prompts have the tokens 1 to 9 and answers 10 to 39."""

import json
import os
import random
from functools import partial
from itertools import islice
from pathlib import Path

import datasets
import deepspeed
import pyarrow as pa
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import samestep
from samestep import ConfigError, DataError, Loader, Pack
from samestep.transformers import Trainer
from tests.support.chat import documents_of, is_trls, tiny_model, write_chat
from tests.support.ranks import run_processes
from tests.support.tokenizers import words
from tests.transformers.jobs import arguments
from tests.transformers.test_packed import model_of

MASKS = ["completion_mask", "assistant_masks", "loss_mask"]


def chats(mask="completion_mask", *, length=None, labels=False, kind=int):
    draw, rows = random.Random(0), []
    for _ in range(12):
        turns = [0, 1, *draw.choices([0, 1], k=length - 2 if length else draw.randrange(9))]
        ids = [draw.randrange(10, 40) if turn else draw.randrange(1, 10) for turn in turns]
        rows.append({"input_ids": ids, mask: list(map(kind, turns))} | ({"labels": ids} if labels else {}))
    return rows


def assert_only_answers_count(batches):
    assert batches
    for batch in batches:
        for number, ids in enumerate(batch["input_ids"]):
            counted = ids >= 10
            if "position_ids" in batch:
                counted &= batch["position_ids"][number] > 0
            assert batch["labels"][number].tolist() == torch.where(counted, ids, -100).tolist()


@pytest.mark.parametrize("pack", [None, Pack(7), Pack(16, method="best_fit")])
@pytest.mark.parametrize(("mask", "kind"), list(zip(MASKS, [int, bool, float], strict=True)), ids=MASKS)
def test_a_loader_applies_the_mask(mask, kind, pack):
    for length, labels in (None, False), (None, True), (6, False), (6, True):
        rows = chats(mask, length=length, labels=labels, kind=kind)
        for data in rows, pa.Table.from_pylist(rows), datasets.Dataset.from_list(rows).to_iterable_dataset(2):
            assert_only_answers_count(list(Loader(data, 3, pack=pack, drop_last=False)))


def test_in_a_mix_each_source_keeps_its_own_mask_or_none():
    plain = [{"input_ids": list(range(10, 17))}]
    data = samestep.mix({"a": (chats(), 1), "b": (plain, 1), "c": (chats("loss_mask", kind=float, labels=True), 1)})
    assert_only_answers_count(list(islice(Loader(data, 2, pack=Pack(9), repeat=True, shuffle_buffer=6), 40)))


@pytest.mark.parametrize("pack", [None, Pack(4)])
@pytest.mark.parametrize("mask", [[1], 1, ["a", "b"]])
def test_a_mask_that_does_not_fit_the_tokens_is_an_error(mask, pack):
    with pytest.raises(DataError, match="mask"):
        list(Loader([{"input_ids": [1, 2], "loss_mask": mask}], 1, pack=pack, drop_last=False))


def test_a_collate_fn_that_shifts_the_labels_must_apply_the_mask_itself():
    def shifts(rows, masks=False):
        ids, mask = (torch.tensor([row[name] for row in rows]) for name in ("input_ids", "completion_mask"))
        return {"input_ids": ids[:, :-1], "labels": (ids.masked_fill(mask == 0, -100) if masks else ids)[:, 1:]}

    rows = chats(length=8)
    with pytest.raises(ConfigError, match="loss masks allow"):
        list(Loader(rows, 12, collate_fn=shifts))
    (batch,) = Loader(rows, 12, shuffle=False, collate_fn=lambda rows: shifts(rows, masks=True))
    assert batch["labels"].equal(shifts(rows, masks=True)["labels"])


def test_prepare_leaves_a_dataloaders_batches_as_they_are():
    stream = datasets.Dataset.from_list(chats(length=4)).with_format("torch").to_iterable_dataset().with_format("torch")
    assert next(iter(samestep.prepare(DataLoader(stream, 2)))).keys() == {"input_ids", "completion_mask"}


COLLATORS = {
    "default": lambda: None,
    "causal": lambda: transformers.DataCollatorForLanguageModeling(words(pad_token="?"), mlm=False),
    "left": lambda: transformers.DataCollatorForLanguageModeling(words(pad_token="?", padding_side="left"), mlm=False),
    "padding": lambda: transformers.DataCollatorWithPadding(words(pad_token="?")),
    "flattening": transformers.DataCollatorWithFlattening,
}


def trained_on(folder, data, collator="default", section=None, resume=None, **options):
    model, batches = model_of("llama"), []
    model.register_forward_pre_hook(lambda _, args, batch: batches.append(batch), with_kwargs=True)
    args = arguments(folder, **{"max_steps": 2, "save_strategy": "no"} | options)
    made = Trainer(model, args, COLLATORS[collator](), data, samestep=section)
    made.train(resume_from_checkpoint=resume)
    made.evaluate(data)
    return batches


@pytest.mark.parametrize("collator", COLLATORS)
def test_trainer_trains_and_evaluates_on_the_answers_alone(tmp_path, collator):
    rows = chats(length=6, labels=True) if collator == "default" else chats()
    table = datasets.Dataset.from_list(rows)
    for data in rows, table, table.to_iterable_dataset(2):
        assert_only_answers_count(trained_on(tmp_path, data, collator))
    assert_only_answers_count(trained_on(tmp_path, table, collator, {"pack": {"seq_length": 8}}))
    assert_only_answers_count(trained_on(tmp_path, table, collator, train_sampling_strategy="group_by_length"))


@pytest.mark.parametrize("form", [None, "torch"])
def test_a_mask_that_the_tables_format_hides_counts_as_it_does_in_trl(tmp_path, form):
    table = datasets.Dataset.from_list(chats(length=6, labels=True)).with_format(form, ["input_ids", "labels"])
    for options in {}, {"remove_unused_columns": False}, {"section": {"pack": {"seq_length": 8}}}:
        batches = trained_on(tmp_path, table, **options)
        assert_only_answers_count(batches)
        assert "completion_mask" not in batches[0]


@pytest.mark.parametrize("kind", ["packed", "table"])
def test_a_state_saved_while_masks_were_ignored_goes_on_with_them(tmp_path, kind):
    """golden_masks.json has states of format 1, and the tokens that followed them. Never change it."""
    state, tokens = json.loads(Path(__file__).with_name("golden_masks.json").read_text())[kind]
    table = datasets.Dataset.from_list(chats(length=6, labels=True))
    section = {"pack": {"seq_length": 8}} if kind == "packed" else {}
    loader = Trainer(model_of("llama"), arguments(tmp_path), None, table, samestep=section).get_train_dataloader()
    loader.load_state_dict(state)
    batches = list(loader)
    assert [batch["input_ids"].tolist() for batch in batches] == tokens
    assert_only_answers_count(batches)


def test_a_packed_state_saved_while_the_format_hid_the_mask_goes_on_with_it(tmp_path):
    """golden_hidden_mask.json is a state of format 1, after one sample. Never change it."""
    ids = [list(range(n, n + 4)) for n in range(12)]
    table = datasets.Dataset.from_dict({"input_ids": ids, "labels": ids, "completion_mask": [[0, 0, 1, 1]] * 12})
    table, args = table.with_format("torch", ["input_ids", "labels"]), arguments(tmp_path)
    loader = Trainer(model_of("llama"), args, None, table, samestep={"pack": {"seq_length": 6}}).get_train_dataloader()
    loader.load_state_dict(json.loads(Path(__file__).with_name("golden_hidden_mask.json").read_text()))
    batch = next(iter(loader))
    assert batch["input_ids"][0].tolist() == [2, 3, 3, 4, 5, 6]
    assert batch["labels"][0].tolist() == [-100, 3, -100, -100, 5, 6]


def under_deepspeed(folder, chat):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Its JIT build takes a minute.
    for section, collator in ({}, "default"), ({}, "causal"), ({"pack": {"seq_length": 8}}, "default"):
        options = {"training_data": chats(length=6), "collate_fn": COLLATORS[collator]()}
        config = {"train_batch_size": 4, "samestep": section}
        loader = samestep.deepspeed.initialize(model=model_of("llama"), config=config, **options)[2]
        assert_only_answers_count(list(loader))
    os.chdir(folder)
    optimizer = {"type": "Adam", "params": {"torch_adam": True}}
    config = {"train_batch_size": 2, "optimizer": optimizer, "samestep": chat}
    engine, _, loader, _ = samestep.deepspeed.initialize(model=tiny_model(), config=config)
    batch = next(iter(loader))
    engine.backward(engine(**batch).loss)
    engine.step()
    return documents_of(batch)


def test_deepspeeds_loader_applies_the_mask_and_takes_the_chat_config(tmp_path):
    for found in run_processes(2, under_deepspeed, tmp_path, write_chat(tmp_path, 12)):
        assert found and all(is_trls(each, 12) for each in found)


@pytest.mark.parametrize(("bos", "eos", "ignore"), [([], [2], -100), ([1], [2], -100), ([], [], -1)])
@pytest.mark.parametrize("applies_mask", [True, False])
def test_what_a_collator_adds_around_the_rows_keeps_its_labels(bos, eos, ignore, applies_mask):
    rows = [
        {"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1]},
        {"input_ids": [9, 10, 11], "completion_mask": [0, 1, 1]},
    ]

    def padded(lists, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in lists], True, value)

    def collate(rows, masked):
        own = [[t if m else masked(t) for t, m in zip(*row.values(), strict=True)] for row in rows]
        return {
            "input_ids": padded([bos + row["input_ids"] + eos for row in rows], 0),
            "labels": padded([[ignore] * len(bos) + labels + eos for labels in own], ignore),
        }

    collator = partial(collate, masked=lambda token: ignore if applies_mask else token)
    batch = next(iter(samestep.Loader(rows, 2, shuffle=False, collate_fn=collator)))
    assert batch["labels"].equal(collate(rows, lambda _: ignore if applies_mask else -100)["labels"])
