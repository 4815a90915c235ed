"""Slow and failing servers, many ranks and the Hub, with the real client libraries on loopback."""

import gzip
import io
import itertools
import json
import os
import pickle
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from email.utils import formatdate
from types import SimpleNamespace

import datasets
import fsspec.asyn
import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch.distributed as dist
import zstandard

from samestep import Loader, Topology
from samestep.config.build import build_loader
from samestep.config.model import Config
from samestep.config.source import SourceConfig
from samestep.errors import DataError, StateError
from samestep.runtime import faults, sharing
from samestep.runtime.torch_internals import default_store
from samestep_adapters.datasets import remote_loading
from samestep_adapters.datasets.tokens import listing
from tests.support.ranks import run_processes
from tests.support.servers import REPO, SECRET, FileServer


def content(suffix, first, count, width=20, **options):
    rng = np.random.default_rng(first)
    rows = [{"id": first + row, "text": "t" + rng.bytes(width).hex()} for row in range(count)]
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), **options)
        return file.getvalue()
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    return zstandard.compress(lines, 1) if suffix.endswith("zst") else lines


def corpus(suffix, files=4, rows=50, folder="data", **options):
    return {f"{folder}/{n:02}.{suffix}": content(suffix, n * rows, rows, **options) for n in range(files)}


def entry(server, protocol, suffix, pattern="data/*"):
    if protocol == "hub":
        server.commit()
        return SourceConfig(path=REPO)
    kind = "parquet" if suffix == "parquet" else "json"
    return SourceConfig(**server.source(protocol, kind, f"{pattern}.{suffix}"))


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


def use_hub(patch, url, folder):
    patch.setattr(datasets.config, "HF_ENDPOINT", url)
    patch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    patch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # That asks another host.
    patch.setattr(datasets.config, "HF_DATASETS_CACHE", folder)
    patch.setattr(huggingface_hub.constants, "ENDPOINT", url)
    patch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(folder))
    patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    patch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10)
    patch.setattr(
        huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # The clients' own retries take real time.
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    with FileServer() as server:
        use_hub(monkeypatch, server.url, tmp_path)
        yield server


@pytest.fixture
def clock(monkeypatch):
    """The retries' pauses pass at once, and are added up in `now`."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, time=time.time)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds + 1e-9)
    monkeypatch.setattr(faults, "time", clock)
    return clock


def is_range(request):
    return "bytes=" in request


@pytest.mark.parametrize(("protocol", "suffix"), [("http", "jsonl.zst"), ("s3", "parquet"), ("hub", "parquet")])
def test_a_retry_goes_on_at_its_byte(server, clock, protocol, suffix):
    server.files = corpus(suffix, files=1, rows=3000, width=4000)
    source, answers = entry(server, protocol, suffix), itertools.cycle([None, None, (503, {}), (500, {})])
    server.fault = lambda request: is_range(request) and next(answers)
    assert sorted(ids(Loader(source, 100, lanes=1, read_retries=2))) == list(range(3000))
    assert clock.now > 1 and sum(server.sent) <= 1.1 * sum(map(len, server.files.values()))


@pytest.mark.parametrize("protocol", ["http", "s3", "hub"])
@pytest.mark.parametrize("is_open", [False, True])
def test_five_minutes_are_bridged_by_default(server, clock, protocol, is_open):
    server.files = corpus("parquet", files=1)
    source = entry(server, protocol, "parquet")
    loader = Loader(source, 10, lanes=1) if is_open else None
    # fsspec retries the commoner statuses itself, in real time.
    server.fault = lambda request: clock.now < 300 and (507, {})
    assert sorted(ids(Loader(source, 10, lanes=1) if loader is None else loader)) == list(range(50))
    assert 300 <= clock.now < 350


def test_an_outage_that_lasts_is_an_error_after_one_series_of_retries(server, clock):
    server.files = corpus("jsonl.zst", files=1)
    loader = Loader(entry(server, "http", "jsonl.zst"), 10)
    server.fault = lambda request: (503, {})
    with pytest.raises(DataError, match="read_retries"):
        list(loader)
    assert 320 < clock.now < 405


@pytest.mark.parametrize(
    ("protocol", "headers"),
    [
        ("hub", lambda: {"RateLimit": '"resolvers";r=0;t=200'}),
        ("http", lambda: {"Retry-After": "200", "RateLimit": '"api";r=9;t=500'}),
        ("http", lambda: {"Retry-After": formatdate(time.time() + 202, usegmt=True)}),
        ("s3", lambda: {"Retry-After": "200"}),
    ],
)
def test_the_server_says_when_to_come_back(server, clock, protocol, headers):
    server.files = corpus("parquet", files=1)
    loader = Loader(entry(server, protocol, "parquet"), 10, lanes=1, read_retries=1)
    server.fault = lambda request: clock.now < 200 and (429, headers())
    assert len(ids(loader)) == 50
    assert 200 < clock.now < 254


@pytest.mark.parametrize(("protocol", "status"), [("s3", 400), ("s3", 416), ("http", 400)])
def test_a_rejected_request_is_an_error_within_seconds(server, clock, protocol, status):
    server.files = corpus("parquet", files=1)
    loader = Loader(source := entry(server, protocol, "parquet"), 10)
    server.fault = lambda request: (status, {})
    for read in (lambda: list(loader), lambda: Loader(source, 10)):
        with pytest.raises(DataError, match=rf"\b{status}\b"):
            read()
    assert clock.now < 8


def test_a_body_that_breaks_off_is_an_outage(server, clock):
    server.files = corpus("parquet", files=1)
    loader = Loader(entry(server, "http", "parquet"), 10, lanes=1)
    server.fault = lambda request: clock.now < 60 and "cut"
    assert len(ids(loader)) == 50


def test_a_wrong_profile_or_host_name_is_an_error_within_seconds(server, clock, monkeypatch):
    options = {"profile": "misspelt", "endpoint_url": server.url}
    with pytest.raises(DataError, match="ProfileNotFound"):
        Loader(SourceConfig(path="parquet", data_files="s3://bucket/*", storage_options=options), 10)

    def resolve(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    with pytest.raises(DataError, match="The host name is unknown"):
        Loader(SourceConfig(path=REPO), 10)
    assert clock.now < 4


def test_credentials_in_urls_stay_out_of_the_store(server, monkeypatch):
    lines, sent = content("jsonl", 0, 10), []
    server.files = {"a.jsonl": lines, "a.jsonl.gz": gzip.compress(lines)}
    monkeypatch.setattr(remote_loading, "has_other_ranks", lambda: True)
    for module in (remote_loading, listing):
        monkeypatch.setattr(module, "shared", lambda question, ask: sent.append(ask()) or sent[-1])
    plain = f"{server.url}/bucket/a.jsonl"
    for url in (plain, f"{plain}.gz?signature={SECRET}", plain.replace("//", f"//user:{SECRET}@")):
        loader = Loader(SourceConfig(path="json", data_files=url), 10)
        assert len(ids(loader)) == 10 and SECRET not in repr(loader.state_dict())
        assert listing._resolved(url, datasets.DownloadConfig()) == [url]
    assert sent and not any(SECRET.encode() in answer for answer in sent)


def test_pauses_longer_than_the_timeout_are_no_stall(server):
    server.files = corpus("parquet", files=1)
    loader, answers = Loader(entry(server, "http", "parquet"), 10, timeout=0.5), [(503, {"Retry-After": "0.8"})]
    server.fault = lambda request: answers and answers.pop()
    assert len(ids(loader)) == 50


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_a_listing_that_fails_loses_no_file_and_blames_no_spelling(server, clock, protocol):
    server.files = {f"data/{n}/a.jsonl": content("jsonl", 10 * n, 10) for n in range(3)}
    source = entry(server, protocol, "jsonl", "data/*/*")
    server.fault = lambda request: "data/1/" in request and clock.now < 5 and (507, {})
    assert sorted(ids(Loader(source, 10))) == list(range(30))
    server.fault = lambda request: "data/1/" in request and (507, {})
    with pytest.raises(DataError, match="The storage or the network is failing"):
        Loader(source, 10, read_retries=1)
    server.fault, server.files = lambda request: None, {}
    with pytest.raises(DataError, match="No file matches"):
        Loader(source, 10)


@pytest.mark.parametrize(("has_map", "workers"), [(False, 0), (True, 0), (True, 1)])
def test_lanes_wait_for_a_server_side_by_side(server, has_map, workers):
    server.files = corpus("parquet", files=8)
    data = datasets.load_dataset(**server.source("s3", "parquet", "data/*"), split="train", streaming=True)
    loader = Loader(data.map(lambda row: {}) if has_map else data, 10, lanes=8, num_workers=workers)
    loader.plan()
    met, server.sent, server.requests, waits = threading.Event(), [], [], []

    def answer_once_four_have_asked(request):
        if len(server.requests) >= 4:
            met.set()
        waits.append(met.wait(10))

    server.fault = answer_once_four_have_asked
    assert sorted(ids(loader)) == list(range(400))
    assert all(waits) and sum(server.sent) <= 1.1 * sum(map(len, server.files.values()))


def test_under_a_map_lanes_that_begin_inside_a_row_group_ask_side_by_side_too(server):
    server.files = corpus("parquet", files=4, rows=4000, width=500)
    data = datasets.load_dataset(**server.source("s3", "parquet", "data/*"), split="train", streaming=True)
    loader, met, waits = Loader(data.map(lambda row: {}), 10, lanes=4, shuffle_buffer=40), threading.Barrier(4), []
    loader.plan()

    def answer_once_all_have_asked(request):
        if "bytes=4-" in request:
            with suppress(threading.BrokenBarrierError):
                waits.append(met.wait(10))

    server.fault = answer_once_all_have_asked
    with loader:
        next(iter(loader))
    assert len(waits) == 4


def test_under_a_map_the_next_round_s_files_are_fetched_during_the_steps(server):
    server.files = corpus("parquet", files=8)
    data = datasets.load_dataset(**server.source("s3", "parquet", "data/*"), split="train", streaming=True)
    with Loader(data.map(lambda row: {}), 10, lanes=1, shuffle=False, shuffle_buffer=100) as loader:
        loader.plan()
        asked = threading.Event()
        server.fault = lambda request: asked.set() if "data/03" in request else None
        next(iter(loader))
        assert asked.wait(10)


def _read_from_google(entry):
    import grpc

    data = datasets.load_dataset(**entry, split="train", streaming=True)

    async def use_grpc():
        # gcsfs keeps such a channel, except to an endpoint without TLS.
        system.channel = grpc.aio.insecure_channel(entry["storage_options"]["endpoint_url"].removeprefix("http://"))
        with suppress(grpc.RpcError):
            await system.channel.unary_unary("/no/method")(b"", timeout=1)

    system = fsspec.filesystem("gs", **entry["storage_options"])
    fsspec.asyn.sync(system.loop, use_grpc)
    data = data.map(lambda row: {"client": fsspec.get_filesystem_class("gs").__module__})
    rows = [row for batch in Loader(data, 10, num_workers=2, collate_fn=list, timeout=30) for row in batch]
    return sorted(row["id"] for row in rows), {row["client"] for row in rows}


def test_workers_read_from_google_beside_a_grpc_channel(server, monkeypatch):
    server.files = corpus("parquet")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    entry = server.source("gs", "parquet", "data/*.parquet")
    assert run_processes(1, _read_from_google, entry, timeout=90) == [(list(range(200)), {"gcsfs.core"})]


@pytest.mark.parametrize(
    ("status", "cause"),
    [(401, "NO_PERMISSION"), (403, "NO_PERMISSION"), (404, "NO_FILE"), *((n, "TRANSIENT") for n in (429, 502, 503))],
)
def test_the_errors_of_gcsfs_are_sorted_by_status(status, cause):
    from gcsfs.retry import validate_response

    with pytest.raises(Exception) as caught:
        validate_response(status, b'{"error": {"message": "No"}}', "bucket/a")
    assert faults.cause_of(caught.value) is faults.Cause[cause]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_server_without_ranges_sends_each_file_once(server, suffix):
    options = {"row_group_size": 100} if suffix == "parquet" else {}
    server.files, server.has_ranges = corpus(suffix, files=2, rows=1000, width=500, **options), False
    loader = Loader(entry(server, "http", suffix), 10)
    assert len(set(loader.plan()[0].readers)) == 1 and loader.plan()[0].lanes > 2
    assert sorted(ids(loader)) == list(range(2000))
    assert sum(server.sent) == sum(map(len, server.files.values()))


def hub_data(way):
    pattern = f"hf://datasets/{REPO}/data/*.parquet"
    return {
        "name": lambda: SourceConfig(path=REPO),
        "pattern": lambda: SourceConfig(path="parquet", data_files=pattern),
        "script": lambda: datasets.load_dataset(REPO, split="train", streaming=True).shuffle(seed=1),
        "script's pattern": lambda: datasets.load_dataset("parquet", data_files=pattern, split="train", streaming=True),
    }[way]()


@pytest.mark.parametrize("way", ["name", "pattern", "script", "script's pattern"])
def test_a_resume_reads_the_saved_commit_and_a_revision_the_latest(server, way):
    server.files, options = corpus("parquet"), {"shuffle_buffer": 16, "lanes": 2}
    first = server.commit()
    with Loader(hub_data(way), 10, **options) as loader:
        trained = ids(itertools.islice(batches := iter(loader), 3))
        state, rest = json.loads(json.dumps(loader.state_dict())), ids(batches)
    assert first in repr(state)
    server.files |= {"data/04.parquet": content("parquet", 200, 50)}
    second = server.commit()
    huggingface_hub.HfFileSystem.clear_instance_cache()  # As after a restart.
    resumed = Loader(hub_data(way), 10, **options)
    resumed.load_state_dict(state)
    assert first in repr(resumed.state_dict())
    assert ids(pickle.loads(pickle.dumps(resumed))) == ids(resumed) == rest
    revised = Loader(hub_data(way), 10, revise_at=30, **options)
    revised.load_state_dict(state)
    assert second in repr(revised.state_dict()) and first not in repr(revised.state_dict())
    assert sorted(trained + ids(revised)) == list(range(250))


def test_a_file_that_a_later_commit_removes_is_found_or_the_commit_is_named(server):
    server.files = corpus("parquet")
    first, loaders = server.commit(), [Loader(hub_data(way), 10) for way in ("name", "script")]
    del server.files["data/00.parquet"]
    server.commit()
    (resumed := Loader(hub_data("name"), 10)).load_state_dict(loaders[0].state_dict())
    assert ids(resumed) == ids(loaders[0])
    with pytest.raises(StateError, match=f"set `revision` to the commit {first}"):
        Loader(hub_data("script"), 10).load_state_dict(state := loaders[1].state_dict())
    data = datasets.load_dataset(REPO, split="train", streaming=True, revision=first).shuffle(seed=1)
    Loader(data, 10).load_state_dict(state)


def test_validation_files_are_read_at_the_saved_commit_and_a_lost_commit_has_a_remedy(server):
    def build(**options):
        source = {"path": REPO, "data_files": "data/*", "validation": "valid/*"}
        config = Config.of({"data": {"web": source}, **options})
        return build_loader(config, None, micro_batch_size=10, grad_accum_steps=1, topology=Topology(0, 1))

    server.files = corpus("parquet") | corpus("parquet", 1, folder="valid")
    first, loader = server.commit(), build()
    next(iter(loader))
    server.files |= corpus("parquet", 2, folder="valid")
    server.commit()
    (resumed := build()).load_state_dict(state := loader.state_dict())
    assert [len(ids(*each.validation().values())) for each in (loader, resumed)] == [50, 50]
    del server.commits[first]
    with pytest.raises(DataError, match="set `revise_at`"):
        build().load_state_dict(state)
    (revised := build(revise_at=10)).load_state_dict(state)
    assert len(ids(revised)) == 190


def _start(url, folder, sources):
    """Opens each source and plans its first pass."""
    use_hub(pytest.MonkeyPatch(), url, folder / str(os.getpid()))
    loaders = [Loader(source, 2) for source in sources]
    return [(loader.plan()[0].lanes, loader.state_dict()["checksum"]) for loader in loaders]


def _start_and_share(url, folder, sources):
    sent, publish = [], sharing._Turn._publish
    sharing._Turn._publish = lambda turn, answer: sent.append(answer) or publish(turn, answer)
    started = _start(url, folder, sources)
    assert not any(SECRET.encode() in answer for answer in sent)
    rank, calls = dist.get_rank(), []

    def ask(question, answer):
        return sharing.shared(question, lambda: calls.append(question) or answer)

    assert ask("large", bytes(9 << 20)) == bytes(9 << 20)
    again = [ask("again", f"{turn} {rank}".encode()) for turn in range(2)]
    assert [each[:1] for each in again] == [b"0", b"1"]
    if rank == 0:
        ask("alone", b"old")
    dist.barrier()
    time.sleep(0.05 * (rank == 0))
    assert ask("alone", b"new") == b"new"
    sharing._DEAD_AFTER_SECONDS = 0.2
    if rank == 0:
        with pytest.raises(ZeroDivisionError):
            sharing.shared("fails", lambda: 1 / 0)
        assert sharing._Turn(default_store(), "dies").is_mine
        default_store().set("rank 0 was first", "")
    else:
        default_store().wait(["rank 0 was first"])
        assert (ask("fails", b"own"), ask("dies", b"own")) == (b"own", b"own")
    return started, again, calls


def _read_in_workers(entry):
    """A forked worker reads the first rows that the ranks compare, and chooses the held-out ones."""
    data = datasets.load_dataset(**entry, split="train", streaming=True).filter(lambda row: row["id"] % 2)
    with Loader(data, 5, num_workers=1, holdout=20, lanes=2) as loader:
        return ids(loader)


def test_forked_workers_share_their_requests_too(server):
    server.files = corpus("parquet")
    entry = server.source("s3", "parquet", "data/*")
    (alone,) = run_processes(1, _read_in_workers, entry)
    requests, server.requests = server.requests, []
    assert sorted(itertools.chain(*run_processes(2, _read_in_workers, entry))) == sorted(alone)
    assert len(alone) == 80
    # Each rank's own call of load_dataset reads a footer.
    assert sum(map(is_range, server.requests)) <= sum(map(is_range, requests)) + 2


def test_requests_at_the_start_do_not_grow_with_the_ranks(server, tmp_path):
    server.files = corpus("parquet", 20, row_group_size=10, width=2000) | corpus("jsonl", 3, 400, "text", width=500)
    server.commit()
    sources = [entry(server, "s3", "parquet"), entry(server, "http", "jsonl", "text/*")]
    sources.append(SourceConfig(path=REPO, data_files="data/*.parquet", token=SECRET))
    (alone,) = run_processes(1, _start, server.url, tmp_path, sources)
    requests, server.requests = server.requests, []
    started, again, calls = zip(*run_processes(3, _start_and_share, server.url, tmp_path, sources), strict=True)
    assert list(started) == [alone] * 3 and list(again) == [again[0]] * 3
    assert Counter(itertools.chain(*calls)) == {"large": 1, "again": 2, "alone": 2, "fails": 2, "dies": 2}
    # A rank that has not listed the Hub's files itself may be the one that asks for their sizes.
    assert sum(map(is_range, server.requests)) == sum(map(is_range, requests)) > 20
    assert len(server.requests) <= len(requests) + 3
