"""Which ranks read batches, and how many, under each of DeepSpeed's kinds of parallelism."""

import math
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from samestep.config.model import Config
from samestep.errors import ConfigError
from samestep.runtime.topology import Topology


@dataclass(frozen=True)
class Mode:
    """How an engine consumes batches."""

    topology: Topology
    pipeline: bool = False
    model_parallel: bool = False
    """True if there are ranks that need not iterate, such as a pipeline's middle stages."""
    must_iterate: bool = True
    micro_steps_per_batch: int = 1
    """Ulysses gathers a batch from each rank of a sequence-parallel group, and trains on them one after the other."""

    def batches_per_step(self, engine: Any) -> int:
        """The fewest batches after which both the loader and the engine are at the end of a step."""
        micro_steps = math.lcm(int(engine.gradient_accumulation_steps()), self.micro_steps_per_batch)
        return micro_steps // self.micro_steps_per_batch

    def from_first_rank[T](self, value: T) -> T:
        """The value of rank 0, which always iterates. All ranks of the job must call this together."""
        box = [value]
        if self.model_parallel:
            dist.broadcast_object_list(box, src=0)
        return box[0]


def mode_of(engine: Any, config: Config) -> Mode:
    """The mode of an initialized engine, unless it is one that samestep cannot keep exact."""
    ulysses = hasattr(engine.mpu, "initialize_sequence_parallel")  # The engine's own test.
    if config.batch_size_schedule and (ulysses or engine.zenflow):
        raise ConfigError(
            f"DeepSpeed cannot change the batch size under {'Ulysses sequence parallelism' if ulysses else 'ZenFlow'}. "
            'Remove "batch_size_schedule".'
        )
    if ulysses:
        return Mode(Topology.of(), micro_steps_per_batch=engine.sequence_parallel_size)
    if engine.config.get("sequence_parallel_size", 1) > 1 and engine.mpu is None and engine.mesh_device is None:
        raise ConfigError(
            '"sequence_parallel_size" alone does not tell which ranks share a sequence. Also set "data_parallel_size", '
            "or pass mesh_param or an mpu."
        )
    pipeline, model_parallel = engine.pipeline_parallelism, engine.mp_world_size > 1
    if pipeline:
        must_iterate = engine.is_first_stage() or engine.is_last_stage()
    else:  # With an mpu, scripts often read on one tensor-parallel rank and broadcast the batch.
        must_iterate = not model_parallel or engine.mpu.get_model_parallel_rank() == 0
    return Mode(Topology.of(engine.data_parallel_group), pipeline, model_parallel, must_iterate)
