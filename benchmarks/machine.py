"""What the figures were measured on."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

PACKAGES = "samestep torch numpy pyarrow datasets transformers tokenizers fastokens deepspeed megatron-core"
PEERS = "gigatoken grain zephon litdata trl"


def describe():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return {
        "hardware": f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else 'a CPU'} ({platform.machine()}), "
        f"{memory:.0f} GiB of memory, {platform.system()}",
        "versions": ", ".join(
            [
                f"Python {platform.python_version()}",
                *(f"{name} {version(name)}" for name in f"{PACKAGES} {PEERS}".split()),
            ]
        ),
    }
