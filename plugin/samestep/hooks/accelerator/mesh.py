"""Which ranks of an Accelerate job get samples of their own."""

from typing import Any

from samestep.errors import ConfigError
from samestep.loader.base import BaseLoader
from samestep.runtime.topology import Topology


def topology_of(accelerator: Any, tp_size: int = 1) -> Topology:
    """The data-parallel group of this process. Its tensor- and context-parallel peers get the same samples."""
    parallel, plugin = accelerator.parallelism_config, accelerator.state.deepspeed_plugin
    if accelerator.distributed_type in ("XLA", "MEGATRON_LM"):
        raise ConfigError(f"samestep does not support Accelerate's {accelerator.distributed_type.value} backend.")
    if parallel and parallel.sp_size > 1:
        raise ConfigError(
            "samestep does not support Ulysses sequence parallelism (sp_size) through Accelerate or Trainer. "
            "Use context parallelism (cp_size), or samestep.deepspeed.initialize."
        )
    autotp_size = plugin.get_value("tensor_parallel.autotp_size", 1) if plugin else 1
    peers = max(tp_size, autotp_size, parallel.tp_size if parallel else 1) * (parallel.cp_size if parallel else 1)
    world = Topology.of()
    # In Accelerate's device mesh, as under DeepSpeed's AutoTP, peers have consecutive ranks.
    return Topology(world.rank // peers, world.size // peers, world.members[world.rank % peers :: peers])


def follow_mesh(accelerator: Any, loader: BaseLoader, tp_size: int = 1) -> None:
    """Split a loader over the data-parallel group, unless it has a topology of its own."""
    if loader.topology == Topology.of():
        loader.configure(topology=topology_of(accelerator, tp_size))
