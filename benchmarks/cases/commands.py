"""Whole commands, imports included, and the import of samestep itself."""

import json
import subprocess
import sys
from functools import partial
from itertools import islice

from benchmarks.corpora import files
from benchmarks.setting import FOLDER, MICRO_BATCH
from benchmarks.timing import Case, Clock
from samestep import Topology
from samestep.config.build import build_loader
from samestep.config.model import read_config

CONFIG, STATE, STEP = FOLDER / "config.json", FOLDER / "state.json", 100

SCRIPT = """
import datasets, itertools, samestep
data = datasets.load_dataset("parquet", data_files={files}, split="train", streaming=True)
next(itertools.islice(samestep.Loader(data, {micro_batch}), {step} - 1, None))
"""
IMPORT = "import time, torch; start = time.perf_counter(); {}; print(time.perf_counter() - start)"


def prepare():
    section = {"data": {"rows": {"path": "parquet", "data_files": files("rows")}}}
    CONFIG.write_text(
        json.dumps({"train_batch_size": MICRO_BATCH, "gradient_accumulation_steps": 1, "samestep": section})
    )
    sizes = {"micro_batch_size": MICRO_BATCH, "grad_accum_steps": 1, "topology": Topology.of()}
    with build_loader(read_config(CONFIG), None, **sizes) as loader:
        next(islice(loader, STEP - 1, None))
        STATE.write_text(json.dumps(loader.state_dict()))


def _python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout


def _timed(*arguments):
    clock = Clock()
    _python(*arguments)
    return {"seconds": clock.seconds}


def _script():
    return _timed("-c", SCRIPT.format(files=files("rows"), micro_batch=MICRO_BATCH, step=STEP))


def _command(*arguments):
    return Case(partial(_timed, "-m", "samestep", *arguments), runs=2)


def _import(statement):
    return Case(lambda: {"seconds": float(_python("-c", IMPORT.format(statement)))}, runs=2)


CASES = {
    "script": Case(_script, runs=2),
    "check": _command("check", CONFIG, "--ranks", 1),
    "show": _command("show", CONFIG, "--step", STEP),
    "state": _command("state", STATE),
    "import": _import("import samestep"),
    "import_loader": _import("from samestep import Loader"),
}
