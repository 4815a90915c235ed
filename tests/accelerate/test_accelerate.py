from contextlib import nullcontext
from itertools import islice

import deepspeed
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, ParallelismConfig, PartialState
from torch.utils.data import DataLoader, DistributedSampler

import samestep
from samestep import ConfigError, StateError
from samestep.accelerate import prepare
from samestep.hooks.accelerator.mesh import topology_of
from tests.support.ranks import run_processes
from tests.transformers.jobs import ROWS, Model, forget_accelerate, steps_of, stream, table

LOADERS = {
    "stream": lambda size: samestep.Loader(stream(), size),
    "table": lambda size: samestep.Loader(table(), size),
    "foreign": lambda size: samestep.prepare(DataLoader(table(), size, shuffle=True, drop_last=True)),
}


def fresh(**options):
    forget_accelerate()
    PartialState(cpu=True)  # Without a GPU, Accelerate would otherwise take each DeepSpeed rank for rank 0.
    accelerator = Accelerator(cpu="deepspeed_plugin" not in options, **options)
    assert accelerator.process_index == samestep.Topology.of().rank
    return accelerator


def train(folder, kind, *, size=2, accumulation=3, resume=None, zero=None, until=6):
    """The usual loop over epochs. Accelerate alone decides where a step ends. Gives each step's samples and loss."""
    options = {"gradient_accumulation_steps": accumulation}
    if zero is not None:
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Its JIT build takes a minute.
        config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": zero}, **options}
        options = {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=config)}
    accelerator, model = fresh(**options), Model()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    wrapped, optimizer, loader = accelerator.prepare(model, optimizer, LOADERS[kind](size))
    assert loader.grad_accum_steps == accumulation
    if resume:
        accelerator.load_state(folder / str(resume))
    step, losses = resume or 0, []
    while step < until:
        for batch in loader:
            with accelerator.accumulate(wrapped):
                loss = wrapped(batch["number"], batch["labels"])["loss"]
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            assert accelerator.sync_gradients == (len(model.seen) % accumulation == 0)
            if accelerator.sync_gradients:
                step += 1
                losses.append(loss.item())
                if not resume:
                    accelerator.save_state(folder / str(step))
                if step == until:
                    break
    accelerator.wait_for_everyone()
    return steps_of(model.seen, accumulation), losses


@pytest.mark.parametrize("kind", LOADERS)
def test_a_resume_at_any_step_equals_the_unbroken_run(tmp_path, kind):
    steps, losses = train(tmp_path, kind, until=9)
    assert sorted([number for step in steps for number in step][:ROWS]) == list(range(ROWS))
    for step in range(1, 9):
        assert train(tmp_path, kind, resume=step, until=9) == (steps[step:], losses[step:])


def test_a_resume_with_other_accumulation_keeps_steps_whole(tmp_path):
    steps, _ = train(tmp_path, "stream", size=4, accumulation=1)
    assert train(tmp_path, "stream", size=1, accumulation=4, resume=3)[0] == steps[3:]


MODES = [("stream", None), ("table", None), ("stream", 2)]


def on_two_ranks(folder):
    return [
        [train(folder / f"{kind}-{zero}", kind, zero=zero, resume=resume) for resume in (None, 2)]
        for kind, zero in MODES
    ]


def on_three_ranks(folder):
    return train(folder / "stream-None", "stream", accumulation=2, resume=1)[0], evaluated()


def evaluated():
    """What `gather_for_metrics` gives of 22 rows, in a job that accumulates."""
    accelerator, results = fresh(gradient_accumulation_steps=4), []
    for loader in (
        samestep.Loader(table(), 8, shuffle=False, drop_last=False),
        samestep.Loader(stream(), 2, shuffle=False, drop_last=False),
        samestep.prepare(DataLoader(table(), 3, sampler=DistributedSampler(table()))),
    ):
        rows = []
        for batch in accelerator.prepare(loader):
            numbers, labels = accelerator.gather_for_metrics([batch["number"], batch["labels"]])
            assert accelerator.gather_for_metrics(list(batch["note"])) == [f"row {n}" for n in labels.tolist()]
            rows += numbers.tolist()
            assert accelerator.gather_for_metrics(torch.tensor(1.0)).mean() == 1
        results.append(sorted(rows))
    return results


def test_real_ranks_resume_bit_for_bit_and_on_another_count_and_gather_each_row_once(tmp_path):
    runs = run_processes(2, on_two_ranks, tmp_path)[0]
    for (kind, _), ((steps, losses), resumed) in zip(MODES, runs, strict=True):
        assert steps == train(tmp_path / "alone", kind, accumulation=6)[0]
        assert resumed == (steps[2:], losses[2:])
    assert run_processes(3, on_three_ranks, tmp_path) == [(runs[0][0][0][1:], [list(range(ROWS))] * 3)] * 3


def on_a_mesh():
    results = []
    for sizes in {"dp_shard_size": 2, "tp_size": 2}, {"dp_shard_size": 2, "cp_size": 2}, {"tp_size": 2, "cp_size": 2}:
        # Accelerate accepts a mesh only on accelerators, so it is added to a CPU job afterwards.
        accelerator, parallel = fresh(), ParallelismConfig(**sizes)
        accelerator.state.parallelism_config, mesh = parallel, parallel.build_device_mesh("cpu")
        accelerator.state.device_mesh = mesh
        group = (
            dist.get_process_group_ranks(mesh["dp_shard"].get_group())
            if "dp_shard_size" in sizes
            else [dist.get_rank()]
        )
        assert list(topology_of(accelerator).members) == group
        loader = accelerator.prepare(samestep.Loader(stream(), 3, drop_last=False))
        batches = [(batch["number"].tolist(), accelerator.gather_for_metrics(batch["number"])) for batch in loader]
        assert sorted(torch.cat([gathered for _, gathered in batches]).tolist()) == list(range(ROWS))
        results.append(batches[0][0])
    accelerator.state.parallelism_config = ParallelismConfig(sp_size=4, sp_backend="deepspeed")
    with pytest.raises(ConfigError, match="Ulysses"):
        topology_of(accelerator)
    return results


def test_peers_in_the_device_mesh_get_the_same_rows():
    first, second = (batch["number"].tolist() for batch in islice(samestep.Loader(stream(), 3), 2))
    assert run_processes(4, on_a_mesh) == [[first] * 3] * 2 + [[second, second, first]] * 2


def test_batches_arrive_on_the_accelerators_device():
    for placement, own, device in (True, None, "meta"), (False, None, "cpu"), (True, [False], "cpu"):
        accelerator = fresh(device_placement=placement)
        accelerator.state.device = torch.device("meta")
        loader = accelerator.prepare(LOADERS["table"](2), device_placement=own)
        assert next(iter(loader))["number"].device.type == device


def test_the_length_counts_whole_steps_and_a_padded_loader_ends_on_a_short_one():
    accelerator = fresh(gradient_accumulation_steps=4)
    assert len(accelerator.prepare(LOADERS["table"](2))) == 8
    loader, syncs = prepare(accelerator, samestep.Loader(table(), 4, drop_last=False)), []
    for _ in loader:
        with accelerator.accumulate():
            syncs.append(accelerator.sync_gradients)
    assert syncs == [False, False, False, True, False, True]
    assert not accelerator.gradient_state.in_dataloader


def test_the_loader_comes_back_itself_and_keeps_its_own_accumulation():
    loader = samestep.Loader(table(), 2, grad_accum_steps=4, collate_fn=len)
    assert fresh().prepare(loader) is loader
    assert list(loader) == [2] * 8


def test_each_loader_keeps_its_own_state(tmp_path):
    def loaders():
        accelerator = fresh()
        made = [prepare(accelerator, LOADERS[kind](2), checkpoint=kind != "table") for kind in LOADERS]
        return accelerator, accelerator.prepare(*made)

    accelerator, saving = loaders()
    for count, loader in enumerate(saving, 1):
        list(islice(loader, count))
    accelerator.save_state(tmp_path)
    accelerator, loading = loaders()
    accelerator.load_state(tmp_path)
    assert [loader.position for loader in loading] == [2, 0, 6]


def test_a_checkpoint_without_a_data_state_needs_a_start_position(tmp_path):
    fresh().save_state(tmp_path)
    prepare(accelerator := fresh(), LOADERS["table"](2))
    with pytest.raises(StateError, match="start_position"):
        accelerator.load_state(tmp_path)
    loader = prepare(accelerator := fresh(), LOADERS["table"](2), start_position=6)
    accelerator.load_state(tmp_path)
    assert loader.position == 6
    (tmp_path / "samestep_0.json").write_text('{"format": 1, "ki')
    with pytest.raises(StateError, match="damaged"):
        accelerator.load_state(tmp_path)


@pytest.mark.parametrize("accumulates", [True, False])
def test_a_loader_that_load_state_has_missed_does_not_start_again_in_silence(tmp_path, accumulates):
    def prepared():
        accelerator, model = fresh(), Model()
        kind = torch.optim.SGD if accumulates else torch.optim.Adam  # Only one of the two shows any training.
        return accelerator, *accelerator.prepare(model, kind(model.parameters()))

    accelerator, model, optimizer = prepared()
    batch = next(iter(accelerator.prepare(LOADERS["table"](2))))
    with accelerator.accumulate(model) if accumulates else nullcontext():
        accelerator.backward(model(batch["number"], batch["labels"])["loss"])
        optimizer.step()
    accelerator.save_state(tmp_path)
    (accelerator := prepared()[0]).load_state(tmp_path)
    loader = accelerator.prepare(LOADERS["table"](2))
    with pytest.raises(StateError, match="before load_state"):
        next(iter(loader))
    assert len(list(prepare(accelerator, loader, start_position=6))) == 8


def test_a_late_loader_is_noticed_where_only_the_weights_show_any_training(tmp_path):
    accelerator = fresh()
    next(iter(accelerator.prepare(LOADERS["table"](2))))
    accelerator.save_state(tmp_path)
    (accelerator := fresh()).load_state(tmp_path)
    with pytest.raises(StateError, match="before load_state"):
        next(iter(accelerator.prepare(LOADERS["table"](2))))


def test_a_further_loader_that_is_prepared_after_load_state_gets_its_state(tmp_path):
    accelerator = fresh()
    _, second = accelerator.prepare(LOADERS["table"](2), LOADERS["stream"](2))
    next(batches := iter(second))
    accelerator.save_state(tmp_path)
    (accelerator := fresh()).prepare(LOADERS["table"](2))
    accelerator.load_state(tmp_path)
    assert next(iter(accelerator.prepare(LOADERS["stream"](2))))["note"] == next(batches)["note"]


@pytest.mark.parametrize("kind", LOADERS)
def test_skip_first_batches_says_to_remove_it(kind):
    loader = (accelerator := fresh()).prepare(LOADERS[kind](2))
    with pytest.raises(ConfigError, match=r"skip_first_batches\(\), remove that call"):
        accelerator.skip_first_batches(loader, 1)
    assert not hasattr(loader, "dataset")


def test_test_data_may_be_prepared_after_the_last_save(tmp_path):
    accelerator = fresh()
    accelerator.prepare(LOADERS["table"](2))
    accelerator.save_state(tmp_path)
    rows = accelerator.prepare(samestep.Loader(range(5), 5, shuffle=False, drop_last=False))
    accelerator.load_state(tmp_path)
    assert [batch.tolist() for batch in rows] == [[0, 1, 2, 3, 4]]
    (accelerator := fresh()).prepare(rows)
    with pytest.raises(StateError, match=r"samestep_0.json.*checkpoint=False"):
        accelerator.load_state(tmp_path)


def test_a_first_evaluation_after_a_resume_leaves_the_count_of_micro_steps_alone(tmp_path):
    accelerator, syncs = fresh(gradient_accumulation_steps=2), []
    loader, evaluation = accelerator.prepare(LOADERS["table"](2), samestep.Loader(table(), 22, drop_last=False))
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    for _ in islice(loader, 4):
        with accelerator.accumulate():
            syncs.append(accelerator.sync_gradients)
        list(evaluation)
    assert syncs == [False, True] * 2


def test_saving_inside_a_step_and_foreign_objects_are_refused(tmp_path):
    accelerator = fresh(gradient_accumulation_steps=2)
    next(iter(prepare(accelerator, LOADERS["table"](2))))
    with accelerator.accumulate(), pytest.raises(StateError, match="sync_gradients"):
        accelerator.save_state(tmp_path)
    with pytest.raises(ConfigError, match="not a DataLoader"):
        prepare(accelerator, DataLoader(table()))
