"""`make gpu-check`: runs samestep on this machine's GPUs, with the torch and transformers that are installed."""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib import metadata

PACKAGES = ("torch", "transformers", "accelerate", "datasets", "samestep")
ENVIRONMENT = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # Deterministic matrix products need it.
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "NCCL_IB_DISABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument("only", nargs="*", help="run only the checks and measurements with these words in their names")
    only = parser.parse_args().only
    print(describe_machine(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        # Each launch also resumes the checkpoints of the one before it.
        failed = [ranks for ranks in (2, 1) if launch(ranks, folder, only)]
    sys.exit(f"The check has failed on {' and '.join(map(str, failed))} rank(s)." if failed else 0)


def describe_machine():
    try:
        versions = ", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES)
    except metadata.PackageNotFoundError as error:
        sys.exit(
            f'{sys.executable} lacks {error.name}. Run pip install ".[datasets,transformers]" with it, or name '
            "another Python: make gpu-check PYTHON=..."
        )
    import torch

    if not torch.cuda.is_available():
        sys.exit(
            f"This check needs an NVIDIA GPU, and torch {torch.__version__} in {sys.executable} finds none. "
            "Without one, `make test` runs the same checks on the CPU."
        )
    return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}; Python {sys.version.split()[0]}, {versions}"


def launch(ranks, folder, only):
    from tests.support.ranks import free_port

    torchrun = ["torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    command = [sys.executable, "-m", *torchrun, f"--master-port={free_port()}", "-m", "tests.gpu.rank", folder, *only]
    return subprocess.run(command, env=os.environ | ENVIRONMENT).returncode


main()
