"""The lengths of documents for the balancing cases. Time does not depend on which tokens they hold."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

import samestep
from benchmarks.corpora import made
from benchmarks.setting import TOKENIZER

LONGEST_CHAT = 4096


def chat(count, seed=0):
    return np.random.default_rng(seed).lognormal(np.log(450), 0.9, count).clip(2, LONGEST_CHAT).astype(np.int64)


def code():
    """The tokens in each Python file of torch and transformers."""
    return np.load(made("code-lengths", _write_code) / "lengths.npy")


def rows_of(lengths, vocabulary):
    random = np.random.default_rng(0)
    return [{"input_ids": random.integers(1, vocabulary, length)} for length in lengths]


def _write_code(folder):
    homes = [Path(find_spec(name).origin).parent for name in ("torch", "transformers")]
    texts = [
        path.read_text(encoding="utf-8", errors="replace") for home in homes for path in sorted(home.rglob("*.py"))
    ]
    rows = samestep.tokenize([{"text": text} for text in texts if text], TOKENIZER)
    loader = samestep.Loader(rows, 1, shuffle=False, lanes=1, shuffle_buffer=256, drop_last=False)
    np.save(folder / "lengths.npy", [batch["input_ids"].numel() for batch in loader])
