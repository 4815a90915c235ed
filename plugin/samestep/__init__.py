"""samestep: step N trains on the same samples, after any number of restarts, on any number of ranks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from samestep.imports import after_import, lazy_names

if TYPE_CHECKING:
    from samestep.config.token_files import token_files as token_files
    from samestep.errors import AdapterError as AdapterError
    from samestep.errors import BatchSizeNotFoundError as BatchSizeNotFoundError
    from samestep.errors import ConfigError as ConfigError
    from samestep.errors import Damaged as Damaged
    from samestep.errors import DataError as DataError
    from samestep.errors import SamestepError as SamestepError
    from samestep.errors import StateError as StateError
    from samestep.errors import TopologyError as TopologyError
    from samestep.foreign import batch_layout as batch_layout
    from samestep.foreign import prepare as prepare
    from samestep.loader.loader import Loader as Loader
    from samestep.order.balancing import Balance as Balance
    from samestep.order.packing import Pack as Pack
    from samestep.order.weights import mix as mix
    from samestep.protocols import BatchLayout as BatchLayout
    from samestep.protocols import BatchSizeProvider as BatchSizeProvider
    from samestep.runtime.topology import Topology as Topology
    from samestep.transforms.named import transform as transform
    from samestep.transforms.tokenizing import tokenize as tokenize

# Names are imported at first use, so that `import samestep` costs nothing and loads no framework.
_HOMES = {
    "AdapterError": "errors",
    "Balance": "order.balancing",
    "BatchLayout": "protocols",
    "BatchSizeNotFoundError": "errors",
    "BatchSizeProvider": "protocols",
    "ConfigError": "errors",
    "Damaged": "errors",
    "DataError": "errors",
    "Loader": "loader.loader",
    "Pack": "order.packing",
    "SamestepError": "errors",
    "StateError": "errors",
    "Topology": "runtime.topology",
    "TopologyError": "errors",
    "batch_layout": "foreign",
    "mix": "order.weights",
    "prepare": "foreign",
    "token_files": "config.token_files",
    "tokenize": "transforms.tokenizing",
    "transform": "transforms.named",
}
_SUBMODULES = ("accelerate", "deepspeed", "megatron", "testing", "transformers")
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    return import_module(f"samestep.{name}") if name in _SUBMODULES else lazy_names(__name__, _HOMES)(name)


def __dir__() -> list[str]:
    return __all__


# These libraries have no hook for what samestep must know, so they are patched once the script imports them.
after_import("accelerate.accelerator", "samestep.accelerate.patch:install")
after_import("lightning.pytorch", "samestep.lightning.patch:install")
after_import("pytorch_lightning", "samestep.lightning.patch:install")
after_import("lightning.fabric.fabric", "samestep.lightning.fabric:install")
after_import("lightning_fabric.fabric", "samestep.lightning.fabric:install")
after_import("datasets.iterable_dataset", "samestep_adapters.datasets_casts:install")
