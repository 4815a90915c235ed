"""The same token documents in token files and in LitData's format, cut into samples."""

import json
from functools import partial

import litdata
import numpy as np
import pyarrow.parquet as pq
import torch

import samestep
import samestep_adapters.datasets.tokens.stream  # noqa: F401  Imported before the clock starts, as litdata is.
from benchmarks import peers
from benchmarks.corpora import files, made
from benchmarks.setting import FOLDER, MICRO_BATCH, SEQ_LENGTH, VOCABULARY
from benchmarks.timing import Case, first_batch, passing
from samestep import Loader, Pack

END = VOCABULARY - 1
STATE = FOLDER / "state-tokens.json"


def prepare():
    for path in (*_folder().iterdir(), *_litdata_folder().iterdir()):
        path.read_bytes()
    samples = sum(path.stat().st_size for path in _folder().glob("*.ds")) // 2 // SEQ_LENGTH
    with _documents() as loader:
        loader.seek(samples * 73 // 100 // MICRO_BATCH * MICRO_BATCH)
        next(iter(loader))
        STATE.write_text(json.dumps(loader.state_dict()))


def _arrays():
    """Each file's tokens, and where its documents end."""
    for path in files("documents"):
        documents = pq.read_table(path)["input_ids"].combine_chunks()
        tokens, ends = documents.flatten().to_numpy().astype(np.uint16), documents.offsets.to_numpy()[1:]
        tokens[ends - 1] = END
        yield tokens, ends


def _folder():
    def write(folder):
        for number, (tokens, ends) in enumerate(_arrays()):
            tokens.tofile(folder / f"{number:04}.ds")
            ends.astype(np.uint64).tofile(folder / f"{number:04}.ds.index")
            (folder / f"{number:04}.bin").hardlink_to(folder / f"{number:04}.ds")

    return made("token-files", write)


def _litdata_folder():
    options = {"chunk_size": SEQ_LENGTH * 8192, "item_loader": litdata.TokensLoader()}
    return peers.litdata_folder("token-files", (torch.from_numpy(tokens) for tokens, _ in _arrays()), **options)


def _litdata():
    data = litdata.StreamingDataset(str(_litdata_folder()), item_loader=litdata.TokensLoader(SEQ_LENGTH), shuffle=True)
    return litdata.StreamingDataLoader(data, batch_size=MICRO_BATCH)


def _documents():
    return Loader(samestep.token_files(_folder() / "*.ds", vocab_size=VOCABULARY), MICRO_BATCH, pack=Pack(SEQ_LENGTH))


def _bare(pack=None, **options):
    data = samestep.token_files(_folder() / "*.bin", "uint16", vocab_size=VOCABULARY, **options)
    return Loader(data, MICRO_BATCH, pack=pack)


def _resumed():
    loader = _documents()
    loader.load_state_dict(json.loads(STATE.read_text()))
    return loader


CASES = {
    "samestep": passing(_documents),
    "rows": passing(partial(_bare, row_tokens=SEQ_LENGTH, filters=[["length", "==", SEQ_LENGTH]]), runs=2),
    "ended": passing(partial(_bare, Pack(SEQ_LENGTH), eos_token_id=END), runs=2),
    "litdata": passing(_litdata),
    "fresh": Case(partial(first_batch, _documents)),
    "resumed": Case(partial(first_batch, _resumed)),
}
