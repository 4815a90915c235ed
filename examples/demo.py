"""Trains under DeepSpeed, kills the job, resumes on another rank count, and compares with an unbroken run.

    python examples/demo.py [DATA]

DATA is a file, a folder or a pattern: text files, or JSONL, Parquet or CSV with a "text" column. The job is
deepspeed_train.py with configs/deepspeed.json, on the CPU. The exit status is 1 if the runs differ.
"""

import argparse
import glob
import json
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from demo_corpus import write_corpus

EXAMPLES = Path(__file__).resolve().parent
STEPS, SAVE_EVERY, KILL_AFTER = 20, 10, 13
RANKS, RESUMED_RANKS = 2, 3
LOSS_TOLERANCE = 1e-4  # Another rank count adds up the gradients in another order.
FORMATS = {".jsonl": "json", ".json": "json", ".parquet": "parquet", ".csv": "csv"}
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")

# On a CPU, DeepSpeed would first spend a minute compiling a shared-memory extension that the demo can do without.
# The engine keeps gloo's threads alive, which can abort a finished rank while the interpreter shuts down.
RANK_MAIN = """
import os, runpy, sys, deepspeed
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
runpy.run_path(sys.argv.pop(1), run_name="__main__")
os._exit(0)
"""


def source_for(data):
    """The config's entry for the user's files."""
    path = Path(data).expanduser()
    if path.is_dir():
        files = [file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts)]
    else:
        files = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    files = sorted(file.absolute() for file in files if file.is_file())
    if not files:
        sys.exit(f"There are no files at {data!r}. DATA must be a file, a folder or a pattern.")
    suffixes = [(file.with_suffix("") if file.suffix in COMPRESSIONS else file).suffix.lower() for file in files]
    formats = sorted({FORMATS.get(suffix, "text") for suffix in suffixes})
    if len(formats) > 1:
        sys.exit(f"The files at {data!r} are of several formats, {formats}. Pick one with a pattern: 'web/*.jsonl'.")
    return {"path": formats[0], "data_files": list(map(str, files))}


def launch(folder, ranks, arguments):
    """One process per rank, each with its own log."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
    shared |= {"DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache")}
    shared["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    if sys.platform == "linux":
        shared["GLOO_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, "-c", RANK_MAIN, EXAMPLES / "deepspeed_train.py", "--deepspeed_config", "config.json"]
    processes = []
    for rank in range(ranks):
        environment = os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        with (folder / f"rank{rank}.log").open("w") as log:
            output = subprocess.PIPE if rank == 0 else log
            processes.append(
                subprocess.Popen(command + arguments, cwd=folder, env=environment, stdout=output, stderr=log)
            )
    return processes


def train(folder, ranks, checkpoints, kill_after=None):
    """{step: (digest, loss)} of one job."""
    last = STEPS if kill_after is None else 2 * SAVE_EVERY - 1  # However late the signal, there is one checkpoint.
    processes = launch(folder, ranks, [f"--checkpoints={checkpoints}", f"--steps={last}", f"--save-every={SAVE_EVERY}"])
    steps, killed = {}, threading.Event()

    def read():
        for line in processes[0].stdout:
            if match := re.match(rb"step (\d+) samples (\w+) loss (\S+)", line):
                steps[int(match[1])] = match[2].decode(), float(match[3])
                if int(match[1]) == kill_after:
                    killed.set()
                    for process in processes:
                        process.kill()

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.05)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    reader.join()
    if any(codes) and not killed.is_set():
        rank = next(rank for rank, code in enumerate(codes) if code)
        log = (folder / f"rank{rank}.log").read_text(errors="replace").splitlines()
        sys.exit("\n".join([*log[-30:], f"Rank {rank} failed with status {codes[rank]}."]))
    return steps


def compare(unbroken, killed, resumed):
    """Print the runs side by side, and tell whether they agree."""
    print(f"\n{'step':>4}  {'unbroken run':<22}  {'killed and resumed':<22}  ranks")
    agree = len(unbroken) == STEPS and bool(resumed) and min(resumed) > 1 and set(unbroken) <= {*killed, *resumed}
    for ranks, steps in ((RANKS, killed), (RESUMED_RANKS, resumed)):
        for step in sorted(set(steps) & set(unbroken)):
            (digest, loss), (wanted_digest, wanted_loss) = steps[step], unbroken[step]
            same = digest == wanted_digest and math.isclose(loss, wanted_loss, rel_tol=LOSS_TOLERANCE)
            verdict = "same" if same else "DIFFERENT"
            print(f"{step:>4}  {wanted_digest} {wanted_loss:9.6f}  {digest} {loss:9.6f}  {ranks:>5}  {verdict}")
            agree &= same
        if steps is killed:
            print(f"{'':>4}  -- SIGKILL, then a resume from the last checkpoint --")
    print("\nEvery step trained on the same samples, with the same loss." if agree else "\nThe runs differ.")
    return agree


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", metavar="DATA", help="default: the text of Python's own help pages")
    data = parser.parse_args().data
    config = json.loads((EXAMPLES.parent / "configs" / "deepspeed.json").read_text())
    if data:
        config["samestep"]["data"] = {"data": source_for(data)}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_corpus(folder / "corpus")
        (folder / "config.json").write_text(json.dumps(config))
        print(f"1/3  An unbroken run of {STEPS} steps on {RANKS} ranks", flush=True)
        unbroken = train(folder, RANKS, "unbroken")
        print(f"2/3  The same run, saved at step {SAVE_EVERY} and killed after step {KILL_AFTER}", flush=True)
        killed = train(folder, RANKS, "killed", KILL_AFTER)
        print(f"3/3  Resumed on {RESUMED_RANKS} ranks", flush=True)
        resumed = train(folder, RESUMED_RANKS, "killed")
    return 0 if compare(unbroken, killed, resumed) else 1


if __name__ == "__main__":
    sys.exit(main())
