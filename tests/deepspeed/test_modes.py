"""Each of DeepSpeed's modes trains on the one order, and resumes it."""

from functools import partial

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPDataLoaderAdapter
from torch import nn

from samestep import ConfigError, StateError
from samestep.deepspeed.saved import read_state
from tests.deepspeed import jobs
from tests.deepspeed.jobs import Model, Step, config, initialize, losses, order, samples, unbroken_and_resumed
from tests.support.ranks import run_processes

STAGES = (0, 1, 2, 3)


def zero(stage, data=jobs.NUMBERS, dropout=0.0, **more):
    return partial(initialize, config(zero_optimization={"stage": stage}, **more), data, partial(Model, dropout))


def zero_with_dropout(folder):
    builds = [zero(stage, dropout=0.3) for stage in STAGES] + [zero(1, dropout=0.3, bf16={"enabled": True})]
    return [unbroken_and_resumed(folder / str(number), build) for number, build in enumerate(builds)]


def test_every_zero_stage_resumes_bit_for_bit(tmp_path):
    for ranks in zip(*run_processes(2, zero_with_dropout, tmp_path), strict=True):
        assert samples(ranks) == order([12] * 8)


def zero_saved(folder):
    runs = [unbroken_and_resumed(folder / str(stage), zero(stage, jobs.Numbers())) for stage in STAGES]
    for stage in STAGES[1:]:
        jobs.convert_to_universal(folder / str(stage), "global_step5")
    return runs


def zero_resumed(folder):
    builds = [zero(stage, jobs.Numbers(), checkpoint={"load_universal": stage > 0}) for stage in STAGES]
    return [jobs.resume(folder / str(stage), build) for stage, build in zip(STAGES, builds, strict=True)]


@pytest.mark.newest  # DeepSpeed 0.18 needs --inject_missing_state here.
def test_a_stream_resumes_on_another_rank_count_at_every_zero_stage(tmp_path):
    unbroken = zip(*run_processes(2, zero_saved, tmp_path), strict=True)
    resumed = zip(*run_processes(3, zero_resumed, tmp_path), strict=True)
    for stage, before, after in zip(STAGES, unbroken, resumed, strict=True):
        assert samples(before) == order([12] * 8, jobs.Numbers())
        assert samples(after) == samples(before)[5:]
        assert losses(after) == pytest.approx(losses(before)[5:], rel=1e-4)
        assert (state := read_state(tmp_path / str(stage)))["position"] == 60
        assert not stage or read_state(tmp_path / str(stage) / "universal") == state


class TwoByTwo:
    """An mpu in which ranks 0 and 1, and ranks 2 and 3, each hold one model."""

    def __init__(self):
        model = [dist.new_group([0, 1]), dist.new_group([2, 3])][dist.get_rank() // 2]
        data = [dist.new_group([0, 2]), dist.new_group([1, 3])][dist.get_rank() % 2]
        for name, group in (("model", model), ("data", data)):
            setattr(self, f"get_{name}_parallel_group", lambda group=group: group)
            setattr(self, f"get_{name}_parallel_rank", group.rank)
            setattr(self, f"get_{name}_parallel_world_size", group.size)


def with_mpu(folder):
    mpu = TwoByTwo()

    def read_on_one_rank(loader):
        batches = iter(jobs.RepeatingLoader(loader))
        while True:
            box = [None if mpu.get_model_parallel_rank() else next(batches)]
            dist.broadcast_object_list(box, group=mpu.get_model_parallel_group(), group_src=0)
            yield box[0]

    steps = unbroken_and_resumed(folder / "all", partial(initialize, mpu=mpu))
    assert steps == unbroken_and_resumed(
        folder / "one",
        partial(initialize, mpu=mpu),
        loop=lambda engine, loader, until: jobs.train(engine, read_on_one_rank(loader), until),
    )
    return steps


def with_autotp(folder):
    specs = [{"patterns": [r"up\.weight"], "partition_type": "column"}]
    specs += [{"patterns": [r"down\.weight"], "partition_type": "row"}]
    parallel = {"autotp_size": 2, "partition_config": {"use_default_specs": False, "layer_specs": specs}}

    def build():
        engine, loader = initialize(config(batch=24, tensor_parallel=parallel))  # DeepSpeed counts all four ranks.
        assert engine.module.up.weight.numel() == jobs.WIDTH**2 // 2
        return engine, loader

    return unbroken_and_resumed(folder, build)


def with_mesh(folder):
    return unbroken_and_resumed(folder, partial(initialize, config(data_parallel_size=2, sequence_parallel_size=2)))


@pytest.mark.parametrize("job", [with_mpu, with_autotp, with_mesh])
def test_ranks_that_share_a_model_get_the_same_batches(tmp_path, job):
    ranks = run_processes(4, job, tmp_path)
    assert samples(ranks[0::2]) == samples(ranks[1::2]) == order([12] * 8)


class Experts(Model):
    def __init__(self):
        super().__init__()
        self.up = MoE(jobs.WIDTH, nn.Linear(jobs.WIDTH, jobs.WIDTH), num_experts=2, ep_size=2, min_capacity=1)

    def mix(self, hidden):
        return self.down(self.up(hidden)[0])


def with_experts(folder):
    def build(stage):
        torch.manual_seed(0)
        model = Experts()
        groups = split_params_into_different_moe_groups_for_optimizer({"params": list(model.parameters()), "name": "a"})
        return initialize(config(zero_optimization={"stage": stage}), model=lambda: model, model_parameters=groups)

    return [unbroken_and_resumed(folder / str(stage), partial(build, stage)) for stage in (0, 2)]


@pytest.mark.newest  # DeepSpeed 0.18 fails to load this optimizer.
def test_expert_parallel_ranks_each_get_their_own_batches(tmp_path):
    for ranks in zip(*run_processes(2, with_experts, tmp_path), strict=True):
        assert samples(ranks) == order([12] * 8)
    assert read_state(tmp_path / "2")["position"] == 60


def with_ulysses(folder):
    deepspeed.init_distributed()
    parallel_state_sp.initialize_sequence_parallel(2)
    mpu = parallel_state_sp

    def as_sequences(rows):
        tokens = torch.stack([inputs.repeat(4) for inputs, _ in rows])
        return {"input_ids": tokens, "labels": tokens, "position_ids": torch.arange(4).expand_as(tokens)}

    def build(batch, section=None):
        settings = config({"repeat": True, **(section or {})}, batch=batch, zero_optimization={"stage": 1})
        return initialize(settings, mpu=mpu, collate_fn=as_sequences)

    def loop(engine, loader, until):
        shards = UlyssesSPDataLoaderAdapter(loader, dist.get_rank(), mpu.get_sequence_parallel_group(), 2, "cpu")
        pairs = ((shard["input_ids"][:, 0], shard["input_ids"][:, 0]) for shard in shards)
        return jobs.train(engine, pairs, until)

    whole = unbroken_and_resumed(folder / "whole", partial(build, 12), loop=loop)
    halves = unbroken_and_resumed(folder / "halves", partial(build, 2), save_at=4, loop=loop)
    engine, loader = build(2)
    loop(engine, loader, 3)
    with pytest.raises(StateError, match=r"Ulysses.*step 3 ended inside"):
        engine.save_checkpoint(str(folder / "inside"))
    with pytest.raises(ConfigError, match="Ulysses"):
        build(12, {"batch_size_schedule": {"24": 24}})
    return whole, halves


@pytest.mark.newest  # DeepSpeed 0.18's adapter fails over gloo.
def test_ulysses_trains_on_every_ranks_batch_in_turn(tmp_path):
    for whole, halves in run_processes(2, with_ulysses, tmp_path):
        assert samples([whole]) == order([12] * 8)
        assert samples([halves]) == order([2] * 8)


def with_own_boundaries(folder):
    def loop(engine, loader, until):
        steps, batches = [], jobs.RepeatingLoader(loader)
        while engine.global_steps < until:
            taken = [next(batches) for _ in range(3)]
            for batch in taken:
                if engine.managed_gradient_accumulation():
                    engine.set_gradient_accumulation_boundary(batch is taken[-1])
                engine.backward(loss := engine(*batch))
            engine.step()
            steps.append(Step([inputs.tolist() for inputs, _ in taken], loss.item()))
        return steps

    builds = [partial(initialize, config(managed_gradient_accumulation=managed)) for managed in (True, False)]
    return [unbroken_and_resumed(folder / str(number), build, loop=loop) for number, build in enumerate(builds)]


@pytest.mark.newest  # DeepSpeed 0.18 has no managed_gradient_accumulation.
def test_a_script_may_call_step_once_per_optimizer_step(tmp_path):
    for ranks in zip(*run_processes(2, with_own_boundaries, tmp_path), strict=True):
        assert samples(ranks) == order([12] * 8)


def with_refused_modes():
    sampling = {"enabled": True, "curriculum_learning": {"enabled": True, "curriculum_metrics": {}}}
    with pytest.raises(ConfigError, match="curriculum learning"):
        initialize(config(data_efficiency={"enabled": True, "data_sampling": sampling}))
    with pytest.raises(ConfigError, match='"sequence_parallel_size" alone'):
        initialize(config(sequence_parallel_size=2))


def test_modes_that_cannot_be_exact_are_refused_by_name():
    run_processes(2, with_refused_modes)
