"""The batch size may change during a run, by a schedule or by the script."""

from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samestep import ConfigError
from samestep.hooks.schedule import batch_size_at, step_range
from tests.deepspeed import jobs
from tests.deepspeed.jobs import config, initialize, order, samples, unbroken_and_resumed
from tests.support.ranks import run_processes

RAMP = {"batch_size_schedule": {"0": 4, "10": 12, "40": 24}}
SIZES = [4, 4, 4, 12, 12, 12, 24, 24]


@given(st.dictionaries(st.integers(0, 200), st.integers(1, 30)), st.integers(1, 30), st.integers(0, 100))
def test_step_ranges_are_those_of_counting_step_by_step(schedule, default, first):
    position = first
    for step in range(30):
        size = [default, *(size for start, size in sorted(schedule.items()) if start <= position)][-1]
        assert batch_size_at(schedule, position, default) == size
        assert step_range(schedule, step, default, first) == range(position, position + size)
        position += size


def scheduled(folder):
    builds = [
        partial(initialize, config(RAMP)),
        partial(initialize, config(RAMP, zero_optimization={"stage": 2}), jobs.Numbers()),
    ]
    return [unbroken_and_resumed(folder / str(n), build, save_at=4) for n, build in enumerate(builds)]


def scheduled_on_three(folder):
    engine, loader = initialize(config(RAMP))
    with pytest.raises(ConfigError, match=r'size 4 from "batch_size_schedule".*size 2 times the 3 data-parallel'):
        jobs.train(engine, loader, 1)
    with pytest.raises(ConfigError, match=r"calls set_train_batch_size\(\)"):
        engine.set_train_batch_size(24)
    return jobs.resume(folder / "0", partial(initialize, config(RAMP)))


def test_a_schedule_survives_a_resume_on_ranks_that_could_not_have_run_its_start(tmp_path):
    indexed, stream = zip(*run_processes(2, scheduled, tmp_path), strict=True)
    assert samples(indexed) == order(SIZES)
    assert samples(stream) == order(SIZES, jobs.Numbers())
    resumed = run_processes(3, scheduled_on_three, tmp_path)
    assert samples(resumed) == order(SIZES)[4:]
    assert jobs.losses(resumed) == pytest.approx(jobs.losses(indexed)[4:], rel=1e-4)


def resized(folder):
    def resize(engine):
        if engine.global_steps == 1:
            engine.set_train_batch_size(8)
        if engine.global_steps == 6:
            engine.set_train_micro_batch_size(3)

    loop = partial(jobs.train, after_step=resize)
    steps = unbroken_and_resumed(folder, partial(initialize, data=jobs.Numbers()), loop=loop)
    return steps, jobs.resume(folder, partial(initialize, config(batch=16), jobs.Numbers()), 6)


def test_the_scripts_batch_size_is_restored_unless_the_config_has_changed(tmp_path):
    steps, changed = zip(*run_processes(2, resized, tmp_path), strict=True)
    assert samples(steps) == order([12, 8, 8, 8, 8, 8, 12, 12], jobs.Numbers())
    assert samples(changed) == order([16], jobs.Numbers(), start=44)


def resized_with_a_batch_in_hand(folder):
    def loop(engine, loader, until):
        def batches():
            for batch in jobs.RepeatingLoader(loader):
                engine.set_train_batch_size(8 + 4 * (engine.global_steps // 2))
                yield batch

        return jobs.train(engine, batches(), until)

    builds = [partial(initialize, data=data) for data in (jobs.NUMBERS, jobs.Numbers())]
    return [unbroken_and_resumed(folder / str(n), build, save_at=4, loop=loop) for n, build in enumerate(builds)]


def test_the_script_may_set_the_size_at_the_top_of_its_loop(tmp_path):
    indexed, stream = zip(*run_processes(2, resized_with_a_batch_in_hand, tmp_path), strict=True)
    sizes = [8, 8, 12, 12, 16, 16, 20, 20]
    assert samples(indexed) == order(sizes)
    assert samples(stream) == order(sizes, jobs.Numbers())
