"""Parquet files of source code, tokenized and packed. The time includes loading the tokenizer from a folder."""

import awkward
import fastokens
import gigatoken
import numpy as np
import pyarrow.parquet as pq
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from benchmarks import peers
from benchmarks.corpora import files, made
from benchmarks.setting import MICRO_BATCH, SEQ_LENGTH, TOKENIZER, WORKERS
from benchmarks.timing import passing
from samestep import Loader, Pack, tokenize

SLOW_PEER_FILES = 1
END = 50256
"""GPT-2's end-of-document token."""


def prepare():
    _folder()


def _folder():
    return made("tokenizer", lambda folder: AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder))


def _samestep(**options):
    return Loader(tokenize(peers.stream("code"), _folder()), MICRO_BATCH, pack=Pack(SEQ_LENGTH), **options)


def _gigatoken():
    engine = gigatoken.Tokenizer(_folder())

    def encode(texts):
        ids = engine.encode_batch(texts, parallel=False)
        return awkward.to_numpy(awkward.flatten(ids)), awkward.to_numpy(awkward.num(ids)).cumsum()

    return encode


def _fastokens():
    engine = fastokens.Tokenizer.from_file(str(_folder() / "tokenizer.json"))

    def encode(texts):
        ids, offsets = engine.encode_batch_flat(texts)
        return np.frombuffer(ids, np.int32), np.frombuffer(offsets, np.int64)[1:]

    return encode


def _transformers():
    tokenizer = AutoTokenizer.from_pretrained(_folder(), model_max_length=10**9)

    def encode(texts):
        ids = tokenizer(texts, return_attention_mask=False)["input_ids"]
        return np.concatenate(ids), np.cumsum(list(map(len, ids)))

    return encode


def _datasets(engine, count=None):
    """`engine()` gives a function from texts to all their ids and the end of each text's."""
    encode = engine()

    def pack(texts):
        return peers.group_texts([np.insert(*encode(texts), END).astype(np.int32, copy=False)])

    data = peers.shuffled("code", count, form=None).map(pack, input_columns="text", batched=True, remove_columns="text")
    return DataLoader(data, MICRO_BATCH)


def _gigatoken_floor():
    """Its own Parquet reader is the fastest way to feed it."""
    engine = gigatoken.Tokenizer(_folder())
    documents = (engine.encode_files(gigatoken.ParquetFileSource([path]), parallel=False) for path in files("code"))
    return peers.cut(awkward.to_numpy(awkward.flatten(ids)) for ids in documents)


def _fastokens_floor():
    encode = _fastokens()
    blocks = (block for path in files("code") for block in pq.ParquetFile(path).iter_batches(64, use_threads=False))
    return peers.cut(encode(block["text"].to_pylist())[0] for block in blocks)


CASES = {
    "samestep": passing(_samestep),
    "samestep_workers": passing(lambda: _samestep(num_workers=WORKERS), runs=2),
    "datasets_gigatoken": passing(lambda: _datasets(_gigatoken)),
    "datasets_fastokens": passing(lambda: _datasets(_fastokens)),
    "datasets": passing(lambda: _datasets(_transformers, SLOW_PEER_FILES), runs=1),
    "floor": passing(_gigatoken_floor),
    "fastokens_floor": passing(_fastokens_floor, runs=2),
}
