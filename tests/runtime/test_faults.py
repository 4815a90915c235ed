import gc
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from torch.utils.data import DataLoader

from samestep import DataError, Loader, prepare
from samestep.errors import Damaged
from tests.support.data import KINDS, Files, Job, Rows, open_parquet, parquet_stream, samples_of

ROOT = Path(__file__).parents[2]


def failing(flag, error, at=13):
    """A transform that raises at one row while a file exists, and removes the file if the error is a passing one."""
    flag.touch()

    def change(row):
        if row["id"] == at and flag.exists():
            if isinstance(error, ConnectionError):
                flag.unlink()
            raise error
        return row

    return change


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_passing_error_is_retried_at_the_same_row(tmp_path, kind, num_workers):
    data = KINDS[kind](failing(tmp_path / "flag", ConnectionResetError()))
    assert (
        Job(1, 4, 1, num_workers).run(data, 10, shuffle_buffer=6)[0]
        == (Job(1, 4).run(KINDS[kind](), 10, shuffle_buffer=6)[0])
    )
    assert not (tmp_path / "flag").exists()


@pytest.mark.parametrize(("kind", "place"), [("indexed", "row 13"), ("stream", "file-0 at or after row 12")])
@pytest.mark.parametrize("error", [ValueError("bad value"), OSError("bad disk")])
@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_lasting_error_names_its_place_and_the_last_state_still_resumes(tmp_path, kind, place, error, num_workers):
    data, options = KINDS[kind](failing(tmp_path / "flag", error)), {"shuffle": False, "shuffle_buffer": 6}
    loader, trained = Loader(data, 2, num_workers=num_workers, read_retries=1, **options), []
    with pytest.raises(DataError, match=rf"(?s){place}.*{error}.*in change\n"):
        for batch in loader:
            trained += samples_of(batch)
    (tmp_path / "flag").unlink()
    trained += Job(2, 1).run(data, 20 - len(trained) // 2, loader.state_dict(), **options)[0]
    assert trained == Job().run(data, 40, **options)[0]


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_credentials_in_the_url_of_an_error_are_left_out(tmp_path, kind):
    error = ValueError("cannot get https://me:s3cret@example.org/a.png?signature=s3cret")
    with pytest.raises(DataError, match=r"https://example\.org/a\.png") as caught:
        list(Loader(KINDS[kind](failing(tmp_path / "flag", error)), 2))
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


def test_a_corrupt_parquet_file_is_named_on_every_rank(tmp_path):
    parquet_stream(tmp_path, [20, 20, 20])
    path = tmp_path / "01.parquet"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match=r"01\.parquet"):
        Job(3).run(open_parquet(tmp_path), 20)
    trained, _ = Job(2).run(open_parquet(tmp_path), 20, skip_bad_units=True)
    assert sorted(trained) == [*range(20), *range(40, 60)]


@pytest.mark.parametrize("stop", [2, 12, 13, 20])
def test_a_skipped_unit_is_recorded_and_stays_skipped_until_its_pass_ends(tmp_path, stop):
    data = Files([20, 20], change=failing(tmp_path / "flag", Damaged()))
    options = {"skip_bad_units": True, "shuffle_buffer": 6, "repeat": True}
    unbroken, _ = Job(1, 2).run(data, 40, **options)
    assert sorted(unbroken[:32]) == [*range(12), *range(20, 40)]
    first, state = Job(2, 1).run(data, stop, **options)
    assert first + Job(1, 1, 1, 2).run(data, 80 - 2 * stop, state, **options)[0] == unbroken
    if stop > 12:
        assert [bad[1:3] for bad in state["sources"][0]["bad_units"]] == [[0, 12]]
        (tmp_path / "flag").unlink()
        healed = first + Job().run(data, 120 - 2 * stop, state, **options)[0]
        assert healed[:32] == unbroken[:32]
        assert set(range(12, 20)) < set(healed[32:])


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_a_killed_worker_is_an_error(kind):
    def die(row):
        return os.kill(os.getpid(), signal.SIGKILL) if row["id"] == 13 else row

    with pytest.raises(DataError, match="worker has died"):
        list(Loader(KINDS[kind](die), 2, num_workers=2, shuffle_buffer=6))


def test_a_worker_killed_while_it_sends_a_block_is_an_error():
    def die_soon(row):
        threading.Thread(target=die_when_writing).start()
        return {"id": bytes(200 << 20)}

    def die_when_writing():
        main = threading.main_thread().ident
        while sys._current_frames()[main].f_code.co_name != "_send":
            time.sleep(0.001)
        time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(DataError, match="worker has died"):
        list(Loader(Files([1], change=die_soon), 1, num_workers=1, timeout=60))


def test_a_stuck_worker_gives_a_timeout_that_names_the_unit():
    with pytest.raises(DataError, match=r"read nothing for 0.5 s, near row 0 of file-0"):
        list(Loader(Files([4], change=lambda row: time.sleep(60)), 1, num_workers=1, timeout=0.5))


def test_threads_that_hang_on_storage_give_a_timeout_and_let_the_process_end():
    code = """
import time, samestep, samestep.feeds.stream.readers
from tests.support.data import Files
samestep.feeds.stream.readers._GRACE_SECONDS, Files.pure = 0.2, True
list(samestep.Loader(Files([4, 4], change=lambda row: time.sleep(1000)), 1, num_workers=2, timeout=0.5))
"""
    job = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200, cwd=ROOT)
    assert "DataError: A worker has read nothing" in job.stderr


def test_a_stuck_worker_of_indexed_data_gives_a_timeout():
    with pytest.raises(DataError, match="read nothing for 1 s"):
        list(Loader(Rows(lambda row: time.sleep(3)), 1, num_workers=1, timeout=1))


@contextmanager
def nothing_left_behind():
    def resources():
        me = psutil.Process()
        return {child.pid for child in me.children()}, set(threading.enumerate()), me.num_fds()

    gc.collect()
    gc.disable()
    try:
        children, threads, descriptors = resources()
        yield
        for _ in range(100):  # torch's queues close their pipes from a thread.
            now = resources()
            if now[0] <= children and now[1] <= threads and now[2] <= descriptors:
                return
            time.sleep(0.05)
        pytest.fail(f"{(children, threads, descriptors)} became {now}")
    finally:
        gc.enable()


def leave_by_break(loader):
    for _ in loader:
        break


def leave_by_close(loader):
    next(batches := iter(loader))
    loader.close()
    return batches


def leave_by_ctrl_c(loader):
    with pytest.raises(KeyboardInterrupt) as caught:
        for _ in loader:
            signal.raise_signal(signal.SIGINT)
    return caught


@pytest.mark.parametrize("leave", [leave_by_break, leave_by_close, leave_by_ctrl_c, list])
@pytest.mark.parametrize(
    ("kind", "num_workers"), [("prepared", 2), ("indexed", 2), ("arrow", 0), ("arrow", 2), ("python", 2)]
)
def test_leaving_a_loop_leaves_no_process_thread_or_descriptor(tmp_path, leave, kind, num_workers):
    stream = parquet_stream(tmp_path, [30, 30, 30], row_group_size=30)
    options = {"num_workers": num_workers, "collate_fn": len}
    if kind == "prepared":
        loader = prepare(DataLoader(Rows(), 2, **options))
    else:
        data = {"indexed": Rows(), "arrow": stream, "python": stream.map(lambda row: row)}[kind]
        loader = Loader(data, 2, shuffle_buffer=6, **options)
    leave_by_break(loader)  # Whatever a library sets up once.
    with nothing_left_behind():
        kept = leave(loader)
    del kept
