"""Which ranks of a Lightning or Fabric job get samples of their own."""

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

from samestep.errors import ConfigError

if TYPE_CHECKING:
    from samestep.loader.base import BaseLoader


def is_loader(value: Any) -> "TypeGuard[BaseLoader]":
    base = sys.modules.get("samestep.loader.base")  # Without it there can be no loader.
    return base is not None and isinstance(value, base.BaseLoader)


def wait_for_group(topology: Any) -> None:
    """Lightning makes the process group in `fit`, after a script has built the loader that it passes to it."""
    topology.group_comes_later = True


def follow_strategy(strategy: Any, loader: "BaseLoader") -> None:
    """Split a loader over the data-parallel group, unless it has a topology of its own."""
    from samestep.runtime.topology import Topology

    if loader.topology.assumed or loader.topology == Topology.of():
        is_meshed = "data_parallel" in (getattr(getattr(strategy, "device_mesh", None), "mesh_dim_names", None) or ())
        topology = Topology.of(strategy.device_mesh["data_parallel"].get_group() if is_meshed else None)
        expected = (getattr(strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas", 1)
        if topology.size != expected:
            raise ConfigError(
                f"{type(strategy).__name__} splits the data over {expected} ranks, but samestep finds {topology.size}. "
                "Build the loader with topology=samestep.Topology.of(the data-parallel group)."
            )
        loader.configure(topology=topology)
