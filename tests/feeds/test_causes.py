"""Only damage is ever skipped, and every other cause has its own remedy."""

import bz2
import errno
import gzip
import http.client
import io
import json
import lzma
import os
import random
import socket
import tarfile
import urllib.error
import zipfile
import zlib
from pathlib import Path

import botocore.exceptions
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from PIL import Image

from samestep import DataError, Loader
from samestep.errors import Damaged
from samestep.runtime import faults
from tests.support.data import Files, Job


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(faults, "_FIRST_PAUSE", 0)


def throw(error, cause=None):
    raise error from cause


def cut_png():
    Image.frombytes("L", (64, 64), random.Random(0).randbytes(4096)).save(file := io.BytesIO(), "PNG")
    Image.open(io.BytesIO(file.getvalue()[:2000])).load()


def garbled_parquet():
    pq.write_table(pa.table({"a": range(1000)}), file := io.BytesIO())
    pq.ParquetFile(io.BytesIO(b"PAR1" + b"\xff" * 100 + file.getvalue()[104:])).read()


def damage_after_a_reset():
    try:
        throw(ConnectionResetError())
    except OSError:
        raise tarfile.ReadError("unexpected end of data") from None


def http_error(status):
    return urllib.error.HTTPError("http://127.0.0.1/a", status, "", {}, None)


DAMAGE = {
    "cut gzip": lambda: gzip.decompress(gzip.compress(b"a" * 99)[:-9]),
    "no gzip": lambda: gzip.decompress(b"plain text"),
    "zlib": lambda: zlib.decompress(b"plain text"),
    "bz2": lambda: bz2.open(io.BytesIO(b"plain text")).read(),  # noqa: SIM115
    "xz": lambda: lzma.decompress(b"plain text" * 9),
    "zstd": lambda: zstandard.decompress(b"plain text"),
    "tar": lambda: tarfile.open(fileobj=io.BytesIO(b"plain text")),  # noqa: SIM115
    "zip": lambda: zipfile.ZipFile(io.BytesIO(b"plain text")),
    "no parquet": lambda: pq.read_metadata(io.BytesIO(b"plain text")),
    "parquet page": garbled_parquet,
    "unicode": lambda: b"\xff".decode(),
    "json": lambda: json.loads("{"),
    "no image": lambda: Image.open(io.BytesIO(b"plain text")),
    "cut image": cut_png,
    "declared": lambda: throw(RuntimeError(), Damaged()),
}
OTHERS = {
    "reset": (lambda: throw(ConnectionResetError()), "read_retries", 7),
    "503": (lambda: throw(http_error(503)), "read_retries", 7),
    "503 as a missing file": (lambda: throw(FileNotFoundError(), http_error(503)), "read_retries", 7),
    "cut body": (lambda: throw(EOFError(), http.client.IncompleteRead(b"")), "read_retries", 7),
    "damage after a reset": (damage_after_a_reset, "read_retries", 7),
    "bad disk": (lambda: throw(OSError(errno.EIO, "Input/output error")), "read_retries", 7),
    "name server": (lambda: throw(socket.gaierror(socket.EAI_NONAME, "Unknown")), "host name", 7),
    "400": (lambda: throw(FileNotFoundError(), http_error(400)), "status 400", 5),
    "full disk": (lambda: throw(OSError(errno.ENOSPC, "No space left")), "Remove the cause", 5),
    "own OSError": (lambda: throw(OSError("No such model")), "Remove the cause", 5),
    "403": (lambda: throw(http_error(403)), "credentials", 5),
    "permission": (lambda: throw(PermissionError()), "credentials", 5),
    "no credentials": (lambda: throw(botocore.exceptions.NoCredentialsError()), "Renew the credentials", 5),
    "descriptors": (lambda: throw(OSError(errno.EMFILE, "Too many open files")), "ulimit -n", 5),
    "memory": (lambda: bytes(1 << 60), "not enough memory", 1),
    "404": (lambda: throw(http_error(404)), "file is missing", 1),
    "missing file": (lambda: gzip.open("/no/such/file"), "file is missing", 1),  # noqa: SIM115
    "missing library": (lambda: __import__("no_such_library"), "library is missing", 1),
    "bug": (lambda: {}["text"], "Remove the cause", 1),
    "failed cast": (lambda: pa.array(["a"]).cast(pa.int8()), "Remove the cause", 1),
    "closed pipe": (lambda: throw(EOFError()), "Remove the cause", 1),
}


class AnySize(Files):
    marks_fit_any_size = True


def failing_at(ids, fail, sizes=(20, 20), kind=AnySize, **options):
    return kind(sizes, change=lambda row: (row["id"] in ids and fail()) or row, **options)


def ids_of(data, **options):
    return sorted(int(batch["id"]) for batch in Loader(data, 1, skip_bad_units=True, **options))


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_skipped_only_when_asked(name):
    data = failing_at({13}, DAMAGE[name])
    assert ids_of(data) == [*range(13), *range(20, 40)]
    with pytest.raises(DataError, match=r"is damaged\. Set skip_bad_units"):
        list(Loader(data, 1))


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_cause_is_never_skipped_and_has_its_own_remedy(name):
    (fail, remedy, tries), calls = OTHERS[name], []
    with pytest.raises(DataError, match=remedy) as caught:
        ids_of(failing_at({13}, lambda: calls.append(1) or fail()), read_retries=6)
    assert "Set skip_bad_units" not in str(caught.value)
    assert len(calls) == tries


def test_an_error_that_the_whole_loop_runs_under_is_not_taken_for_the_cause():
    try:
        os.stat("/no/checkpoint")  # noqa: PTH116
    except FileNotFoundError:
        assert len(ids_of(failing_at({13}, DAMAGE["json"]))) == 33
    try:
        json.loads("{")
    except ValueError:
        with pytest.raises(DataError, match="KeyError"):
            ids_of(failing_at({13}, OTHERS["bug"][0]))


def test_a_download_that_ends_early_once_costs_no_row():
    fails = [DAMAGE["cut gzip"]]
    assert ids_of(failing_at({13}, lambda: fails and fails.pop()())) == list(range(40))


@pytest.mark.parametrize("seed", range(12))
def test_the_rows_before_damage_are_kept_for_any_piece_size_and_through_any_resume(seed):
    rng = random.Random(seed)
    bad, kind = rng.randrange(30), rng.choice([{}, {"kind": Files, "marks": False}])
    data = failing_at({bad}, DAMAGE["json"], (30, 9, 17), **kind)
    options = {"skip_bad_units": True, "repeat": True, "shuffle_buffer": rng.randint(1, 70), "lanes": rng.randint(1, 3)}
    good = [*range(bad), *range(30, 56)]
    unbroken, _ = Job().run(data, 3 * len(good), **options)
    assert sorted(unbroken) == sorted(3 * good)
    first, state = Job(2).run(data, rng.randrange(len(good)), **options)
    assert first + Job().run(data, len(unbroken) - len(first), state, **options)[0] == unbroken


@pytest.mark.parametrize(("units", "limit"), [(1, 1), (2, 1), (9, 3), (60, 10), (1500, 15)])
def test_many_bad_units_are_an_error(units, limit):
    def with_bad(count):
        return failing_at(set(range(1, 2 * count, 2)), DAMAGE["json"], [2] * units)

    assert len(ids_of(with_bad(limit))) == 2 * units - limit
    if units > limit:
        with pytest.raises(DataError, match=f"{limit + 1} of {units} units are damaged.*at most {limit}.*file-"):
            ids_of(with_bad(limit + 1))


OPTIONS = {"skip_bad_units": True, "repeat": True, "shuffle_buffer": 8}


def test_rows_that_format_1_lost_in_an_outage_come_back_in_the_next_pass():
    # Saved after 9 samples, while three of the four files were out of reach from their third row on.
    golden = json.loads((Path(__file__).parent / "golden/outage.json").read_text())
    data, rest_of_pass = Files([10] * 4), golden["rest of the pass"]
    unbroken, _ = Job().run(data, len(rest_of_pass) + 80, state_of(data, golden["state"]), **OPTIONS)
    assert unbroken[: len(rest_of_pass)] == rest_of_pass
    assert sorted(unbroken[len(rest_of_pass) :]) == sorted(2 * list(range(40)))
    for stop in (1, len(rest_of_pass), len(rest_of_pass) + 3):
        first, state = Job().run(data, stop, state_of(data, golden["state"]), **OPTIONS)
        assert first + Job().run(data, len(unbroken) - stop, state, **OPTIONS)[0] == unbroken


def state_of(data, old_state):
    loader = Loader(data, 1, **OPTIONS)
    loader.load_state_dict(old_state)
    return loader.state_dict()
