"""The sizes that `samestep plan` estimates, beside a count of all rows."""

import datasets

import samestep
from benchmarks import heavy, uneven
from benchmarks.setting import SEQ_LENGTH, TOKENIZER
from benchmarks.timing import Case, Clock
from samestep.feeds.stream.estimates import count, estimate
from samestep.feeds.stream.reading import Reading
from samestep.runtime.exchange import LocalExchange
from samestep.runtime.settings import Settings


def _corpora():
    """Each one's format, its files, and those that it is a multiple of."""
    domains, compressed, web = uneven.files("domains"), uneven.files("compressed"), heavy.files("web")
    return [("json", domains, domains), ("json", compressed, compressed), ("parquet", web, web[:1])]


def prepare():
    _corpora()


def _reading(kind, files):
    data = samestep.tokenize(datasets.load_dataset(kind, data_files=files, split="train", streaming=True), TOKENIZER)
    reading = Reading("text", data, Settings(pack=samestep.Pack(SEQ_LENGTH)), 1)
    reading.open()
    return [reading]


def _worst():
    errors, seconds = [], []
    for kind, files, distinct in _corpora():
        readings = _reading(kind, files)
        clock = Clock()
        (size,) = estimate(readings, LocalExchange())
        seconds.append(clock.seconds)
        (whole,) = count(_reading(kind, distinct), 2)
        errors.append(abs(size.tokens / (whole.tokens * len(files) / len(distinct)) - 1))
    return {"share": max(errors), "seconds": max(seconds)}


CASES = {"worst": Case(_worst, runs=1)}
