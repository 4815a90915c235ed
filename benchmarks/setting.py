"""What all cases share: sizes, folders and the environment."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[1]
SMALL = bool(os.environ.get("BENCH_SMALL"))
"""Small corpora and single runs: enough to see that the cases work, and no more."""
SHRINK = 16 if SMALL else 1
FOLDER = ROOT / "build" / ("bench-small" if SMALL else "bench")

MICRO_BATCH, SEQ_LENGTH, VOCABULARY = 8, 2048, 50257
TOKENIZER = "openai-community/gpt2"
WORKERS = 2

ENVIRONMENT = {
    # Idle helper threads spin, and that would be billed as CPU time.
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "FASTOKENS_BPE_THREADS": "1",
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_DATASETS_CACHE": str(FOLDER / "cache"),
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    # These calls home would be timed.
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}
