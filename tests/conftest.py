import os
import sys
from pathlib import Path

from hypothesis import HealthCheck, settings

# With this folder on the path, as after `cd tests`, tests/deepspeed and its like would hide the real libraries.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]

os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # load_dataset would otherwise report each call to the hub.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # And TRL each trainer.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
