"""FSDP2 and torch.distributed.checkpoint. A step has six samples, on two ranks and then on three."""

import os
from functools import partial
from itertools import islice
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

import samestep
from samestep.transformers import Trainer
from tests.support.data import Files, document
from tests.support.kills import all_under_way, note, run_killed, take_notes
from tests.support.ranks import run_processes
from tests.transformers.jobs import arguments, forget_accelerate

SAVED, KILLED, STEPS = 3, 5, 8
ROWS = [{"input_ids": torch.tensor([number, number + 1])} for number in range(27)]
PACK, REVISED = {"pack": samestep.Pack(4)}, {"revise_at": 6 * SAVED}


def mixed(**weights):
    return samestep.mix({name: (Files([9, 4, 7]), weight) for name, weight in weights.items()})


def own(data, **options):
    return lambda size, **sizes: samestep.Loader(data(), size, repeat=True, shuffle_buffer=8, **options, **sizes)


def foreign(size, **sizes):
    return samestep.prepare(DataLoader(ROWS[:24], size, shuffle=True), repeat=True, **sizes)


def documents():
    return list(map(document, range(27)))


# The loader before the kill, and the one after it. A revision may add keys to the state, or take some away.
CASES = {
    "indexed": [own(lambda: ROWS)] * 2,
    "stream": [own(lambda: Files([9, 4, 7]), **PACK)] * 2,
    "mix": [own(lambda: mixed(a=3, b=1), **PACK)] * 2,
    "foreign": [foreign] * 2,
    "more sources": [own(lambda: mixed(a=1), **PACK), own(lambda: mixed(a=1, b=1), **PACK, **REVISED)],
    "now packed": [own(lambda: ROWS), own(lambda: ROWS, **PACK, **REVISED)],
    "other packing": [own(documents, **PACK), own(documents, pack=samestep.Pack(16, method="best_fit"), **REVISED)],
}


def train(folder, case, pause=None):
    torch.manual_seed(0)
    model = fully_shard(torch.nn.Linear(1, 6))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    loader = CASES[case][not pause](1, grad_accum_steps=6 // dist.get_world_size())

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True), loader=loader)

    if not pause:
        dcp.load(loaded := state(), checkpoint_id=folder / case / "checkpoint")
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    step = loader.step
    for batch in loader:
        note(folder / case, step, batch["input_ids"].tolist())
        model(batch["input_ids"].float()[..., None]).square().mean().backward()
        if loader.step > step:
            optimizer.step()
            optimizer.zero_grad()
            if (step := loader.step) == SAVED:
                dcp.async_save(state(), checkpoint_id=folder / case / "checkpoint").result()
            if step == KILLED and pause:
                pause()
            if step == STEPS:
                break


def resume_all(function, folder, cases):
    return [function(folder, case) for case in cases]


def steps_of(loader, first, last):
    return {step: sorted(batch["input_ids"].tolist()) for step, batch in zip(range(first, last), loader, strict=False)}


def test_a_killed_loop_goes_on_with_the_same_steps_on_other_ranks(tmp_path):
    run_killed(2, all_under_way, partial(train, tmp_path), list(CASES))
    for case, (before, _) in CASES.items():
        assert take_notes(tmp_path / case) == steps_of(before(6), 0, KILLED), case
    run_processes(3, resume_all, train, tmp_path, list(CASES))
    for case, (before, after) in CASES.items():
        list(islice(unbroken := before(6), SAVED))
        if after is not before:
            state, unbroken = unbroken.state_dict(), after(6)
            unbroken.load_state_dict(state)
        assert take_notes(tmp_path / case) == steps_of(unbroken, SAVED, STEPS), case


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("step", [1, -1])
def test_other_settings_are_refused_by_name_and_not_as_damage(tmp_path, step):
    saved, other = [samestep.Loader(ROWS, 1), samestep.Loader(ROWS, 1, **PACK)][::step]
    next(iter(saved))
    dcp.save({"loader": saved}, checkpoint_id=tmp_path)
    with pytest.raises(samestep.StateError, match="pack was"):
        dcp.load({"loader": other}, checkpoint_id=tmp_path)


def shard_on_the_cpu(original, state, *args, fsdp_plugin=None, **kwargs):
    """Accelerate chooses FSDP only for accelerators. All that follows from that choice works on the CPU too."""
    original(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin:
        state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
        state.fsdp_plugin = fsdp_plugin


def train_with_trainer(folder, case, pause=None, resumes=True):
    class Noting(Trainer):
        def training_step(self, model, inputs, *args):
            if self.state.global_step == KILLED and pause:
                pause()
            note(folder / case, self.state.global_step, inputs["input_ids"].tolist())
            return super().training_step(model, inputs, *args)

    forget_accelerate()
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2100, **sizes))
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6 // dist.get_world_size()}
    options |= {"max_steps": STEPS, "save_steps": SAVED if pause else 100, "learning_rate": 0.01}
    stock = AcceleratorState.__init__
    with (
        mock.patch.object(AcceleratorState, "__init__", lambda *a, **k: shard_on_the_cpu(stock, *a, **k)),
        mock.patch.dict(os.environ),
    ):
        args = arguments(folder / case, fsdp=True, fsdp_config={"version": 2, "state_dict_type": case}, **options)
        trainer = Noting(model, args, train_dataset=mixed(a=3, b=1), samestep={"pack": {"seq_length": 4}})
        trainer.train(resume_from_checkpoint=resumes and not pause)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def unbroken_and_resumed(folder, case):
    return train_with_trainer(folder / "unbroken", case, resumes=False), train_with_trainer(folder, case)


def test_a_killed_trainer_goes_on_with_the_same_steps_and_losses_on_other_ranks(tmp_path):
    case = "SHARDED_STATE_DICT"
    run_killed(2, all_under_way, partial(train_with_trainer, tmp_path), [case])
    killed = take_notes(tmp_path / case)
    unbroken_losses, losses = run_processes(3, unbroken_and_resumed, tmp_path, case)[0]
    unbroken = list(take_notes(tmp_path / "unbroken" / case).items())
    assert (killed, take_notes(tmp_path / case)) == (dict(unbroken[:KILLED]), dict(unbroken[SAVED:]))
    assert len(losses) == STEPS
    assert losses == pytest.approx(unbroken_losses, rel=1e-4)
