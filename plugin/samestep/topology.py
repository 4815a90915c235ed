"""Which ranks share the data."""

import os
from dataclasses import dataclass
from typing import Self

import torch.distributed as dist

from samestep.checks import whole_number
from samestep.errors import ConfigError, TopologyError
from samestep.exchange import Exchange, GlooExchange, LocalExchange


@dataclass(frozen=True)
class Topology:
    """This process's index in its data-parallel group, and that group's size."""

    rank: int
    size: int
    members: tuple[int, ...] = ()
    """The group's ranks in the world. Empty if there is nobody to talk to."""

    def __post_init__(self) -> None:
        if whole_number("rank", self.rank, 0) >= whole_number("size", self.size):
            raise ConfigError(f"rank must be below size, but rank is {self.rank} and size is {self.size}.")

    @classmethod
    def of(cls, group: "dist.ProcessGroup | None" = None) -> Self:
        """The topology of a data-parallel group. Default: the world, or one rank without torch.distributed."""
        if not (dist.is_available() and dist.is_initialized()):
            world_size = os.environ.get("WORLD_SIZE", "").strip()
            if world_size not in ("", "1"):
                raise TopologyError(
                    f"WORLD_SIZE is {world_size}, but there is no process group, so every rank would train on the "
                    "same data. Call torch.distributed.init_process_group() or deepspeed.init_distributed() first."
                )
            return cls(0, 1)
        group = dist.group.WORLD if group is None else group
        if dist.get_rank(group) < 0:
            raise TopologyError(f"Rank {dist.get_rank()} is not in the given group. Pass its own data-parallel group.")
        return cls(dist.get_rank(group), dist.get_world_size(group), tuple(dist.get_process_group_ranks(group)))

    @classmethod
    def simulated(cls, rank: int, size: int) -> Self:
        """One rank of a group that does not exist: it reads everything and yields that rank's batches."""
        return cls(rank, size)

    def connect(self, timeout: float) -> Exchange:
        """A new channel among the ranks. All of them must call this together."""
        return GlooExchange(self.members, self.rank, timeout) if len(self.members) > 1 else LocalExchange()


def checked_topology(topology: object) -> Topology:
    if not isinstance(topology, Topology):
        raise ConfigError(f"topology must be a Topology, not a {type(topology).__name__}: use Topology.of(group).")
    return topology
