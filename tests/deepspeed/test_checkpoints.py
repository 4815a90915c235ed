"""What `save_checkpoint` and `load_checkpoint` carry, and what `read_state` finds."""

import json
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import deepspeed
import pytest
import torch

from samestep import StateError
from samestep.deepspeed.saved import KEY, DeepSpeedRecord, encode, read_state
from tests.deepspeed import jobs
from tests.deepspeed.jobs import config, initialize, order, samples, train
from tests.support.data import through_json
from tests.support.ranks import run_processes


def next_step(engine, loader):
    return samples([train(engine, loader, engine.global_steps + 1)])[0]


def own_state(folder):
    engine, loader = initialize()
    assert engine.load_checkpoint(folder) == (None, None)
    train(engine, loader, 2)
    own = {"best": 0.5, "samestep": "mine", "global_steps": 12}
    engine.save_checkpoint(folder, "tag", own)
    assert own == {"best": 0.5, "samestep": "mine", "global_steps": 12}
    assert read_state(folder) == read_state(f"{folder}/tag") == through_json(loader.state_dict())

    train(engine, loader, 6)
    _, loaded = engine.load_checkpoint(folder)  # A rollback in the same process.
    assert (loaded["best"], loaded["samestep"]) == (0.5, "mine")
    assert KEY not in loaded
    assert next_step(engine, loader) == order([12] * 3)[2]


def test_the_scripts_own_client_state_is_kept(tmp_path):
    run_processes(1, own_state, str(tmp_path))


def inside_a_step(folder):
    for micro_steps in (0, 1, 5):
        engine, loader = initialize(data=jobs.Numbers())
        train(engine, loader, 2)
        batches = iter(loader)
        for _ in range(micro_steps):
            engine.backward(engine(*next(batches)))
            engine.step()
        next(batches)
        engine.save_checkpoint(folder)
        expected = order([12] * 3, jobs.Numbers())[2:]
        assert samples([jobs.resume(folder, partial(initialize, data=jobs.Numbers()), 3)]) == expected

    engine, loader = initialize()
    loader.seek(30)
    engine.save_checkpoint(folder)
    assert samples([jobs.resume(folder, initialize, 1)]) == order([12], start=30)


def test_batches_that_no_optimizer_step_has_used_are_trained_on_after_a_resume(tmp_path):
    run_processes(1, inside_a_step, str(tmp_path))


def other_data(folder):
    engine, loader = initialize()
    train(engine, loader, 2)
    engine.save_checkpoint(folder)
    engine.load_checkpoint(folder, load_module_only=True)
    assert next_step(engine, loader) == order([12])[0]

    engine, loader = initialize(data=jobs.NUMBERS[:30])
    engine.load_checkpoint(folder, None, True, True, True, True)
    assert next_step(engine, loader) == order([12], jobs.NUMBERS[:30])[0]

    engine, loader = initialize()
    engine.load_checkpoint(folder, load_optimizer_states=False)
    assert (engine.global_steps, loader.position) == (2, 24)

    engine, loader = initialize(config({"seed": 8}))
    with pytest.raises(StateError, match=r"seed was 7 and is now 8.*load_module_only=True"):
        engine.load_checkpoint(folder)
    assert loader.position == 0


def test_weights_alone_start_the_data_afresh_and_a_resume_needs_the_same_order(tmp_path):
    run_processes(1, other_data, str(tmp_path))


def without_state(folder):
    ours, plain, stale = (str(folder / name) for name in ("ours", "plain", "stale"))
    engine, loader = initialize()
    train(engine, loader, 2)
    engine.save_checkpoint(ours)
    engine, _, loader, _ = deepspeed.initialize(model=jobs.Model(), config=config())
    _, loaded = engine.load_checkpoint(ours)
    train(engine, [(torch.tensor([1, 2]), torch.tensor([1, 2]))], 3)
    engine.save_checkpoint(plain)
    engine.save_checkpoint(stale, client_state={KEY: loaded[KEY]})
    assert read_state(plain) is None

    for path, found in ((plain, "no data state"), (stale, "stale data state of step 2")):
        with pytest.raises(StateError, match=f"{found}.*start_position.*36 samples"):
            initialize()[0].load_checkpoint(path)
    for start in (0, 36):
        build = partial(initialize, config({"start_position": start}))
        assert samples([jobs.resume(plain, build, 4)]) == order([12], start=start)
        assert samples([jobs.resume(ours, build, 3)]) == order([12], start=24)


def test_a_checkpoint_without_a_data_state_needs_a_start_position(tmp_path):
    run_processes(1, without_state, tmp_path)


class Marker:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def write_checkpoint(folder, content, zipped=True):
    (folder / "tag").mkdir(exist_ok=True)
    (folder / "latest").write_text("tag\r\n")
    file = folder / "tag" / "mp_rank_00_model_states.pt"
    torch.save({"module": {"weight": torch.ones(3)}, **content}, file, _use_new_zipfile_serialization=zipped)
    return file


TEXT = '{"samestep_deepspeed":1,"global_steps":2,"first_batch_size":12,"batch_size":12,"loader":{"position":24}}'


def test_the_saved_format_stays_as_it_is():
    saved = DeepSpeedRecord(global_steps=2, first_batch_size=12, batch_size=12, loader={"position": 24})
    assert (KEY, encode(saved)) == ("samestep_state", TEXT)


def golden(folder):
    """Stand-ins for checkpoints of the first release: its text in place of today's."""
    for name, text in json.loads(Path(__file__).with_name("golden.json").read_text()).items():
        data = {"indexed": jobs.NUMBERS, "stream": jobs.Numbers()}[name]
        engine, loader = initialize(data=data)
        engine.save_checkpoint(folder, name)
        file = folder / name / "mp_rank_00_model_states.pt"
        torch.save(torch.load(file, weights_only=False) | {"global_steps": 5, "samestep_state": text}, file)
        engine.load_checkpoint(folder)
        assert next_step(engine, loader) == order([8], data, start=60)[0]


def test_a_checkpoint_of_the_first_release_resumes_with_its_batch_size(tmp_path):
    run_processes(1, golden, tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
def test_read_state_unpickles_nothing(tmp_path, zipped):
    marker = Marker(tmp_path / "marker")
    write_checkpoint(tmp_path, {"own": marker, KEY: TEXT}, zipped)
    assert read_state(tmp_path) == {"position": 24}
    assert not marker.path.exists()
    pickle.loads(pickle.dumps(marker))
    assert marker.path.exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_read_state_names_what_is_damaged(tmp_path, zipped):
    assert read_state(tmp_path) is read_state(tmp_path / "missing") is None
    write_checkpoint(tmp_path, {KEY: TEXT.replace(":1,", ":2,")}, zipped)
    with pytest.raises(StateError, match="newer release"):
        read_state(tmp_path)
    file = write_checkpoint(tmp_path, {KEY: TEXT}, zipped)
    file.write_bytes(file.read_bytes()[:300])
    with pytest.raises(StateError, match=r"Cannot read .*mp_rank_00_model_states"):
        read_state(tmp_path)
    (tmp_path / "latest").write_text("gone")
    with pytest.raises(StateError, match="'gone', which does not exist"):
        read_state(tmp_path)


def test_states_and_schedules_are_read_without_deepspeed():
    modules = "samestep.deepspeed.saved, samestep.hooks.schedule, samestep.cli.run"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'deepspeed' not in sys.modules"], check=True)
