import os

from hypothesis import HealthCheck, settings

os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # load_dataset would otherwise report each call to the hub.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
