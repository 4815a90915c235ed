"""Which ranks share the data."""

import os
from dataclasses import dataclass, field
from typing import Self

import torch.distributed as dist

from samestep.checks import whole_number
from samestep.errors import ConfigError, TopologyError
from samestep.runtime.exchange import Exchange, GlooExchange, LocalExchange
from samestep.runtime.torch_internals import collective_timeout

# Not SLURM_NTASKS: sbatch also sets that for a script that runs as one process.
_RANK_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")

group_comes_later = False
"""Set by the hook of a framework that makes the process group only after a script has built its loaders."""


@dataclass(frozen=True)
class Topology:
    """This process's index in its data-parallel group, and that group's size."""

    rank: int
    size: int
    members: tuple[int, ...] = ()
    """The group's ranks in the world. Empty if there is nobody to talk to."""
    assumed: bool = field(default=False, compare=False, repr=False)
    """True for the single rank that `of` gives while there is no process group."""

    def __post_init__(self) -> None:
        if whole_number("rank", self.rank, 0) >= whole_number("size", self.size):
            raise ConfigError(f"rank must be below size, but rank is {self.rank} and size is {self.size}.")

    @classmethod
    def of(cls, group: "dist.ProcessGroup | None" = None) -> Self:
        """The topology of a data-parallel group. Default: the world, or one rank without torch.distributed."""
        if not _has_process_group():
            world_size = os.environ.get("WORLD_SIZE", "").strip()
            if world_size not in ("", "1") and not group_comes_later:
                raise TopologyError(
                    f"WORLD_SIZE is {world_size}, but there is no process group, so every rank would train on the "
                    "same data. Call torch.distributed.init_process_group() or deepspeed.init_distributed() first."
                )
            return cls(0, 1, assumed=True)
        group = dist.group.WORLD if group is None else group
        if dist.get_rank(group) < 0:
            raise TopologyError(f"Rank {dist.get_rank()} is not in the given group. Pass its own data-parallel group.")
        return cls(dist.get_rank(group), dist.get_world_size(group), tuple(dist.get_process_group_ranks(group)))

    @classmethod
    def simulated(cls, rank: int, size: int) -> Self:
        """One rank of a group that does not exist: it reads everything and yields that rank's batches."""
        return cls(rank, size)

    def connect(self, timeout: float, channel: str = "") -> Exchange:
        """A new channel among the ranks. All of them must use it together."""
        return GlooExchange(self.members, self.rank, timeout, channel) if len(self.members) > 1 else LocalExchange()

    def check(self) -> None:
        """Refuse to be an assumed single rank in a job that has several.

        This is checked at the first batch, because a framework's hook may yet hand the loader its true topology.
        """
        if not self.assumed:
            return
        if _has_process_group():
            count, found = dist.get_world_size(), "the process group has"
        else:
            name = next((name for name in _RANK_COUNTS if os.environ.get(name, "").strip().isdigit()), None)
            count, found = int(os.environ[name]) if name else 1, f"{name} says that the job has"
        if count > 1:
            raise TopologyError(
                f"The loader was built without a process group, but {found} {count} ranks, which would all train on "
                "the same data. Call torch.distributed.init_process_group() before you build the loader. If this "
                "process is meant to read all the data alone, pass topology=samestep.Topology.simulated(0, 1)."
            )


def default_timeout() -> float:
    """Half an hour, or less where NCCL's watchdog would otherwise end the job before samestep can name the cause."""
    if _has_process_group():
        return min(1800.0, 0.9 * collective_timeout())
    return 0.9 * 1800.0 if group_comes_later else 1800.0  # Lightning gives its group half an hour.


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def checked_topology(topology: object) -> Topology:
    if not isinstance(topology, Topology):
        raise ConfigError(f"topology must be a Topology, not a {type(topology).__name__}: use Topology.of(group).")
    return topology
