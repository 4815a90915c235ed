import datetime
import inspect
import json
import pickle
import random
import shutil
import subprocess
import sys
import textwrap
import unicodedata
from functools import cache

import datasets
import pyarrow as pa
import pytest
import tokenizers
import torch
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers
from transformers import (
    AutoTokenizer,
    ByT5Tokenizer,
    GemmaTokenizer,
    GPT2Config,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
)

import samestep
from samestep import ConfigError, DataError, StateError, tokenize
from samestep.errors import Damaged
from samestep.sources import Piece, Stream
from samestep.sources.opening import open_stream
from samestep.transforms.encoders import (
    ByteLevelEncoder,
    FastEncoder,
    MetaspaceEncoder,
    PythonEncoder,
    RustEncoder,
    open_encoder,
)
from samestep.transforms.vocabularies import FAST_PATTERNS
from tests.support.tokenizers import words

GPT2 = "openai-community/gpt2"
# Each tokenizer's engine, whether its own ids lack the end-of-document token, and its digest in saved states.
HUB = {
    GPT2: (ByteLevelEncoder, True, "cedc90e8c29c38dd"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (ByteLevelEncoder, True, "38f33a465c6a0af0"),
    "EleutherAI/pythia-70m": (ByteLevelEncoder, True, "c5c81a3b80f447af"),
    "FacebookAI/roberta-base": (ByteLevelEncoder, False, "693ac1d827a96f59"),
    "google-t5/t5-small": (RustEncoder, False, "5dcf68f3ebd920bb"),
    "google-bert/bert-base-uncased": (RustEncoder, False, "e2ddc3f0892168c7"),
}
ODD = [
    *"\0\x04\x1c\x1f\x7f\x85\xa0\xad\u180e\u200b\u200d\u2028\u202e\u3000\ufeff\ufffd\uffff\U00050000\U0010ffff",
    *"\xe9\xdf\u017f\u212a\u0130\u01c5\u02b0\xb2\u0663\u2167\ufb01\uff21\u0416\u4e2d\u3042\u0e01\u2581\u0120",
    *"\u0301\u0323\u0345\u07fd\u093f\u1100\u1161\u11a8\uac00\ufe0f\U0001f600\U0001f3fd\U0001d400",
    *("'s", "'S", "'LL", "'re", "'", "\u2019t", "the", "The", "THE", "camelCase", "_", "/", "...", "1", "12345"),
    *(" ", " ", " ", "  ", " " * 30, "\t", "\n", "\n", "\r\n", "\r", "\x0b", "\n\n ", "<|", "|>", "a" * 70),
]


@cache
def hub(name):
    return AutoTokenizer.from_pretrained(name)


def odd_texts(tokenizer, count=400):
    draw = random.Random(0)
    special = [*tokenizer.get_added_vocab()]
    parts = ODD + draw.choices(special, k=len(ODD) // 6)
    texts = ["".join(draw.choices(parts, k=draw.randrange(30))) for _ in range(count)]
    return [*texts, *special[:20], inspect.getsource(textwrap), " " * 5000 + "x", "ab" * 5000]


def character_texts(step):
    """Every `step`-th character of the planes in use, next to each class of character and taken apart."""
    characters = [chr(c) for c in (*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200))][::step]
    return [f"a{c}A1{c}!{c} {c}'{c}\u0323\n{unicodedata.normalize('NFD', c)}" for c in characters]


def byte_level(pattern=None, *, nfc=False, ignore_merges=False, seed=0, added=(), **options):
    """A tokenizer that merges nearly any two bytes, so that a word split in another place gives other ids."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(a, b) for a in alphabet for b in alphabet]
    vocabulary = {token: i for i, token in enumerate([*alphabet, *map("".join, merges), "the", "camel"])}
    random.Random(seed).shuffle(merges)
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=ignore_merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    if pattern:
        split = pre_tokenizers.Split(Regex(pattern), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, backend.pre_tokenizer])
    if nfc:
        backend.normalizer = normalizers.NFC()
    backend.add_tokens(list(added))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", **options)


def sentence_piece(kind, more=(), **options):
    """A tokenizer whose merges come in a random order and cross spaces and lines. It has a tab, but no byte for it."""
    draw, letters = random.Random(0), "\u2581\n\tathe'1\xe9\u4e2d"
    pieces = dict.fromkeys("".join(draw.choices(letters, k=draw.randint(2, 4))) for _ in range(3000))
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256) if byte != 9), *letters, *pieces]
    tokens = dict.fromkeys([*tokens, *"".join(tokens), *more])
    vocabulary = {token: i for i, token in enumerate(tokens) if token is not None}
    halves = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    tokenizer = kind(vocabulary, [pair for pair in halves if vocabulary.keys() >= set(pair)], **options)
    texts = ["".join(draw.choices(letters + "   z", k=draw.randrange(300))) for _ in range(200)]
    return tokenizer, [*texts, *vocabulary]


def added_tokens():
    flags = [(name, normalized) for name in ("lstrip", "rstrip", "single_word") for normalized in (False, True)]
    return [
        AddedToken(f"t{i}\xe9", normalized=normalized, **{name: True}) for i, (name, normalized) in enumerate(flags)
    ]


class Pieces(Stream):
    def __init__(self, *pieces):
        self.pieces = pieces

    def identity(self):
        return {"pieces": len(self.pieces)}

    def read(self, unit, mark, *, size, pass_index):
        return (Piece(self.pieces[i], i + 1) for i in range(mark or 0, len(self.pieces)))

    def unit_name(self, unit):
        return "part-0"


def rows_of(stream):
    pieces = [piece.rows for unit in range(stream.units) for piece in stream.read(unit, None, size=64, pass_index=0)]
    return [row for rows in pieces for row in (rows if isinstance(rows, list) else stream.to_rows(rows))]


def ids_of(texts, tokenizer):
    return [row["input_ids"] for row in rows_of(tokenize(Pieces(pa.table({"text": texts})), tokenizer))]


def assert_equal_ids(tokenizer, texts, append_end=True):
    end = [tokenizer.eos_token_id] if append_end else []
    for text, ids, expected in zip(texts, ids_of(texts, tokenizer), tokenizer(texts)["input_ids"], strict=True):
        assert ids == expected + end, ascii(text)


@pytest.mark.parametrize("name", HUB)
def test_ids_equal_those_of_published_tokenizers_and_digests_never_change(name):
    engine, append_end, digest = HUB[name]
    encoder = open_encoder(name)
    assert (type(encoder), encoder.digest) == (engine, digest)
    assert_equal_ids(hub(name), odd_texts(hub(name)) + character_texts(211), append_end)


@pytest.mark.parametrize("kind", ["GPT-2", *FAST_PATTERNS])
def test_each_fast_way_of_splitting_words_equals_tokenizers(kind):
    tokenizer = byte_level(
        FAST_PATTERNS.get(kind),
        nfc=kind in ("GPT-2", "Qwen 2"),
        ignore_merges=kind in ("Llama 3", "o200k"),
        add_bos_token=kind == "Llama 3",
        split_special_tokens=kind == "Qwen 2",
        added=[*added_tokens(), "\n\n", "<s>x"],
    )
    encoder = open_encoder(tokenizer)
    assert type(encoder) is ByteLevelEncoder
    assert_equal_ids(tokenizer, odd_texts(tokenizer, 2000) + character_texts(37))


@pytest.mark.parametrize(
    ("kind", "engine", "options"),
    [
        (LlamaTokenizer, MetaspaceEncoder, {"add_bos_token": True}),
        (LlamaTokenizer, MetaspaceEncoder, {"legacy": True, "split_special_tokens": True}),
        (LlamaTokenizer, MetaspaceEncoder, {"add_prefix_space": False}),
        (GemmaTokenizer, FastEncoder, {"add_bos_token": True}),
        (GemmaTokenizer, FastEncoder, {"split_special_tokens": True}),
    ],
)
def test_sentence_piece_bpe_equals_tokenizers_and_keeps_its_digest(kind, engine, options):
    tokenizer, texts = sentence_piece(kind, **options)
    tokenizer.add_tokens([*added_tokens(), "<s>x", " a b", AddedToken("\n\n\n", normalized=False)])
    encoder = open_encoder(tokenizer)
    assert type(encoder) is engine
    assert encoder.digest == RustEncoder(json.loads(encoder._spec), tokenizer.split_special_tokens).digest
    assert_equal_ids(tokenizer, [*texts, "\n".join(texts), *odd_texts(tokenizer), *character_texts(211)])
    assert pickle.loads(pickle.dumps(encoder)).encode(texts) == encoder.encode(texts)


@pytest.mark.parametrize("more", [["zz"], [None, "z"]], ids=["a token that no merge makes", "a gap in the ids"])
def test_a_vocabulary_that_fastokens_gets_wrong_or_refuses_keeps_its_ids(more):
    tokenizer, texts = sentence_piece(GemmaTokenizer, more)
    assert_equal_ids(tokenizer, texts)


@pytest.mark.filterwarnings("ignore:This sequence already has")
def test_an_untested_kind_of_tokenizer_runs_on_its_own_engine():
    for tokenizer, engine in (byte_level(r"\w+"), RustEncoder), (ByT5Tokenizer(), PythonEncoder):
        encoder = open_encoder(tokenizer)
        assert type(encoder) is engine
        assert_equal_ids(tokenizer, odd_texts(tokenizer, 50), append_end=engine is RustEncoder)


def test_a_document_that_ends_in_the_end_token_still_gets_its_own():
    assert ids_of(["a $", ""], words()) == [[1, 4, 4], [4]]


def test_truncation_and_padding_left_on_a_tokenizer_are_ignored_and_stay():
    tokenizer = words(pad_token="_")
    tokenizer(["a"], truncation=True, padding="max_length", max_length=2)
    assert ids_of(["a b c", ""], tokenizer) == [[1, 2, 3, 4], [4]]
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 2


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
def test_single_values_stay_while_text_and_lists_go_and_marks_pass_through(form):
    kept = {"id": 7, "url": "u", "day": datetime.date(2020, 1, 1)}
    row = {**kept, "body": "b a", "tags": [1, 2, 3], "meta": {"x": 1}, "input_ids": [9]}
    stream = tokenize(Pieces(form([row]), form([]), form([row | {"body": "c"}])), words(), column="body")
    assert rows_of(stream) == [{**kept, "input_ids": ids} for ids in ([2, 1, 4], [3, 4])]
    assert [(len(rows), mark) for rows, mark, _ in stream.read(0, 1, size=1, pass_index=0)] == [(0, 2), (1, 3)]


def test_any_data_can_be_tokenized():
    texts = ["a", "b c", "c"]
    table = datasets.Dataset.from_dict({"text": texts})
    for data in texts, [{"text": text} for text in texts], table, table.to_iterable_dataset(2).map(lambda row: row):
        assert rows_of(tokenize(data, words())) == [{"input_ids": ids} for ids in ([1, 4], [2, 3, 4], [3, 4])]


def test_tokenizing_changes_neither_the_order_nor_the_origins_of_rows():
    rows = [{"id": i, "text": "a " * i} for i in range(50)]
    endless = datasets.Dataset.from_list(rows).to_iterable_dataset(3).repeat(None)
    for data in rows, endless:
        plain, tokenized = (samestep.Loader(each, 1, lanes=4) for each in (open_stream(data), tokenize(data, words())))
        assert plain.repeat == tokenized.repeat == (data is endless)
        for before, after in zip(plain.samples(0, 100), tokenized.samples(0, 100), strict=True):
            assert (after.origins, after.row["input_ids"]) == (before.origins, [1] * before.row["id"] + [4])


def test_decode_gives_the_text_back_with_special_tokens():
    text = "Hi , \u4e2d n't\n<|endoftext|> x"
    stream = tokenize([text], hub(GPT2))
    assert stream.decode(torch.tensor(rows_of(stream)[0]["input_ids"])) == text + "<|endoftext|>"


def test_identity_follows_content_and_not_place(tmp_path):
    def identity(tokenizer, column="text"):
        return json.dumps(tokenize(Pieces(), tokenizer, column=column).transforms)

    words().save_pretrained(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert identity(words()) == identity(tmp_path / "a") == identity(str(tmp_path / "b"))

    lowering, grown = words(["a", "b", "stop"]), words()
    lowering.backend_tokenizer.normalizer = normalizers.Lowercase()
    held = tokenize(Pieces(), grown)
    grown.add_tokens(["d"])
    others = [words(), words("acb"), words(eos_token="a"), words(["a", "b", "stop"]), lowering, grown]
    others += [words(bos_token="$", add_bos_token=True)]
    assert len({*map(identity, others), identity(words(), "body")}) == len(others) + 1
    assert json.dumps(held.transforms) == identity(words())


def test_sources_share_one_tokenizer_until_its_folder_changes(tmp_path, monkeypatch):
    words().save_pretrained(tmp_path)
    loads, load = [], AutoTokenizer.from_pretrained
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *a, **k: loads.append(a) or load(*a, **k))
    sources = [tokenize(["a"], tmp_path) for _ in range(50)]
    assert len(loads) == 1
    assert open_encoder(tokenizer := words()) is open_encoder(tokenizer)
    words("cba").save_pretrained(tmp_path)
    assert rows_of(tokenize(["a"], tmp_path)) == [{"input_ids": [3, 4]}] != rows_of(sources[0])


@pytest.mark.parametrize("name", [GPT2, "google-bert/bert-base-uncased"])
def test_a_used_stream_survives_pickling(name):
    stream = tokenize(Pieces(["Some text."]), hub(name))
    assert rows_of(stream) == rows_of(pickle.loads(pickle.dumps(stream)))


def test_forked_workers_tokenize_in_silence_after_their_parent_has():
    script = f"""
        import os, samestep
        os.environ["TOKENIZERS_PARALLELISM"] = "true"
        texts = [f"Document {{i}} " * 3000 for i in range(16)]
        for name in {GPT2!r}, "google-bert/bert-base-uncased":
            data = samestep.tokenize(texts, name)
            runs = [samestep.Loader(data, 4, collate_fn=list, num_workers=workers) for workers in (0, 2)]
            assert list(runs[0]) == list(runs[1])
            runs[1].close()
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_packed_text_resumes_and_refuses_another_tokenizer():
    def loader(tokenizer):
        data = tokenize(["a b c " * n for n in range(20)], tokenizer)
        return samestep.Loader(data, 2, pack=samestep.Pack(8), repeat=True)

    first, second = loader(words()), loader(words())
    batches = iter(first)
    next(batches)
    second.load_state_dict(state := first.state_dict())
    assert next(iter(second))["input_ids"].equal(next(batches)["input_ids"])
    with pytest.raises(StateError, match="tokenizer"):
        loader(words("cba")).load_state_dict(state)


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
@pytest.mark.parametrize(
    ("row", "cause"),
    [({"body": "a"}, "no column 'text'.*body"), ({"text": None}, "no value"), ({"text": 1}, "a value of the type int")],
)
def test_a_row_without_text_names_its_unit_and_the_cause(form, row, cause):
    with pytest.raises(DataError, match=f"part-0 has {cause}"):
        rows_of(tokenize(Pieces(form([row])), words()))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"text": "a"}, {"text": "cut \ud83d off"}], "surrogate pair.*character 4"),
        ([{"text": "a"}, {"text": 7}], "type int"),
        ([{"text": "a"}, {}], "no value"),
        (pa.table({"text": ["a", None, "b"]}), "no value"),
        (pa.table({"text": pa.array([b"a", b"\xff"]).view(pa.string())}), "not UTF-8"),
    ],
    ids=range(5),
)
def test_a_damaged_text_is_named_after_the_good_rows_before_it(rows, cause):
    pieces = tokenize(Pieces(rows), words()).read(0, None, size=8, pass_index=0)
    good, mark, _ = next(pieces)
    assert (len(good), mark) == (1, None)
    with pytest.raises(Damaged, match=cause):
        next(pieces)


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
@pytest.mark.parametrize(
    "row",
    [{"body": "a"}, {"text": 1}, *({"text": "a", name: [0, 1]} for name in ("labels", "loss_mask", "completion_mask"))],
)
def test_a_wrong_column_and_a_mask_that_would_be_lost_are_errors_that_cannot_be_skipped(form, row):
    with pytest.raises(DataError) as caught:
        rows_of(tokenize(Pieces(form([row])), words()))
    assert not isinstance(caught.value, Damaged)


def test_tokenized_data_accepts_the_states_that_its_texts_accept():
    class Grown(Pieces):
        def matches(self, identity):
            return identity.keys() == {"pieces"} and identity["pieces"] <= len(self.pieces)

    saved = samestep.Loader(tokenize(Grown(["a"]), words()), 1).state_dict()
    samestep.Loader(tokenize(Grown(["a"], ["b"]), words()), 1).load_state_dict(saved)
    for other in tokenize(Grown(["a"], ["b"]), words("cba")), Grown(["a"]), tokenize(Grown(), words()):
        with pytest.raises(samestep.StateError):
            samestep.Loader(other, 1).load_state_dict(saved)


def test_unusable_tokenizers_are_refused(tmp_path):
    dropout = tokenizers.Tokenizer(models.BPE({"a": 0}, [], dropout=0.1))
    GPT2Config().save_pretrained(tmp_path / "model")
    for tokenizer, cause in [
        (tmp_path / "model", "no vocabulary"),
        (tmp_path, "Cannot load the tokenizer"),
        (dropout, "not a Tokenizer"),
        (PreTrainedTokenizerFast(tokenizer_object=dropout, eos_token="$"), "dropout"),
        (words(eos_token=None), "Set its eos_token"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            tokenize(["a"], tokenizer)
