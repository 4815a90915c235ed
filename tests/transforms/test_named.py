import itertools
import json
import random
import re
import tomllib
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import samestep
from samestep import AdapterError, ConfigError, DataError, Loader, StateError, Topology
from samestep.cli import main
from samestep.config.build import build_loader
from samestep.config.model import Config
from samestep.config.source import SourceConfig
from tests.adapters.datasets.support import loaded, write
from tests.support.ranks import run_threads

PREFIX, SUFFIX, MIDDLE = SENTINELS = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
TEXTS = [f"def f{n}(x):\n    return '{SENTINELS[n % 3]}' + \xe9 * {n}\n" for n in range(200)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Some sentinels are in the model's own vocabulary, as StarCoder's are, and one is added after it."""
    gpt2 = AutoTokenizer.from_pretrained("openai-community/gpt2")
    small = gpt2.train_new_from_iterator(["def f(x): return"], 280, new_special_tokens=SENTINELS[:2])
    small.add_tokens(SENTINELS[2:], special_tokens=True)
    small.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def package(tmp_path, monkeypatch):
    (info := tmp_path / "cleaning-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: cleaning\nVersion: 1.0\n")
    points = [f"noisy = {__name__}:noisy", "broken = no_such_module:f"]
    (info / "entry_points.txt").write_text("\n".join(["[samestep.transforms]", *points]))
    monkeypatch.syspath_prepend(tmp_path)


def noisy(row, least=0):
    return row | {"noise": random.random()} if row["id"] >= least and row["id"] % 3 else None


def undone(ids, tokenizer):
    """The form of a document, and its ids in their first order."""
    marks = [place for place, each in enumerate(ids) if each in tokenizer.convert_tokens_to_ids(SENTINELS)]
    assert ids[-1] == tokenizer.eos_token_id
    if not marks:
        return "plain", ids[:-1]
    assert tokenizer.convert_ids_to_tokens([ids[place] for place in marks]) == SENTINELS and marks[0] == 0
    _, suffix, middle = marks
    return "PSM" if suffix > 1 else "SPM", ids[1:suffix] + ids[middle + 1 : -1] + ids[suffix + 1 : middle]


@pytest.mark.parametrize("of_ids", [False, True])
def test_fim_loses_no_text_and_sentinels_in_it_stay_text(of_ids, tokenizer):
    ids = [[*tokenizer.encode(text, split_special_tokens=True), tokenizer.eos_token_id] for text in TEXTS]
    rows = [{"input_ids": each} for each in ids] if of_ids else [{"text": text} for text in TEXTS]
    data = samestep.transform(rows, "fim", tokenizer=tokenizer, rate=0.8, spm_rate=0.25)
    forms, found = zip(*(undone(row["input_ids"], tokenizer) for row in loaded(data)), strict=True)
    assert tokenizer.batch_decode(list(found)) == TEXTS
    assert [forms.count(form) for form in ("plain", "SPM", "PSM")] == pytest.approx([40, 40, 120], abs=20)


@pytest.mark.parametrize("adds_space", ["normalizer", "splitter"])
def test_fim_adds_no_space_at_a_cut_under_sentencepiece(adds_space):
    space, texts = "\u2581", [f"a b{n}" for n in range(40)]
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(f"{space}ab0123456789")}, []))
    if adds_space == "normalizer":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend(space), normalizers.Replace(" ", space)])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.add_tokens(SENTINELS, special_tokens=True)
    rows = loaded(samestep.transform([{"text": text} for text in texts], "fim", tokenizer=tokenizer))
    for text, (form, ids) in zip(texts, (undone(row["input_ids"], tokenizer) for row in rows), strict=True):
        assert "".join(tokenizer.convert_ids_to_tokens(ids)).replace(space, " ") == " " * (form == "plain") + text


def test_fim_rearranges_each_document_of_a_row_on_its_own(tokenizer):
    end, documents = tokenizer.eos_token_id, [list(range(10 * n, 10 * n + 10)) for n in range(1, 9)]
    given = [{"input_ids": [each for document in documents for each in (*document, end)]}]
    (row,) = loaded(samestep.transform(given, "fim", tokenizer=tokenizer, rate=1))
    ids = row["input_ids"]
    assert [undone(ids[start : start + 14], tokenizer)[1] for start in range(0, len(ids), 14)] == documents


def test_fim_draws_anew_in_each_pass_and_alike_after_a_resume_on_more_ranks(tokenizer, tmp_path, capsys):
    path = write(tmp_path / "a.jsonl", [{"code": text, "text": "other", "stars": n} for n, text in enumerate(TEXTS)])
    entry = {"path": "json", "data_files": str(path), "text_column": "code", "filters": [["stars", "<", 40]]}
    written = {"data": {"a": entry | {"transforms": [{"name": "fim", "rate": 1}]}}, "repeat": True, "seed": 3}
    written |= {"tokenizer": tokenizer.name_or_path, "pack": {"seq_length": 128, "method": "best_fit"}}

    def samples(topology, count, state=None):
        sizes = {"micro_batch_size": 2 // topology.size, "grad_accum_steps": 1}
        with build_loader(Config.of(written), None, topology=topology, **sizes) as loader:
            state and loader.load_state_dict(state)
            batches = itertools.islice(loader, count)
            return [row for batch in batches for row in batch["input_ids"].tolist()], loader.state_dict()

    unbroken, _ = samples(Topology(0, 1), 30)
    _, state = samples(Topology(0, 1), 4)
    resumed = run_threads(2, lambda topology: samples(topology, 26, state)[0])
    assert [row for pair in zip(*resumed, strict=True) for row in pair] == unbroken[8:]
    documents = {each for row in unbroken for each in tokenizer.decode(row).split(tokenizer.eos_token)}
    assert len(documents) > 80

    (config := tmp_path / "config.json").write_text(json.dumps({"train_batch_size": 2, "samestep": written}))
    assert not main(["show", str(config), "--step", "1", "--json"])
    shown = json.loads(capsys.readouterr().out)["steps"][0]["samples"][0]["documents"][0]["values"]["input_ids"]
    assert shown == unbroken[0][: len(shown)] and tokenizer.decode(shown).startswith(PREFIX)

    written["data"]["a"]["transforms"] = ["fim"]
    with pytest.raises(StateError, match="rate"):
        samples(Topology(0, 1), 1, state)


def test_a_function_from_a_package_may_draw_and_leave_out_rows(package, tmp_path):
    entry = {"path": "json", "data_files": str(write(tmp_path / "a.jsonl", [{"id": n} for n in range(90)]))}

    def loader(least, **options):
        config = Config.of({"data": {"a": entry | {"transforms": [{"name": "noisy", "least": least}]}}} | options)
        sizes = {"micro_batch_size": 1, "grad_accum_steps": 1, "topology": Topology(0, 1)}
        return build_loader(config, None, collate_fn=list, defaults={"shuffle_buffer": 8}, **sizes)

    with loader(0) as first, loader(0) as second, loader(50, revise_at=20) as revised:
        before, state = [row for (row,) in itertools.islice(first, 20)], first.state_dict()
        second.load_state_dict(state)
        revised.load_state_dict(state)
        after = [row for (row,) in second]
        assert after == [row for (row,) in itertools.islice(loader(0), 20, None)]
        assert sorted(row["id"] for row in before + after) == [n for n in range(90) if n % 3]
        assert sorted(row["id"] for (row,) in revised) == sorted(row["id"] for row in after if row["id"] >= 50)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("nosy", {}, "Did you mean 'noisy'"),
        ("os:system", {}, "No installed package"),
        ("noisy", {"lest": 1}, "It takes: least"),
        ("broken", {}, "'cleaning' is broken"),
        ("fim", {"rate": 50}, "from 0 to 1"),
        ("fim", {"sentinels": ["<a>", "<b>", MIDDLE]}, "not among"),
        ("fim", {"tokenizer": "openai-community/gpt2"}, 'Set "sentinels"'),
        ("fim", {}, "'labels'"),
    ],
)
def test_a_transform_that_cannot_work_is_refused(name, arguments, message, package, tokenizer):
    arguments = {"tokenizer": tokenizer} | arguments if name == "fim" else arguments
    with pytest.raises((AdapterError, ConfigError, DataError), match=message):
        loaded(samestep.transform([{"input_ids": [1, 2], "labels": [1, 2]}], name, **arguments))


def test_the_holdout_and_a_pass_make_up_a_source_under_fim(tokenizer, tmp_path):
    path = write(tmp_path / "a.jsonl", [{"text": text, "stars": n % 4} for n, text in enumerate(TEXTS)])
    entry = SourceConfig(path="json", data_files=str(path), filters=[["stars", ">", 0]])
    with Loader(samestep.transform(entry, "fim", tokenizer=tokenizer), 1, holdout=30, collate_fn=list) as loader:
        rows = [row for (row,) in itertools.chain(loader.validation()["data"], loader)]
    found = tokenizer.batch_decode([undone(row["input_ids"], tokenizer)[1] for row in rows])
    assert sorted(found) == sorted(text for n, text in enumerate(TEXTS) if n % 4)


def test_the_manual_s_package_adds_a_transform(tokenizer, tmp_path, monkeypatch):
    section = (Path(__file__).parents[2] / "docs/transforms.md").read_text().partition("## Adding a transform")[2]
    module, project = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    ((group, points),) = tomllib.loads(project)["project"]["entry-points"].items()
    (tmp_path / "cleaning.py").write_text(module)
    (info := tmp_path / "cleaning-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: cleaning\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, points.items())]))
    monkeypatch.syspath_prepend(tmp_path)

    path = write(tmp_path / "a.jsonl", [{"text": "Write to a@b.example today"}, {"text": ""}])
    entry = json.loads("{" + re.search(r'`("transforms": .*)`', section)[1] + "}")
    config = {"data": {"a": entry | {"path": "json", "data_files": str(path)}}, "tokenizer": tokenizer.name_or_path}
    (batch,) = build_loader(Config.of(config), None, micro_batch_size=1, grad_accum_steps=1, topology=Topology(0, 1))
    assert tokenizer.decode(undone(batch["input_ids"][0].tolist(), tokenizer)[1]) == "Write to [hidden] today"


@pytest.mark.parametrize("seed", [0, 1])
def test_a_revision_loses_no_token_of_a_document_that_fim_has_rearranged(seed, tokenizer):
    rows = [{"input_ids": list(range(1000 * n, 1000 * n + 100))} for n in range(1, 9)]
    data = samestep.transform(rows, "fim", tokenizer=tokenizer, rate=1, vocab_size=9000)
    with Loader(data, 1, pack=samestep.Pack(8)) as loader:
        before = [each for batch in itertools.islice(loader, 50) for each in batch["input_ids"][0].tolist()]
        state = loader.state_dict()
    with Loader(data, 1, pack=samestep.Pack(4), seed=seed, revise_at=50) as loader:
        loader.load_state_dict(state)
        after = [each for batch in loader for each in batch["input_ids"][0].tolist()]
    trained = [each for each in before + after if each >= 1000]
    assert set(trained) == {each for row in rows for each in row["input_ids"]}
    assert seed or len(trained) == 800
