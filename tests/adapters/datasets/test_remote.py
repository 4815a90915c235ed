"""Files on a real S3 server, and behind HTTP, both on loopback."""

import gzip
import logging
import threading
import traceback
import zipfile
from itertools import product
from pathlib import Path

import boto3
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec import AbstractFileSystem, register_implementation
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from samestep import Loader, token_files
from samestep.config.source import SourceConfig
from samestep.errors import DataError, SamestepError
from samestep.runtime import faults
from samestep.sources.opening import open_data
from tests.adapters.datasets.support import FORMATS, bag, check_marks, configured, load, read_all, write, write_tar
from tests.support.ranks import run_threads
from tests.tokens import test_token_files as token_tests

SECRET = "not-a-real-secret"


class Server:
    """moto's S3, which counts the requests and bytes of the objects that it serves, and can be made to fail."""

    def __init__(self):
        self._app = DomainDispatcherApplication(create_backend_app)
        self.sent, self.failures, self.answer = [], 0, None
        self.http = make_server("127.0.0.1", 0, self, threaded=True)
        self.url = f"http://127.0.0.1:{self.http.server_port}"
        self.options = {"key": "testing", "secret": SECRET, "endpoint_url": self.url}

    def __call__(self, environ, start_response):
        is_download = environ["REQUEST_METHOD"] == "GET" and "." in environ["PATH_INFO"]
        if is_download and self.answer and (body := self.answer(start_response)) is not None:
            return body
        if is_download and self.failures:
            self.failures -= 1
            start_response("409 Conflict", [])
            return [b"<Error><Code>OperationAborted</Code><Message>Try again</Message></Error>"]
        body = b"".join(self._app(environ, start_response))
        self.sent += [len(body)] * is_download
        return [body]


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setattr(logging.getLogger("werkzeug"), "disabled", True)
        server = Server()
        patch.setenv("AWS_ENDPOINT_URL", server.url)
        server.client = boto3.client(
            "s3", endpoint_url=server.url, aws_access_key_id="testing", aws_secret_access_key=SECRET
        )
        thread = threading.Thread(target=server.http.serve_forever, daemon=True)
        thread.start()
        server.client.create_bucket(Bucket="bucket")
        yield server
        server.http.shutdown()
        thread.join()


def upload(server, folder, suffix, files=3, rows=1500, row_group_size=300):
    """A config entry for new files of random text, their rows, and their size."""
    rng, expected, size = np.random.default_rng(0), [], 0
    for file in range(files):
        batch = [{"id": file * rows + row, "text": "t" + rng.bytes(300).hex()} for row in range(rows - file)]
        content = write(folder / f"{file:02}.{suffix.removesuffix('.gz')}", batch, row_group_size).read_bytes()
        content = gzip.compress(content, 1) if suffix.endswith(".gz") else content
        server.client.put_object(Bucket="bucket", Key=f"{folder.name}/{file:02}.{suffix}", Body=content)
        expected += [{"text": row["text"]} for row in batch] if suffix == "txt" else batch
        size += len(content)
    path, pattern = FORMATS[suffix.removesuffix(".gz")], f"s3://bucket/{folder.name}/*.{suffix}"
    return SourceConfig(path=path, data_files=pattern, storage_options=server.options), expected, size


@pytest.mark.parametrize(
    ("suffix", "shape"),
    [
        *((suffix, {}) for suffix in ["parquet", "jsonl", "jsonl.gz", "csv", "txt"]),
        ("parquet", {"files": 1, "rows": 6000, "row_group_size": 6000}),
        ("parquet", {"files": 64, "rows": 70}),
    ],
)
def test_three_ranks_fetch_each_byte_about_once(server, tmp_path, suffix, shape):
    source, expected, size = upload(server, tmp_path, suffix, **shape)
    server.sent.clear()

    def rank(topology):
        with Loader(source, 64, collate_fn=list, drop_last=False, topology=topology) as loader:
            return [row for batch in loader for row in loader.gather(batch)]

    assert bag(run_threads(3, rank)[0]) == bag(expected)
    samples_for_types = 3 * {"csv": 2_300_000, "jsonl.gz": 3 * gzip.READ_BUFFER_SIZE}.get(suffix, 0)
    assert 0.95 * size <= sum(server.sent) <= 1.1 * size + samples_for_types


@pytest.mark.parametrize(("suffix", "width"), [("csv", 1), ("csv", 1600), ("jsonl", 1)])
def test_a_state_resumes_after_a_move_to_a_bucket_whatever_lies_late_in_a_file(server, tmp_path, suffix, width):
    rows = [{"id": n, "answer": "yes" if n == 1500 else n, "text": "w" * width} for n in range(2000)]
    rows[1500] |= {"rare": 1} if suffix == "jsonl" else {}
    key = f"{tmp_path.name}/a.{suffix}"
    server.client.put_object(Bucket="bucket", Key=key, Body=write(tmp_path / f"a.{suffix}", rows).read_bytes())
    moved = SourceConfig(path=FORMATS[suffix], data_files=f"s3://bucket/{key}", storage_options=server.options)
    options = {"shuffle_buffer": 64, "collate_fn": lambda rows: (rows[0]["id"], rows[0]["answer"])}
    with Loader(configured(tmp_path, suffix), 1, **options) as here, Loader(moved, 1, **options) as there:
        next(batches := iter(here))
        there.load_state_dict(here.state_dict())
        assert list(there) == list(batches)


def test_a_script_s_own_data_set_is_read_in_workers_with_its_own_credentials(server, tmp_path):
    _, expected, size = upload(server, tmp_path, "parquet")
    data = load(f"s3://bucket/{tmp_path.name}", "parquet", storage_options=server.options).map(lambda row: {})
    local = load(tmp_path, "parquet")  # In datasets, this takes the options away from all other Parquet data.
    server.sent.clear()
    with Loader(data, 3, collate_fn=list, num_workers=2) as loader:
        assert bag(row for batch in loader for row in batch) == bag(expected)
    assert sum(server.sent) <= 1.1 * size
    assert open_data(data).files() == open_data(local).files()


def test_a_file_system_without_range_requests_does_not_read_ahead(tmp_path):
    fetched = []

    class Buffered(AbstractFileSystem):
        """Reads through fsspec's buffered files, as the Hugging Face Hub's file system does."""

        protocol = "buffered"

        def ls(self, path, detail=True, **options):
            return LocalFileSystem().ls(path, detail)

        def _open(self, path, mode="rb", **options):
            file = AbstractBufferedFile(self, path, mode, **options)
            file.cache.fetcher = lambda start, end: fetched.append(Path(path).read_bytes()[start:end]) or fetched[-1]
            return file

    register_implementation("buffered", Buffered, clobber=True)
    rows = [{"id": number} for number in range(4000)]
    path = write(tmp_path / "a.parquet", rows, row_group_size=1000)
    assert read_all(SourceConfig(path="parquet", data_files=f"buffered://{path}")) == rows
    assert sum(map(len, fetched)) <= 1.1 * path.stat().st_size


def test_small_row_groups_share_a_request(server, tmp_path):
    source, expected, _ = upload(server, tmp_path, "parquet", files=1, rows=256, row_group_size=2)
    server.sent.clear()
    assert read_all(source) == expected
    assert len(server.sent) < 10
    check_marks(source, most=2)


def test_a_passing_failure_is_retried_and_a_missing_file_is_named(server, tmp_path):
    source, expected, _ = upload(server, tmp_path, "jsonl", files=2, rows=20)
    server.failures = 1
    with Loader(source, 1, collate_fn=list) as loader:
        server.failures = 1
        assert bag(row for (row,) in loader) == bag(expected)
    assert server.failures == 0
    stream = open_data(source)
    server.client.delete_object(Bucket="bucket", Key=f"{tmp_path.name}/01.jsonl")
    with pytest.raises(DataError, match=r"s3://bucket/.*/01\.jsonl"):
        read_all(stream)


def test_credentials_stay_out_of_names_states_and_errors(server, tmp_path):
    source, expected, _ = upload(server, tmp_path, "jsonl", files=1, rows=5)
    place = {"Bucket": "bucket", "Key": f"{tmp_path.name}/00.jsonl"}
    server.client.put_object_acl(ACL="public-read", **place)
    signed = SourceConfig(path="json", data_files=f"{server.url}/bucket/{place['Key']}?signature={SECRET}")
    streams, shown = [open_data(source), open_data(signed)], []
    for stream in streams:
        assert read_all(stream) == expected
        shown += [stream.identity(), stream.files(), stream.unit_name(0), Loader(stream, 1).state_dict()]
    server.client.delete_object(**place)
    wrong = SourceConfig(path="json", data_files="s3://bucket/a.jsonl", storage_options={**server.options, "x": SECRET})
    for data in [*streams, signed, wrong]:
        with pytest.raises(SamestepError) as caught:
            read_all(data)
        shown += traceback.format_exception(caught.value)
    assert SECRET not in repr(shown)


def test_credentials_stay_out_of_webdataset_errors(server, tmp_path):
    place = {"Bucket": "bucket", "Key": f"{tmp_path.name}/0.tar"}
    server.client.put_object(ACL="public-read", Body=write_tar(tmp_path / "0.tar", [{"a": 1}]).read_bytes(), **place)
    stream = open_data(SourceConfig(path="webdataset", data_files=f"{server.url}/bucket/{place['Key']}?sig={SECRET}"))
    assert [row["json"] for row in read_all(stream)] == [{"a": 1}]
    server.client.delete_object(**place)
    with pytest.raises(DataError, match=r"0\.tar") as caught:
        list(Loader(stream, 1, read_retries=0))
    assert SECRET not in repr(traceback.format_exception(caught.value))


def publish(server, folder, protocol, suffix, seed=0):
    """A config entry for an object that takes several requests. Its size does not depend on the seed."""
    rng, path = np.random.default_rng(seed), folder / f"a.{suffix}"
    rows = [{"id": number, "text": "t" + rng.bytes(2000).hex()} for number in range(1500)]
    if suffix == "parquet":
        table = pa.Table.from_pylist(rows)
        pq.write_table(table, path, 100, compression="none", use_dictionary=False, write_statistics=False)
    elif suffix == "tar":
        write_tar(path, rows[:100])
    elif suffix == "jsonl.zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.write(write(folder / "a.jsonl", rows), "a.jsonl")
    else:
        content = write(folder / "a.jsonl", rows).read_bytes()
        path.write_bytes(gzip.compress(content, 0) if suffix.endswith(".gz") else content)
    key = f"{folder.name}/{path.name}"
    server.client.put_object(Bucket="bucket", Key=key, Body=path.read_bytes(), ACL="public-read")
    kind = {"parquet": "parquet", "tar": "webdataset"}.get(suffix, "json")
    if protocol == "http":
        return SourceConfig(path=kind, data_files=f"{server.url}/bucket/{key}")
    return SourceConfig(path=kind, data_files=f"s3://bucket/{key}", storage_options=server.options)


@pytest.mark.parametrize(
    ("protocol", "suffix", "reopened"),
    [
        *product(["s3", "http"], ["jsonl", "jsonl.gz", "parquet"], [False, True]),
        ("http", "tar", True),
        ("http", "jsonl.zip", True),
    ],
)
def test_an_object_that_is_overwritten_at_the_same_size_is_refused(server, tmp_path, protocol, suffix, reopened):
    source, options = publish(server, tmp_path, protocol, suffix), {"collate_fn": list, "shuffle_buffer": 8}
    with Loader(source, 4, lanes=1, skip_bad_units=True, **options) as loader:
        next(batches := iter(loader))
        if reopened:
            loader.load_state_dict(loader.state_dict())
        publish(server, tmp_path, protocol, suffix, seed=1)
        with pytest.raises(DataError, match="has changed since the run started"):
            list(loader if reopened else batches)
    assert len(next(iter(Loader(source, 4, **options)))) == 4


def refusal(status, code):
    def answer(start_response):
        start_response(status, [])
        return [f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode()]

    return answer


def cut_body(start_response):
    start_response("206 Partial Content", [("Content-Length", "99999"), ("Connection", "close")])
    return [b"\x1f\x8b"]


@pytest.mark.parametrize(
    ("protocol", "answer", "remedy"),
    [
        ("http", refusal("503 Service Unavailable", "SlowDown"), "read_retries"),
        ("http", refusal("403 Forbidden", "AccessDenied"), "Renew the credentials"),
        ("http", cut_body, "read_retries"),
        ("s3", refusal("409 Conflict", "OperationAborted"), "read_retries"),
        ("s3", refusal("400 Bad Request", "ExpiredToken"), "Renew the credentials"),
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl.gz", "parquet"])
def test_an_outage_is_bridged_or_raised_and_never_skipped(
    server, tmp_path, monkeypatch, protocol, answer, remedy, suffix
):
    stream = open_data(publish(server, tmp_path, protocol, suffix))
    monkeypatch.setattr(faults, "_FIRST_PAUSE", 0)
    monkeypatch.setattr(server, "answer", answer)
    with pytest.raises(DataError, match=remedy):
        list(Loader(stream, 100, skip_bad_units=True))
    answers = [answer, answer, None, answer]
    server.answer = lambda start_response: (
        next_answer(start_response) if answers and (next_answer := answers.pop()) else None
    )
    batches = Loader(stream, 100, skip_bad_units=True)
    assert sorted(number for batch in batches for number in batch["id"].tolist()) == list(range(1500))
    assert not answers


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    ("protocol", "suffix", "place"),
    [("s3", "jsonl.gz", r"row 0 of .*a\.jsonl"), ("http", "jsonl", "the start of the files of 'data'")],
)
def test_a_server_that_stalls_gives_an_error_without_workers(server, tmp_path, monkeypatch, protocol, suffix, place):
    loader, released = Loader(publish(server, tmp_path, protocol, suffix), 1, timeout=1), threading.Event()
    monkeypatch.setattr(server, "answer", lambda start_response: released.wait(60) and None)
    with pytest.raises(DataError, match=f"read nothing for 1 s, near {place}"):
        next(iter(loader))
    released.set()


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_three_ranks_fetch_token_files_by_range_and_about_once(server, tmp_path, scheme):
    rows = token_tests.documents(1500, longest=4000)
    (token_tests.megatron if scheme == "s3" else token_tests.llm_c)(tmp_path, "a", rows)
    for path in tmp_path.iterdir():
        key = f"{tmp_path.name}/{path.name}"
        server.client.put_object(Bucket="bucket", Key=key, Body=path.read_bytes(), ACL="public-read")
    url = f"s3://bucket/{tmp_path.name}/*" if scheme == "s3" else f"{server.url}/bucket/{tmp_path.name}/a.bin"
    options = {"storage_options": server.options} if scheme == "s3" else {"eos_token_id": token_tests.END}
    source = token_files(url, **options)
    server.sent.clear()

    def rank(topology):
        with Loader(source, 64, collate_fn=list, drop_last=False, lanes=3, topology=topology) as loader:
            return [row["input_ids"] for batch in loader for row in loader.gather(batch)]

    assert sorted(run_threads(3, rank)[0]) == sorted(rows)
    assert sum(server.sent) <= 1.15 * (tmp_path / "a.bin").stat().st_size
