"""JSONL files of prose and code, tokenized and packed. Building is not timed here: most of it is the tokenizer's."""

import numpy as np
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from benchmarks import peers
from benchmarks.setting import MICRO_BATCH, SEQ_LENGTH, TOKENIZER, WORKERS
from benchmarks.timing import Case, one_pass
from samestep import Loader, Pack, tokenize

PEER_FILES = 10
tokenizer = AutoTokenizer.from_pretrained(TOKENIZER, model_max_length=10**9)


def prepare():
    peers.zephon_index("text", PEER_FILES)


def _case(build, runs):
    def measure():
        loader = build()
        return one_pass(lambda: loader)

    return Case(measure, runs)


def _samestep(**options):
    return Loader(tokenize(peers.stream("text"), tokenizer), MICRO_BATCH, pack=Pack(SEQ_LENGTH), **options)


def _datasets():
    def encode(batch):
        return peers.group_texts(tokenizer(batch["text"], return_attention_mask=False)["input_ids"])

    data = peers.shuffled("text", PEER_FILES).with_format(None).map(encode, batched=True, remove_columns="text")
    return DataLoader(data, MICRO_BATCH)


def _zephon():
    texts = peers.zephon_source("text", PEER_FILES, fetch=250)
    tokens = texts.tokenize(tokenizer, field="text", add_attention_mask=False, special_tokens="none")
    return peers.zephon_loader(tokens, pack=True)


def _floor():
    blocks, encode = peers.stream("text", PEER_FILES).iter(1024), tokenizer.backend_tokenizer.encode_batch_fast
    return peers.cut(np.concatenate([each.ids for each in encode(block["text"])]) for block in blocks)


CASES = {
    "samestep": _case(_samestep, 3),
    "samestep_workers": _case(lambda: _samestep(num_workers=WORKERS), 2),
    "datasets": _case(_datasets, 2),
    "zephon_tuned": _case(_zephon, 2),
    "floor": _case(_floor, 2),
}
