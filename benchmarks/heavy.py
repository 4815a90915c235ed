"""Corpora that are costly to start on. Most are one file, and links to it make up gigabytes."""

import gzip
import io
import json
import tarfile

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.corpora import raw_text, written
from benchmarks.setting import SHRINK, SMALL


def files(name):
    return written(name, *_WRITERS[name])


def _texts(count, median, sigma):
    text, random = raw_text(), np.random.default_rng(0)
    lengths = random.lognormal(np.log(median), sigma, count).astype(int).clip(1, len(text) // 2)
    return [text[start : start + n] for start, n in zip(random.integers(len(text) - lengths), lengths, strict=True)]


def _lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def _jpegs():
    """Noise of 500 x 375 pixels, at the quality that gives ImageNet's mean of 112 kB."""
    random = np.random.default_rng(0)
    for _ in range(128 if SMALL else 1000):
        file = io.BytesIO()
        Image.fromarray(random.integers(256, size=(375, 500, 3), dtype=np.uint8)).save(file, "JPEG", quality=75)
        yield file.getvalue()


def _write_tar(folder):
    with tarfile.open(folder / "part-0.tar", "w") as archive:
        for number, content in enumerate(_jpegs()):
            member = tarfile.TarInfo(f"{number}.jpg")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def _write_images(folder):
    schema = datasets.Features({"jpg": datasets.Image()}).arrow_schema
    table = pa.table({"jpg": [{"bytes": content, "path": None} for content in _jpegs()]}, schema)
    pq.write_table(table, folder / "part-0.parquet", 100)  # As the Hugging Face Hub writes images.


def _books():
    return _texts(256 // SHRINK, 900_000, 0.5)


def _write_web(folder):
    pq.write_table(pa.table({"text": _texts(10_000 // SHRINK, 2500, 1)}), folder / "part-0.parquet", 1000)


def _write_numbers(folder):
    for number in range(64):
        scores = np.random.default_rng(number).integers(10_000, size=250_000)
        pq.write_table(pa.table({"score": scores}), folder / f"part-{number:02}.parquet", 10_000)


def _write_gzip(folder):
    (folder / "part-0.jsonl.gz").write_bytes(gzip.compress(_lines(_texts(8000 // SHRINK, 2500, 1))))


_WRITERS = {
    "jpeg_tar": (_write_tar, 128),
    "jpeg_parquet": (_write_images, 128),
    "books_jsonl": (lambda folder: (folder / "part-0.jsonl").write_bytes(_lines(_books())), 128),
    "books_parquet": (lambda folder: pq.write_table(pa.table({"text": _books()}), folder / "part-0.parquet"), 128),
    "web": (_write_web, 128),
    "numbers": (_write_numbers, None),
    "gzip": (_write_gzip, 16),
}
