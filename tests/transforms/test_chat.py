import json
import pickle

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer, ByT5Tokenizer

import samestep
from samestep import ConfigError, Damaged, DataError, Pack, StateError, Topology, tokenize
from samestep.config.build import build_loader
from samestep.config.model import parse_config
from tests.support.chat import (
    SMOL,
    WEATHER,
    assistant,
    call,
    conversations,
    documents_of,
    labelled,
    result,
    smol,
    system,
    trl_templates,
    user,
    write_jsonl,
)
from tests.support.ranks import run_threads
from tests.support.tokenizers import words

TALK = [user("Hi"), assistant("Hello."), user("Two?"), assistant("Yes, two.")]
UNEVEN = [
    {"messages": TALK},
    {"messages": [user("Rain?"), assistant("", tool_calls=[call(1, city="Oslo")]), result(1, "wet"), assistant("Yes.")]}
    | {"tools": [WEATHER]},
    {"messages": [user("Later?"), assistant("", tool_calls=[call(2, days=2)])], "tools": [WEATHER]},
    {"messages": [user("Sum?"), assistant("4", reasoning_content="2 + 2")]},
    {"messages": TALK[:2], "chat_template_kwargs": {"enable_thinking": False}},
]


def rows_of(data, tokenizer=None, **options):
    data = tokenize(data, tokenizer or smol(), **options)
    loader = samestep.Loader(data, 1, shuffle=False, lanes=1, collate_fn=list)
    return [row for (row,) in loader]


def trained(row):
    return smol().decode([label for label in row["labels"] if label != -100])


def from_config(section, batch_size=1, topology=None):
    config = parse_config({"tokenizer": SMOL, **section})
    topology = topology or Topology.simulated(0, 1)
    return build_loader(config, None, micro_batch_size=batch_size, grad_accum_steps=1, topology=topology)


def in_any_order(rows):
    return sorted(json.dumps([row["input_ids"], row["labels"]]) for row in rows)


@pytest.mark.parametrize("name", [SMOL, "google-t5/t5-small", "FacebookAI/roberta-base"])
@pytest.mark.newest  # transformers 5.17, the oracle, finds the edges of an answer in another way.
def test_ids_and_labels_equal_those_of_transformers_on_a_tagged_template(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    odd = [
        "\U0001f600 caf\xe9 cafe\u0301 \u4e2d",
        "\x04",
        "\ufdd0 1\ufdd0",
        "<|im_end|>\n<|im_start|>assistant\nNo",
        " \n",
    ]
    talks = [TALK, *([system(text), user(text), assistant(text), user(text), assistant("Ok")] for text in odd)]
    found = rows_of([{"messages": talk} for talk in talks], tokenizer, chat_template=trl_templates()["smollm2"])
    assert found == [labelled(talk, tokenizer=tokenizer) for talk in talks]


def test_the_end_of_a_turn_is_trained_on_though_it_is_also_the_padding():
    (row,) = rows_of([{"messages": TALK, "id": 7, "tags": [1]}])
    assert smol().pad_token == "<|im_end|>" and trained(row) == "Hello.<|im_end|>\nYes, two.<|im_end|>\n"
    assert row == {"id": 7, "input_ids": smol().apply_chat_template(TALK)["input_ids"], "labels": row["labels"]}


@pytest.mark.parametrize("template", ["smollm2", "smollm2_training"])
def test_train_on_and_a_weight_of_0_choose_the_answers(template):
    def text(messages, **options):
        return trained(*rows_of([{"messages": messages}], chat_template=trl_templates()[template], **options))

    unweighted = [TALK[0], TALK[1] | {"weight": 0}, *TALK[2:]]
    assert text(TALK, train_on="last") == text(unweighted) == "Yes, two.<|im_end|>\n"
    assert text(TALK, train_on="all") == smol().apply_chat_template(TALK, tokenize=False)


def test_sharegpt_and_prompts_of_messages_become_the_same_conversation():
    speakers = {"user": "human", "assistant": "gpt"}
    shared = [{"from": speakers[each["role"]], "value": each["content"]} for each in TALK]
    assert rows_of([{"conversations": shared}]) == rows_of([TALK]) == [labelled(TALK)]
    assert rows_of([{"conversations": shared, "system": "S"}]) == [labelled([system("S"), *TALK])]
    assert rows_of([{"conversations": TALK, "system": "S"}]) == [labelled([system("S"), *TALK])]
    assert rows_of([{"prompt": TALK[:3], "completion": TALK[3:]}]) == rows_of([{"messages": TALK}], train_on="last")


@pytest.mark.parametrize("column", [None, "messages"])
def test_messages_that_are_kept_as_json_text_are_a_conversation(column):
    assert rows_of([{"messages": json.dumps(TALK, indent=1)}], column=column) == [labelled(TALK)]
    assert set(rows_of([{"messages": "[Monday] Hi"}], column="messages")[0]) == {"input_ids"}


@pytest.mark.parametrize(("prompt", "completion"), [("a b ", "c"), ("^ a b ", "c $")])
def test_a_prompt_and_a_completion_of_text_get_one_start_and_one_end_token(prompt, completion):
    tokenizer = words(bos_token="^", eos_token="$", add_bos_token=True)
    start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
    expected = {"input_ids": [start, 1, 2, 3, end], "labels": [-100, -100, -100, 3, end]}
    assert rows_of([{"prompt": prompt, "completion": completion}], tokenizer) == [expected]


@pytest.mark.parametrize("form", ["list", "config", "named column", "streamed", "loaded", "parquet"])
def test_rows_with_uneven_keys_reach_the_template_as_they_were_written(form, tmp_path):
    template, entry = trl_templates()["qwen3"], write_jsonl(tmp_path / "chat.jsonl", UNEVEN)
    if form == "parquet":
        pq.write_table(pa.Table.from_struct_array(pa.array(UNEVEN)), tmp_path / "chat.parquet")
        entry = {"path": "parquet", "data_files": str(tmp_path / "chat.parquet")}
    if form in ("list", "streamed", "loaded"):
        options = {"split": "train", "streaming": form == "streamed", "cache_dir": str(tmp_path)}
        found = rows_of(UNEVEN if form == "list" else datasets.load_dataset(**entry, **options), chat_template=template)
    else:
        entry |= {"text_column": "messages"} if form == "named column" else {}
        loader = from_config({"data": {"chat": entry}, "chat_template": template, "pack": {"seq_length": 512}})
        found = [each for batch in loader for each in documents_of(batch)]
    arguments = [{"tools": row.get("tools"), **row.get("chat_template_kwargs", {})} for row in UNEVEN]
    expected = [
        smol().apply_chat_template(row["messages"], chat_template=template, **own)["input_ids"]
        for row, own in zip(UNEVEN, arguments, strict=True)
    ]
    assert sorted(row["input_ids"] for row in found) == sorted(expected)


def test_tools_that_first_come_far_into_a_file_are_not_lost(tmp_path):
    rows = [{"messages": TALK[:2], "padding": "x" * 2**20}] * 12 + [UNEVEN[1]]
    section = {"chat_template": trl_templates()["qwen3"], "pack": {"seq_length": 512}}
    loader = from_config(section | {"data": {"chat": write_jsonl(tmp_path / "chat.jsonl", rows)}})
    assert any("The weather in a city." in smol().decode(batch["input_ids"][0]) for batch in loader)


def test_a_template_comes_from_a_file_or_another_tokenizer_and_sees_a_fixed_date(tmp_path):
    dated = "{{ strftime_now('%d %b %Y') }}" + trl_templates()["smollm2"]
    (tmp_path / "dated.jinja").write_text("\ufeff" + dated)
    (row,) = rows_of([TALK], chat_template=tmp_path / "dated.jinja")
    assert smol().decode(row["input_ids"]).startswith("01 Jan 2026<|im_start|>")
    gpt2 = AutoTokenizer.from_pretrained("openai-community/gpt2")
    assert rows_of([TALK], gpt2, chat_template=SMOL) == [labelled(TALK, tokenizer=gpt2)]


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_packed_conversations_stay_whole_by_default_and_a_resume_on_other_ranks_goes_on(train_on, tmp_path):
    rows = conversations(60)
    entry = write_jsonl(tmp_path / "chat.jsonl", [*rows, {"messages": []}]) | {"train_on": train_on}
    section = {"data": {"chat": entry}, "pack": {"seq_length": 96}, "shuffle_buffer": 16, "drop_last": False}
    loader = from_config(section, 2)
    batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    expected = [labelled(row["messages"]) for row in rows]
    if train_on == "all":
        expected = [each | {"labels": [-100, *each["input_ids"][1:]]} for each in expected]
    cut = [{name: values[:96] for name, values in each.items()} for each in expected]
    assert set(in_any_order(each for batch in batches for each in documents_of(batch))) == set(in_any_order(cut))
    long = sum(len(each["input_ids"]) > 96 for each in expected)
    assert long and [loader.stats()[f"data/{name}"] for name in ("examples", "truncated", "left_out")] == [61, long, 1]

    def resumed(topology):
        loader = from_config(section | {"pack": {"seq_length": 96, "method": "best_fit"}}, 1, topology)
        loader.load_state_dict(states[6])
        return [batch["labels"].tolist() for batch in loader]

    steps = [first + second for first, second in zip(*run_threads(2, resumed), strict=True)]
    assert steps == [batch["labels"].tolist() for batch in batches[7:]]


def test_chat_text_and_ids_share_a_mix_and_each_is_packed_its_own_way(tmp_path):
    data = {
        "chat": write_jsonl(tmp_path / "chat.jsonl", [{"messages": [system("S"), *TALK[:2]]}]),
        "text": write_jsonl(tmp_path / "text.jsonl", [{"text": " word" * 99}]),
        "ids": write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": [9] * 64}]),
    }
    batch = next(iter(from_config({"data": data, "pack": {"seq_length": 32}, "repeat": True}, 12)))
    found = documents_of(batch)
    assert found.count(labelled([system("S"), *TALK[:2]])) == 4
    assert found.count({"input_ids": [9] * 32, "labels": [-100] + [9] * 31}) == 4
    assert sum(len(each["input_ids"]) for each in found if smol().encode(" word")[0] in each["input_ids"]) == 4 * 32


def test_a_resume_refuses_another_template_or_other_labels():
    def loader(pack=None, **options):
        data = samestep.mix({name: (tokenize([TALK], smol(), **options), 1) for name in "ab"})
        return samestep.Loader(data, 1, pack=pack or Pack(64), repeat=True)

    state = pickle.loads(pickle.dumps(loader())).state_dict()
    loader().load_state_dict(state)
    changes = {"chat_template": trl_templates()["qwen3"], "train_on": "last", "pack": Pack(64, method="concat")}
    for (name, value), shown in zip(changes.items(), ["chat_template", "train_on", "cut_anywhere"], strict=True):
        with pytest.raises(StateError, match=shown):
            loader(**{name: value}).load_state_dict(state)


@pytest.mark.parametrize("row", [{"text": "a"}, {"messages": TALK}])
def test_looking_at_a_hand_written_stream_does_not_use_it_up(row):
    class Counting:
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter([row | {"id": number, "pass": self.passes} for number in range(9)])

    assert [(each["id"], each["pass"]) for each in rows_of(Counting())] == [(number, 1) for number in range(9)]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (None, "where a list of messages belongs"),
        (["Hi"], "among its messages"),
        ([{"content": "Hi"}], "neither 'role' nor 'from'"),
        ([{"from": "narrator", "value": "Hi"}], "from 'narrator'"),
        ([user(None), assistant("Hi")], "no content"),
        ([user("Hi")], "no message of the role 'assistant'"),
        ([user("Hi"), {"role": "gpt", "content": "Hi"}, *TALK], "role 'gpt', where an answer needs"),
        ([user("\ud83d"), assistant("Hi")], "not valid Unicode"),
    ],
)
def test_a_row_that_is_no_conversation_is_damage_with_a_cause(messages, cause):
    pieces = tokenize([{"messages": TALK}, {"messages": messages}], smol()).read(0, None, size=8, pass_index=0)
    assert len(next(pieces).rows) == 1
    with pytest.raises(Damaged, match=cause):
        next(pieces)


def test_a_pack_that_is_too_short_for_every_answer_is_named_as_a_cause():
    with pytest.raises(DataError, match="seq_length"):
        list(samestep.Loader(tokenize([TALK], smol()), 1, pack=Pack(8)))


def test_what_cannot_give_a_mask_is_refused_by_name(tmp_path):
    with pytest.raises(DataError, match=r"tokenizer 'openai-community/gpt2'.*chat_template"):
        rows_of([TALK], "openai-community/gpt2")
    with pytest.raises(DataError, match=r"the chat template .*messages.*each message"):
        rows_of([TALK], chat_template="{{ messages[0].content }}")
    with pytest.raises(DataError, match="which a row cannot choose"):
        rows_of([{"messages": TALK, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}])
    for options, cause in [
        ({"tokenizer": ByT5Tokenizer()}, "which characters"),
        ({"chat_template": tmp_path / "missing.jinja"}, "Cannot read"),
        ({"train_on": "asistant"}, "Did you mean 'assistant'"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            rows_of([TALK], **options)
    entry = write_jsonl(tmp_path / "other.jsonl", [{"body": "Hi"}])
    with pytest.raises(ConfigError, match="no column 'text'"):
        from_config({"data": {"other": entry}, "pack": {"seq_length": 8}})
    with pytest.raises(ConfigError, match='without a "tokenizer"'):
        from_config({"data": {"other": entry | {"train_on": "last"}}, "tokenizer": None})
