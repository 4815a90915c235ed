"""Training loops as tutorials write them."""

from functools import partial
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

from samestep import ConfigError, StateError
from tests.deepspeed import jobs
from tests.deepspeed.jobs import NUMBERS, config, initialize, order, samples, train
from tests.support.ranks import run_processes

# No epoch is a whole number of steps.
DATA = {
    "indexed": lambda: NUMBERS,
    "stream": jobs.Numbers,
    "sampler": lambda: DataLoader(NUMBERS[:46], 2, shuffle=True),
}


def micro_step(engine, batch):
    engine.backward(engine(*batch))
    engine.step()


def epoch_loop(folder, data, tag, looks):
    """Each epoch's batches. Every epoch ends in a checkpoint."""

    def evaluate(batches=None):
        with torch.no_grad():
            assert not looks or [engine(*batch) for batch in islice(loader, batches)]

    engine, loader = initialize(data=data())
    first, epochs = engine.load_checkpoint(folder, tag)[1]["epoch"] + 1 if tag else 0, []
    if looks:
        next(iter(loader))
    evaluate()
    for epoch in range(first, 3):
        assert loader.epoch == epoch
        loader.sampler.set_epoch(epoch)
        epochs.append([])
        for number, batch in enumerate(loader):
            if number in (0, 4):
                evaluate(None if epoch else 2)  # With a batch in hand.
            micro_step(engine, batch)
            epochs[-1].append(batch[0].tolist())
            if number in (1, 2, 8):
                evaluate(None if number == 1 else 2)
        evaluate()
        engine.save_checkpoint(folder, f"epoch{epoch}", {"epoch": epoch})
        evaluate()
    return epochs


def looking(folder):
    for name, data in DATA.items():
        run = partial(epoch_loop, str(folder / name), data)
        plain = run(None, looks=False)
        assert run("epoch0", looks=False) == plain[1:], name
        assert run(None, looks=True) == plain, name
        assert run("epoch0", looks=True) == plain[1:], name


def test_peeking_and_evaluating_on_the_training_data_change_no_epoch(tmp_path):
    run_processes(2, looking, tmp_path)


def listing():
    engine, loader = initialize()
    train(engine, loader, 4)
    listed = [[number for inputs, _ in loader for number in inputs.tolist()] for _ in range(2)]
    assert listed == order([48, 48], start=48)
    with pytest.raises(ConfigError, match=r"took 108 samples .* step 5, which trained on 12.*torch.no_grad"):
        train(engine, loader, 5)

    engine, loader = initialize()
    while engine.global_steps < 2:
        micro_step(engine, next(iter(loader)))
    assert loader.position == 24
    with pytest.raises(ConfigError, match="6 batches, of which 5 were new"):
        train(engine, [next(iter(loader)) for _ in range(6)], 3)


def test_listing_moves_the_loader_and_cannot_be_mixed_with_training():
    run_processes(1, listing)


def never_stepping(folder):
    engine, loader = initialize()
    taken = list(islice(loader, 3))
    engine.save_checkpoint(folder)
    engine, resumed = initialize()
    engine.load_checkpoint(folder)
    return resumed.position, sum(len(batch[0]) for batch in taken)


def test_a_script_that_never_steps_the_engine_saves_the_loaders_own_place(tmp_path):
    ((position, taken),) = run_processes(1, never_stepping, tmp_path)
    assert position == taken > 0


def overflowing(folder):
    settings = config(bf16={"enabled": True, "check_grad_overflow": True}, zero_optimization={"stage": 2})
    engine, loader = initialize(settings)
    for batch in islice(loader, 12):
        engine.backward(engine(*batch) * (float("inf") if engine.global_steps else 1))
        engine.step()
    assert engine.skipped_steps == 1
    engine.save_checkpoint(folder)
    assert samples([jobs.resume(folder, partial(initialize, settings), 3)]) == order([12], start=24)


def test_a_step_that_overflows_uses_up_its_samples(tmp_path):
    run_processes(1, overflowing, str(tmp_path))


def rolling_back(folder):
    engine, loader = initialize()
    engine.save_checkpoint(folder)
    train(engine, loader, 2)
    for _ in range(2):
        engine.load_checkpoint(folder)
    assert samples([train(engine, loader, 1)]) == order([12])
    micro_step(engine, next(iter(loader)))
    engine.load_checkpoint(folder)  # As for a last evaluation, which is fine.
    with pytest.raises(StateError, match="in the middle of a step"):
        train(engine, loader, 1)


def test_training_goes_on_after_a_rollback_unless_that_came_inside_a_step(tmp_path):
    run_processes(1, rolling_back, str(tmp_path))
