import subprocess
import sys
import warnings
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import samestep
from samestep import ConfigError, DataError, Loader, SamestepError, Topology, TopologyError
from tests.support.data import Files, Job, document, samples_of


def epoch(loader):
    return [batch.tolist() for batch in loader]


class Numbers(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        worker = get_worker_info()
        return iter(range(worker.id, self.count, worker.num_workers) if worker else range(self.count))


def test_importing_samestep_imports_no_framework():
    code = "import sys, samestep; list(samestep.Loader([1], 1)); samestep.prepare; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "samestep.loader.loader" in modules
    assert not {"accelerate", "datasets", "deepspeed", "megatron", "transformers"} & set(modules)


@pytest.mark.parametrize("data", [range(14), Numbers(14)])
def test_micro_batches_go_to_the_ranks_in_turn(data):
    batches = [epoch(Loader(data, 2, shuffle=False, topology=Topology.simulated(rank, 3))) for rank in range(3)]
    assert batches == [[[0, 1], [6, 7]], [[2, 3], [8, 9]], [[4, 5], [10, 11]]]


def test_sizes_are_known_and_declared():
    loader = Loader(range(100), 2, grad_accum_steps=4, topology=Topology.simulated(0, 3))
    assert (loader.total_batch_size, loader.global_batch_size) == (6, 24)
    assert isinstance(loader, samestep.BatchSizeProvider)
    assert samestep.batch_layout(loader) == samestep.BatchLayout(2, sharded_over=3)


@pytest.mark.parametrize(("drop_last", "lengths"), [(True, [2, 4, 4]), (False, [4, 4, 4])])
def test_len_is_the_current_epochs_from_its_first_batch_to_its_last(drop_last, lengths):
    loader = Loader(range(11), 3, grad_accum_steps=2, drop_last=drop_last)
    for length in lengths:
        assert len(loader) == length
        assert [len(loader) for _ in loader] == [length] * length


@pytest.mark.parametrize("loader", [Loader(Numbers(9), 2), Loader(range(9), 2, repeat=True)])
def test_an_unknown_length_raises_type_error_and_the_loader_is_still_true(loader):
    with pytest.raises(TypeError, match="no length"):
        len(loader)
    assert loader


def test_a_streams_epoch_has_a_fraction_once_its_length_is_known():
    loader = Loader(Numbers(8), 2, repeat=True, shuffle_buffer=5)
    assert [loader.fractional_epoch for _ in islice(loader, 7)] == [0, 0, 0.75, 1, 1.25, 1.5, 1.75]


def test_a_trillion_samples_start_and_seek_at_once():
    loader = Loader(range(10**12), 1000)
    first = next(iter(loader))
    loader.seek(2 * 10**12 + 5000)
    assert loader.epoch == 2
    assert len({*first.tolist(), *next(iter(loader)).tolist()}) == 2000
    assert first.max() > 0.99 * 10**12


@pytest.mark.parametrize("data", [range(30), Numbers(30)])
def test_each_epoch_has_a_new_order_and_each_seed_too(data):
    loader = Loader(data, 30)
    assert epoch(loader) != epoch(loader)
    assert epoch(Loader(data, 30)) == epoch(Loader(data, 30)) != epoch(Loader(data, 30, seed=1))


@pytest.mark.parametrize("data", [range(12), Numbers(12)])
def test_leaving_a_loop_after_the_last_batch_loses_no_epoch(data):
    loader, unbroken = Loader(data, 4), Loader(data, 4)
    assert [[b.tolist() for b in islice(loader, 3)] for _ in range(3)] == [epoch(unbroken) for _ in range(3)]


@pytest.mark.parametrize("data", [range(40), Numbers(40)])
def test_iterators_are_lazy_and_follow_the_loader(data):
    loader = Loader(data, 4, shuffle=False)
    early, running = iter(loader), iter(loader)
    next(running)
    state = loader.state_dict()
    next(running)
    loader.load_state_dict(state)
    assert [next(early).tolist(), next(running).tolist()] == [[4, 5, 6, 7], [8, 9, 10, 11]]


@pytest.mark.parametrize("data", [range(30), Numbers(30)])
def test_batch_sizes_can_change_between_steps_and_the_steps_are_remembered(data):
    loader = Loader(data, 2, shuffle=False, shuffle_buffer=7)
    seen = []
    for batch in loader:
        seen += batch.tolist()
        loader.configure(**{4: {"grad_accum_steps": 3}, 10: {"micro_batch_size": 1}}.get(loader.position, {}))
    assert seen == list(range(28))
    resumed = Loader(data, 5, shuffle=False, shuffle_buffer=7)
    resumed.load_state_dict(loader.state_dict())
    steps = [[(0, 2)], [(2, 4)], [(4, 10)], [(10, 13)], [(25, 28)], [(28, 33)], [(33, 38)]]
    assert [resumed.step_range(step) for step in (0, 1, 2, 3, 8, 9, 10)] == steps


@pytest.mark.parametrize("data", [range(10), Numbers(10)])
@pytest.mark.parametrize(("position", "at_epoch", "batches"), [(4, 0, 1), (8, 1, 3), (12, 1, 2), (20, 2, 2)])
def test_seek_finds_the_epoch(data, position, at_epoch, batches):
    loader = Loader(data, 4)
    loader.seek(position)
    assert loader.epoch == at_epoch
    assert len(epoch(loader)) == batches


@pytest.mark.parametrize("data", [range(5), Numbers(5)])
def test_data_smaller_than_a_step_must_be_padded_or_repeated(data):
    with pytest.raises(DataError, match="5 samples, but one step takes 8"):
        epoch(Loader(data, 8))
    assert epoch(Loader(data, 8, shuffle=False, drop_last=False)) == [[0, 1, 2, 3, 4, 0, 1, 2]]
    assert next(iter(Loader(data, 8, shuffle=False, repeat=True))).tolist() == [0, 1, 2, 3, 4, 0, 1, 2]


@pytest.mark.parametrize("data", [[], Numbers(0), Files([4, 4], keep=lambda row: False)])
def test_an_empty_pass_is_an_error_even_when_repeating(data):
    with pytest.raises(DataError, match=r"no rows|is empty"):
        epoch(Loader(data, 1, repeat=True))


def test_two_workers_on_a_plain_iterable_dataset_give_every_row_once():
    assert sorted(Job(1, 4, 1, 2).run(Numbers(40), 10, collate_fn=lambda r: {"id": torch.tensor(r)})[0]) == [*range(40)]


def test_a_resume_far_into_a_run_transforms_no_skipped_row():
    class Costly:
        calls = 0

        def __len__(self):
            return 10**7

        def __getitem__(self, index):
            self.calls += 1
            return index

    loader = Loader(Costly(), 8)
    loader.seek(8 * 200_000)
    resumed = Loader(data := Costly(), 8)
    resumed.load_state_dict(loader.state_dict())
    assert next(iter(resumed)).tolist() == next(iter(loader)).tolist()
    assert data.calls == 8 + 2, "one batch, and the two rows that identify the data"


def test_a_resume_in_a_later_pass_reads_one_round():
    _, state = Job(1, 10).run(Files([100, 60]), 72, repeat=True, shuffle_buffer=20)
    Job(1, 10).run(data := Files([100, 60]), 1, state, repeat=True, shuffle_buffer=20)
    assert len(data.read_ids) <= 2 * 20, "a round may lie in two pieces of a lane"


def test_whole_batches_are_fetched_where_the_data_set_can():
    class Batched(NumbersByIndex):
        def __getitems__(self, indices):
            return [len(indices)] * len(indices)

    assert epoch(Loader(Batched(), 3)) == [[3, 3, 3]] * 2


class NumbersByIndex:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index


def test_a_batch_can_be_changed_without_harm_to_later_ones():
    loader = Loader(Files([3], arrow=True), 3, drop_last=False, grad_accum_steps=2, shuffle=False)
    assert [batch["id"].add_(10).tolist() for batch in loader] == [[10, 11, 12]] * 2


@pytest.mark.parametrize("data", [[document(n) for n in range(8)], Files([8])])
@pytest.mark.parametrize("num_workers", [0, 5])
def test_pinning_and_many_workers_raise_no_warning(data, num_workers):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        (batch,) = Loader(data, 8, pin_memory=True, num_workers=num_workers, shuffle=False)
    assert samples_of(batch) == list(range(8))
    assert batch["id"].is_pinned() == torch.accelerator.is_available()


@pytest.mark.parametrize(
    "option",
    [
        {"micro_batch_size": 0},
        {"micro_batch_size": 2.0},
        {"grad_accum_steps": True},
        {"seed": -1},
        {"lanes": 0},
        {"shuffle": "no"},
        {"num_workers": -1},
        {"pack": 2048},
        {"skip": [(5, 5)]},
        {"skip": (1, 2)},
        {"timeout": 0},
        {"topology": 2},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        Loader(range(4), **{"micro_batch_size": 1, **option})


def test_several_ranks_without_a_process_group_are_an_error(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("samestep.runtime.topology.group_comes_later", False)  # Lightning may be imported.
    with pytest.raises(TopologyError, match="WORLD_SIZE is 2, but there is no process group"):
        Loader(range(4), 1)


def test_iterating_inside_a_dataloader_worker_is_refused():
    class Wrapper(IterableDataset):
        def __iter__(self):
            return iter(Loader(range(4), 1))

    batches = iter(DataLoader(Wrapper(), num_workers=1, multiprocessing_context="fork"))
    with pytest.raises(SamestepError, match="inside a DataLoader worker"):
        next(batches)
    assert list(batches) == []  # This also ends the worker, for which the garbage collector would wait 5 s.


def test_gather_refuses_what_it_cannot_unpad():
    loader = Loader(range(3), 2, drop_last=False)
    assert [loader.gather({"a": (b, b.numpy())})["a"][1].size for b in loader] == [2, 1]
    with pytest.raises(ConfigError, match="one entry per sample"):
        loader.gather(torch.tensor(0.5))
    with pytest.raises(TopologyError, match="simulated"):
        Loader(range(4), 1, topology=Topology.simulated(0, 2)).gather([1])
