"""`pretrain()` on raw text that only a config names."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer

from examples.demo_corpus import write_corpus
from samestep.megatron.saved import read_state
from tests.megatron.launch import PP, RELEASE, ROOT, TP
from tests.support.chat import SMOL, documents_of, is_trls, write_chat

# The section that DeepSpeed trains on too.
CORPUS = f"--samestep-config {ROOT / 'configs/corpus.json'} --seq-length 64"


@pytest.fixture(scope="module")
def unbroken(megatron):
    write_corpus(megatron.cwd / "corpus")
    return megatron.pretrain(CORPUS)


def test_samples_are_the_corpus_text_with_no_loss_across_documents(megatron, unbroken):
    tokenizer = Tokenizer.from_file(str(megatron.cwd / "corpus/tokenizer/tokenizer.json"))
    end = tokenizer.token_to_id("<|endoftext|>")
    prose = "".join(path.read_text() for path in megatron.cwd.glob("corpus/prose/*"))
    lines = [line for path in megatron.cwd.glob("corpus/code/*") for line in path.read_text().splitlines()]
    code = "".join(json.loads(line)["text"] for line in lines)
    from_code = 0
    for sample in unbroken.samples():
        tokens, labels, loss_mask = (sample[name][1] for name in ("tokens", "labels", "loss_mask"))
        assert labels[:-1] == tokens[1:] and loss_mask == [token != end for token in tokens[:-1]] + [0]
        texts = [text.strip("\ufffd") for text in tokenizer.decode(tokens, False).split("<|endoftext|>")]
        assert all(text in prose for text in texts) or all(text in code for text in texts)
        from_code += not all(text in prose for text in texts)
    assert abs(from_code - 0.3 * len(unbroken.samples())) <= 2


def test_the_corpus_resumes_exactly_on_the_same_and_another_rank_count(megatron, unbroken, tmp_path):
    flags = f"{CORPUS} --save {tmp_path} --load {tmp_path}"
    first = megatron.pretrain(f"{flags} --exit-interval 2")
    second = megatron.pretrain(f"{flags} --exit-interval 4")
    assert first.losses() + second.losses() == unbroken.losses()[:16]
    assert megatron.pretrain(flags, ranks=2).steps() == unbroken.steps(4)
    assert [source["name"] for source in read_state(tmp_path)["sources"]] == ["code", "prose"]


@pytest.mark.parametrize(
    ("ranks", "layout"), [(2, TP), pytest.param(4, f"{PP} --micro-batch-size 1", marks=pytest.mark.wide)]
)
def test_the_example_config_trains_with_document_borders(megatron, unbroken, tmp_path, ranks, layout):
    example = json.loads((ROOT / "configs/megatron.json").read_text())
    example["samestep"] |= {"tokenizer": "corpus/tokenizer", "pack": {"seq_length": 65}}
    (tmp_path / "config.json").write_text(json.dumps(example))
    masking = "--dataloader-inter-document-masking" if RELEASE >= (0, 19) else "--reset-position-ids"
    flags = f"--samestep-config {tmp_path / 'config.json'} --seq-length 64 {masking} {layout}"
    samples = megatron.pretrain(flags, ranks=ranks).samples()
    for sample in samples:
        starts = [0] + [place + 1 for place, token in enumerate(sample["tokens"][1][:-1]) if token == 0]
        assert [place for place, position in enumerate(sample["position_ids"][1]) if position == 0] == starts
        if RELEASE >= (0, 19):
            assert sample["cu_seqlens"] == ("int32", starts + [64] * (65 - len(starts)))
    assert any(sample["position_ids"][1].count(0) > 1 for sample in samples)


def test_the_chat_config_trains_on_answers_and_their_end_token_which_is_also_the_padding(megatron, tmp_path):
    section = write_chat(megatron.cwd, 12)
    (tmp_path / "config.json").write_text(json.dumps({"samestep": section}))
    flags = f"--samestep-config {tmp_path / 'config.json'} --seq-length 128 --max-position-embeddings 128"
    flags += f" --tokenizer-type HuggingFaceTokenizer --tokenizer-model {SMOL} --reset-position-ids"
    run = megatron.pretrain(f"{flags} --train-iters 1 --global-batch-size 4", without=["--vocab-size"])
    for sample in run.samples():
        tokens, labels, mask, positions = (sample[n][1] for n in ("tokens", "labels", "loss_mask", "position_ids"))
        unshifted = [-100, *(label if weight else -100 for label, weight in zip(labels, mask, strict=True))][:-1]
        batch = {"input_ids": tokens, "labels": unshifted, "position_ids": positions}
        found = documents_of({name: np.array(values) for name, values in batch.items()})
        assert found and all(is_trls(each, 12) for each in found)
    assert len(run.samples()) == 4 and all(loss.value > 0 for loss in run.losses())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "needs --samestep-config"),
        (f"{CORPUS} --eval-iters 1", "Pass --eval-iters 0"),
        (f"{CORPUS} --seq-length 32", "packed to 64 tokens, but --seq-length is 32"),
        (f"{CORPUS} --sft", "--sft is for Megatron's own"),
        (f"{CORPUS} --vocab-size 100", "the model's vocabulary has 128 entries"),
        (f"{CORPUS} --save msc://profile/run", "cannot save with a URL as --save"),
    ],
)
def test_settings_that_cannot_work_are_named(megatron, unbroken, flags, message):
    assert message in megatron.pretrain(flags, fails=True).log
