"""The tests' side of a job: starts it, and reads what its ranks recorded."""

import json
import pickle
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

ROOT = Path(__file__).parents[2]
NEWEST = (0, 21)
RELEASE = tuple(int(part) for part in version("megatron-core").split(".")[:2])
HAS_PRETRAIN = RELEASE >= (0, 17)

SEQ_LENGTH, VOCABULARY, GLOBAL_BATCH, ITERATIONS = 16, 512, 8, 6
# These follow configs/megatron.args, and override it.
SMALL_ON_CPU = f"""
    --num-layers 4 --hidden-size 16 --num-attention-heads 2 --seq-length {SEQ_LENGTH} --max-position-embeddings 64
    --micro-batch-size 2 --train-iters {ITERATIONS} --lr 1e-2 --eval-iters 0 --eval-interval 2 --save-interval 3
    --tokenizer-type NullTokenizer --vocab-size {VOCABULARY - (RELEASE < (0, 18))} --num-workers 0
    --global-batch-size {GLOBAL_BATCH} --distributed-backend gloo --transformer-impl local --use-cpu-initialization
    --no-masked-softmax-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion --no-rope-fusion --no-persist-layer-norm
    --no-gradient-accumulation-fusion --no-one-logger
"""
if RELEASE < (0, 20):
    # Their own loader draws from the CPU's generator, which under the shim is also that of dropout.
    SMALL_ON_CPU += "--hidden-dropout 0 --attention-dropout 0"

TP = "--tensor-model-parallel-size 2"
PP = "--pipeline-model-parallel-size 2"
VPP = f"{PP} --num-layers-per-virtual-pipeline-stage 1"
CP = "--context-parallel-size 2"


class Batch(NamedTuple):
    iteration: int
    training: bool
    rank: int
    size: int
    reader: tuple
    arrays: dict


class Loss(NamedTuple):
    iteration: int
    training: bool
    value: float


@dataclass
class Result:
    codes: list
    log: str
    events: list

    def losses(self, start=0, *, training=True):
        return [e for e in self.events if isinstance(e, Loss) and e.training == training and e.iteration >= start]

    def batches(self):
        """Everything that each rank was handed, in a form that compares exactly."""
        return [(*e[:5], _plain(e.arrays)) for e in self.events if isinstance(e, Batch)]

    def steps(self, start=0, *, training=True):
        """Each iteration's samples in the order's sequence. All readers on one data-parallel rank must agree."""
        pulled = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
        for e in self.events:
            if isinstance(e, Batch) and e.training == training and e.iteration >= start:
                rows = [{name: each[i] for name, each in e.arrays.items()} for i in range(len(e.arrays["tokens"]))]
                pulled[e.iteration][e.rank][e.reader[0], e.reader[1] if training else 0].append(list(map(_plain, rows)))
        steps = {}
        for iteration, ranks in sorted(pulled.items()):
            shares = []
            for _, readers in sorted(ranks.items()):
                first, *others = readers.values()
                assert all(other == first for other in others), f"readers disagree in iteration {iteration}"
                shares.append(first)
            steps[iteration] = [row for micro_step in zip(*shares, strict=True) for rows in micro_step for row in rows]
        return steps

    def samples(self, start=0):
        return [sample for step in self.steps(start).values() for sample in step]


def _plain(arrays):
    return {name: (str(array.dtype), np.asarray(array).tolist()) for name, array in arrays.items()}


class Launcher:
    """Runs jobs in processes that fork from one which has imported Megatron under the CPU shim."""

    def __init__(self, cwd):
        self.cwd = cwd
        command = [sys.executable, "-m", "tests.megatron.server"]
        self._server = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def call(self, ranks, function, *arguments, fails=False):
        """Run `function(events_file, *arguments)` on each rank."""
        folder = Path(tempfile.mkdtemp(prefix="job", dir=self.cwd))
        (folder / "call").write_bytes(pickle.dumps((function, arguments)))
        print(json.dumps({"ranks": ranks, "folder": str(folder), "cwd": str(self.cwd)}), file=self._server.stdin)
        self._server.stdin.flush()
        codes = json.loads(self._server.stdout.readline())
        logs = [(folder / f"{rank}.log").read_text() for rank in range(ranks)]
        assert any(codes) == fails, f"exit codes {codes} in {folder}\n" + "\n".join(log[-2500:] for log in logs)
        events = [event for rank in range(ranks) for event in _read_all(folder / f"{rank}.events")]
        return Result(codes, "\n".join(logs), events)

    def pretrain(self, flags, *, ranks=1, provider=None, plugin=True, meddle=None, without=(), fails=False):
        """Run the example script. `provider` replaces its provider; `meddle` runs on each rank before it."""
        lines = [
            (ROOT / "configs/megatron.args").read_text(),
            SMALL_ON_CPU,
            "" if plugin else "--dataloader-type single",
        ]
        argv = " ".join(lines).split()
        for flag in ("--tokenizer-model", *without):
            while flag in argv:
                del argv[argv.index(flag) : argv.index(flag) + 2]
        return self.call(
            ranks, Remote("job.pretrain"), argv + shlex.split(flags), provider, plugin, meddle, fails=fails
        )

    def close(self):
        self._server.communicate()


class Remote:
    """A function of this package by name, with some arguments. Its module is imported only where Megatron is."""

    def __init__(self, name, *args, **kwargs):
        self.name, self.args, self.kwargs = name, args, kwargs

    def __call__(self, *args, vp_stage=None):
        module, name = self.name.split(".")
        function = getattr(import_module(f"tests.megatron.{module}"), name)
        return function(*args, *self.args, **self.kwargs, **({} if vp_stage is None else {"vp_stage": vp_stage}))


def _read_all(path):
    if path.exists():
        with path.open("rb") as file:
            while file.peek():
                yield pickle.load(file)
