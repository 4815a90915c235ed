"""The oldest release of each framework that samestep works with. pip checks them only for the extras asked of it."""

import re
from importlib import import_module

from samestep.errors import ConfigError

OLDEST = {
    "accelerate": "1.15",
    "datasets": "4.8.4",
    "deepspeed": "0.18.6",
    "lightning": "2.5.5",
    "transformers": "5.17",
}


def require_releases(*names: str) -> None:
    """Refuse a framework that is too old, before it can fail at a resume or read the data in another way."""
    for name in names:
        found, oldest = import_module(name).__version__, OLDEST[name.removeprefix("pytorch_")]
        # A build from source may have no number.
        if (numbers := _numbers(found)) and numbers < _numbers(oldest):
            raise ConfigError(
                f"samestep needs {name} {oldest} or later, but {found} is installed. "
                f'Run: pip install "{name}>={oldest}"'
            )


def _numbers(version: str) -> list[int]:
    """[5, 17, 0] for "5.17.0.dev0" or "5.17.0+local"."""
    match = re.match(r"\d+(\.\d+)*", version)
    return list(map(int, match[0].split("."))) if match else []
