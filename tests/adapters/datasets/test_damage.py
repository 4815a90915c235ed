"""Damaged, overwritten and unusually compressed files."""

import bz2
import gzip
import io
import json
import lzma
import os
import random
import tarfile
import zlib

import datasets
import numpy as np
import pyarrow as pa
import pytest
import zstandard
from PIL import Image

from samestep import DataError, Loader, StateError
from samestep.config.source import SourceConfig
from samestep.runtime.progress import listening
from samestep.sources.opening import open_data
from samestep_adapters.datasets.parts import orders
from tests.adapters.datasets.support import configured, load, pieces, read_all, write, write_tar
from tests.support.data import Job

# Each with a decompressor that gives what it can of a file that is cut off.
CODECS = {
    "gz": (gzip.compress, lambda: zlib.decompressobj(31)),
    "bz2": (lambda data: bz2.compress(data, 1), bz2.BZ2Decompressor),
    "xz": (lambda data: lzma.compress(data, preset=0), lzma.LZMADecompressor),
    "zst": (zstandard.compress, lambda: zstandard.ZstdDecompressor().decompressobj()),
}


def rows_of(count, seed=0):
    rng = random.Random(seed)
    return [{"id": number, "text": "t" + rng.randbytes(200).hex()} for number in range(count)]


def lines_of(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def kept(data, column="id", **options):
    return [row[column] for (row,) in Loader(data, 1, collate_fn=list, skip_bad_units=True, shuffle=False, **options)]


@pytest.mark.parametrize("suffix", CODECS)
def test_a_cut_compressed_file_gives_every_whole_line_or_an_error(tmp_path, suffix):
    compress, decompressor = CODECS[suffix]
    whole = compress(lines_of(rows_of(1500)))
    (tmp_path / f"a.jsonl.{suffix}").write_bytes(content := whole[: len(whole) * 7 // 10])
    data = SourceConfig(path="json", data_files=f"{tmp_path}/*")
    good = decompressor().decompress(content).count(b"\n")
    assert good > 500
    for shuffle_buffer in (7, 10_000):
        assert kept(data, shuffle_buffer=shuffle_buffer) == list(range(good))
    with pytest.raises(DataError, match=r"(?s)a\.jsonl.*is damaged"):
        list(Loader(data, 1))


@pytest.mark.parametrize("shuffle_buffer", [3, 10_000])
def test_the_images_before_a_damaged_one_are_kept(tmp_path, shuffle_buffer):
    Image.new("L", (2, 2)).save(file := io.BytesIO(), "PNG")
    images = [{"bytes": b"no image" if number == 13 else file.getvalue(), "path": None} for number in range(20)]
    table = datasets.Dataset.from_dict({"id": range(20), "image": images}).cast_column("image", datasets.Image())
    table.to_parquet(tmp_path / "a.parquet")
    for data in load(tmp_path, "parquet"), load(tmp_path, "parquet").map(lambda row: {"size": row["image"].size}):
        assert kept(data, shuffle_buffer=shuffle_buffer) == list(range(13))


def test_a_batched_map_gets_the_good_rows_of_the_last_batch(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a\n" * 30)[:-4])
    data = datasets.load_dataset("text", data_files=f"{tmp_path}/*", split="train", streaming=True)
    assert kept(data.map(dict, batched=True), "text") == ["a"] * 30


@pytest.mark.parametrize(
    "step",
    [
        lambda data: data.skip(1),
        lambda data: data.shuffle(seed=0).take(1000),
        lambda data: datasets.interleave_datasets([data, data]),
    ],
)
def test_damage_is_not_skipped_where_good_files_would_be_lost_with_it(tmp_path, step):
    for name in "abc":
        path = write(tmp_path / f"{name}.parquet", rows_of(10))
        path.write_bytes(path.read_bytes()[: -9 if name == "b" else None])
    with pytest.raises(DataError, match=r"(?s)b\.parquet.*cannot leave this out"):
        kept(step(load(tmp_path, "parquet")))


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "txt", "parquet"])
@pytest.mark.parametrize("reopened", [False, True])
def test_a_file_that_is_overwritten_at_the_same_size_is_refused(tmp_path, suffix, reopened):
    path = write(tmp_path / f"a.{suffix}", rows_of(3000))
    os.utime(path, (0, 0))
    with Loader(configured(tmp_path, suffix), 1, shuffle_buffer=4, skip_bad_units=True) as loader:
        next(batches := iter(loader))
        if reopened:
            loader.load_state_dict(loader.state_dict())
        content = path.read_bytes()
        path.write_bytes(content[:-999] + content[-999:].replace(b"abc", b"cba"))
        with pytest.raises(DataError, match=rf"a\.{suffix}.*has changed since the run started"):
            list(loader if reopened else batches)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "txt", "parquet"])
def test_a_file_that_is_only_touched_stops_nothing(tmp_path, suffix):
    paths = [write(tmp_path / f"{number}.{suffix}", rows_of(5)) for number in range(40)]
    with Loader(configured(tmp_path, suffix), 1, lanes=2, shuffle_buffer=4) as loader:
        next(batches := iter(loader))
        for second in 1, 2:
            for path in paths:
                os.utime(path, (second, second))
            assert len(list(batches if second == 1 else loader)) == 198 + second


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "txt"])
def test_other_rows_under_the_same_names_and_sizes_are_refused_between_passes(tmp_path, suffix):
    write(tmp_path / f"a.{suffix}", [{"text": "old"}] * 9)
    with Loader(configured(tmp_path, suffix), 1) as loader:
        list(loader)
        state = loader.state_dict()
    write(tmp_path / f"a.{suffix}", [{"text": "new"}] * 9)
    with pytest.raises(StateError, match="content of the files"):
        Loader(configured(tmp_path, suffix), 1).load_state_dict(state)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "txt"])
@pytest.mark.parametrize("damage", ["bad byte", "cut character", "zeros"])
def test_bytes_that_are_no_text_are_damage(tmp_path, suffix, damage):
    for name in "abc":
        content = write(tmp_path / f"{name}.{suffix}", [{"text": "日本"}] * 50).read_bytes()
    bad = {"bad byte": content + b"\xff" + content, "cut character": content + "日".encode()[:2], "zeros": bytes(999)}
    (tmp_path / f"b.{suffix}").write_bytes(bad[damage])
    with Loader(configured(tmp_path, suffix), 1, skip_bad_units=True) as loader:
        assert len(list(loader)) == (100 if damage == "zeros" else 150)


def test_catching_up_in_another_encoding_counts_as_progress(tmp_path):
    write(tmp_path / "a.txt", [{"text": "x" * 9999}] * 300)
    stream, ticks = open_data(configured(tmp_path, "txt", encoding="latin-1")), []
    *_, (_, mark), _ = pieces(stream, 0, 10)
    listening(lambda: ticks.append(1), lambda: list(pieces(stream, 0, 10, mark)))
    assert len(ticks) >= 10


def test_zstd_files_with_a_long_window_and_several_frames_are_read(tmp_path):
    rows = rows_of(600)
    long = zstandard.ZstdCompressionParameters.from_level(1, window_log=31, write_content_size=False)
    with (tmp_path / "a.jsonl.zst").open("wb") as file:
        # A streaming compressor would allocate the window, so one stored block is written by hand.
        content = lines_of(rows[:3])
        file.write(b"\x28\xb5\x2f\xfd\x00\xa8" + (len(content) << 3 | 1).to_bytes(3, "little") + content)
        file.write(b"\x50\x2a\x4d\x18\x01\x00\x00\x00-")  # A skippable frame, as pzstd writes.
        file.write(zstandard.ZstdCompressor(compression_params=long).compress(lines_of(rows[3:])))
    assert zstandard.get_frame_parameters((tmp_path / "a.jsonl.zst").read_bytes()).window_size == 1 << 31
    arguments = {"path": "json", "data_files": f"{tmp_path}/*"}
    features = datasets.Features(id=datasets.Value("int64"), text=datasets.Value("string"))
    assert read_all(SourceConfig(**arguments)) == rows
    assert read_all(datasets.load_dataset(**arguments, features=features, split="train", streaming=True)) == rows


def test_lz4_files_are_read_and_their_damage_is_known(tmp_path):
    content = pa.compress(lines_of(rows_of(900)), "lz4", asbytes=True)
    data = SourceConfig(path="json", data_files=f"{tmp_path}/*")
    (tmp_path / "a.jsonl.lz4").write_bytes(content)
    assert read_all(data) == rows_of(900)
    (tmp_path / "a.jsonl.lz4").write_bytes(content[:-999])
    assert 600 < len(ids := kept(data)) < 900
    assert ids == list(range(len(ids)))


@pytest.mark.parametrize("damage", ["cut in a member", "cut in a header", "cut between members", "garbled header"])
def test_a_damaged_webdataset_shard_is_an_error(tmp_path, damage):
    path = write_tar(tmp_path / "a.tar", rows_of(20))
    content, header = path.read_bytes(), 10 * 1024
    ends = {"cut in a member": header + 600, "cut in a header": header + 100, "cut between members": header}
    path.write_bytes(content[: ends[damage]] if damage in ends else content[:header] + b"?" + content[header + 1 :])
    data = SourceConfig(path="webdataset", data_files=str(path))
    with pytest.raises(DataError, match=r"(?s)a\.tar.*is damaged"):
        list(Loader(data, 1, collate_fn=list))
    assert [each["id"] for each in kept(data, "json")][:9] == list(range(9))


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_a_webdataset_shard_gives_the_rows_of_plain_iteration(tmp_path, suffix):
    with tarfile.open(tmp_path / f"a.{suffix}", "w:gz" if "gz" in suffix else "w") as archive:
        archive.add(tmp_path, "folder", recursive=False)
        for name in ["folder/.hidden.txt", "folder/__meta.txt", *(f"folder/{'é' * n}.txt" for n in (1, 60, 300))]:
            member = tarfile.TarInfo(name)
            member.size = 2
            archive.addfile(member, io.BytesIO(b"hi"))
    data = datasets.load_dataset("webdataset", data_files=f"{tmp_path}/a.{suffix}", split="train", streaming=True)
    assert read_all(data) == list(data)
    assert len(list(data)) == 3


@pytest.mark.parametrize("method", ["permutation", "choice"])
def test_a_resume_is_refused_if_numpy_draws_otherwise(tmp_path, monkeypatch, method):
    write(tmp_path / "a.parquet", rows_of(40))
    files = load(tmp_path, "parquet")
    mixed = datasets.interleave_datasets([files, files], [0.3, 0.7], seed=0)
    data, usual = (
        files.shuffle(seed=0, buffer_size=8).skip(1) if method == "permutation" else mixed,
        np.random.Generator,
    )
    _, state = Job().run(data, 0)
    other = {method: lambda *args, **options: getattr(usual, method)(*args, **options)[::-1]}
    monkeypatch.setattr(orders.np.random, "Generator", type("Generator", (usual,), other))
    with pytest.raises(StateError, match="NumPy"):
        Job().run(data, 1, state)
