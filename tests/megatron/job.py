"""One rank of a `pretrain()` job: runs the example script, and records what it trains on."""

import json
import os
import pickle
import signal
import subprocess
import sys
from functools import partial
from importlib import import_module
from unittest import mock

import torch
from megatron.core import mpu
from megatron.core.rerun_state_machine import RerunDataIterator, get_rerun_state_machine
from megatron.training import checkpointing, get_args, global_vars, training

import samestep.megatron
from tests.megatron.launch import NEWEST, RELEASE, Batch, Loss

script = import_module("examples.megatron_pretrain" if RELEASE >= NEWEST else "tests.megatron.older_script")


_steps_done = []


def now():
    """The current iteration, from 0. Before 0.21, Megatron keeps it in a local variable."""
    return global_vars.get_train_state().iteration if RELEASE >= (0, 21) else get_args().iteration + len(_steps_done)


def _counted(step):
    def counted(*args, **kwargs):
        result = step(*args, **kwargs)
        _steps_done.append(step)
        return result

    return counted


def pretrain(events, argv, provider, plugin, meddle):
    def record(event):
        with events.open("ab") as file:
            pickle.dump(event, file)

    def next_batch(iterator):
        batch = real_next(iterator)
        arrays = {name: tensor.numpy().copy() for name, tensor in batch.items()}
        place = (mpu.get_data_parallel_rank(), mpu.get_data_parallel_world_size())
        reader = (torch.distributed.get_rank(), readers.setdefault(id(iterator), len(readers)))
        record(Batch(now(), torch.is_grad_enabled(), *place, reader, arrays))
        return batch

    def forward_step(*args):
        output, loss_func = real_step(*args)

        def recorded(loss_mask, losses):
            result = loss_func(losses)
            record(Loss(now(), torch.is_grad_enabled(), result[0].item()))
            return result

        return output, partial(recorded, *loss_func.args)

    readers = {}
    training.train_step, training.dummy_train_step = _counted(training.train_step), _counted(training.dummy_train_step)
    real_next, RerunDataIterator.__next__ = RerunDataIterator.__next__, next_batch
    real_step, script.forward_step = script.forward_step, forward_step
    if provider is not None:
        script.gpt_datasets = provider
    if not plugin:
        samestep.megatron.datasets_provider = lambda provider: provider
    if meddle is not None:
        meddle()
    sys.argv = [script.__file__, *argv]
    script.main()


def die_in_the_save_of(iteration, complete):
    """SIGKILL at the first moment at which a checkpoint counts as complete, or at the last at which it does not."""
    real_print, real_save = checkpointing.print_rank_0, checkpointing.dist_checkpointing.serialization.save_config

    def print_rank_0(message, *args, **kwargs):
        if complete and f"successfully saved checkpoint from iteration {iteration:7d}" in message:
            os.kill(os.getpid(), signal.SIGKILL)
        real_print(message, *args, **kwargs)

    def save_config(config, folder):
        real_save(config, folder)
        if not complete and str(folder).endswith(f"{iteration:07d}"):
            os.kill(os.getpid(), signal.SIGKILL)

    checkpointing.print_rank_0, checkpointing.dist_checkpointing.serialization.save_config = print_rank_0, save_config


def die_in(iteration):
    """SIGKILL before the iteration, counted from 0, has taken a batch."""
    real_step = script.forward_step

    def forward_step(*args):
        if now() == iteration:
            os.kill(os.getpid(), signal.SIGKILL)
        return real_step(*args)

    script.forward_step = forward_step


def reject_a_loss_in(iteration, *, persistent):
    """Have the rerun state machine run an iteration again, and if the fault persists, save and exit."""
    real_step, calls = script.forward_step, []

    def forward_step(*args):
        calls.append(now())
        rejected = calls[-1] == iteration
        result = 1.0 if persistent or not rejected else float(len(calls))
        get_rerun_state_machine().validate_result(
            torch.tensor(result), lambda _: rejected, message="planted", fatal=persistent
        )
        return real_step(*args)

    script.forward_step = forward_step


def signal_every_process_in(iteration):
    """As a cluster's scheduler does when the time is up: SIGTERM to the rank and to its workers."""
    real_step = script.forward_step

    def forward_step(*args):
        if now() == iteration:
            subprocess.run([sys.executable, "-Sc", f"import os; os.killpg({os.getpid()}, 15)"], start_new_session=True)
        return real_step(*args)

    script.forward_step = forward_step


def take_an_extra_batch():
    real_step = script.forward_step

    def forward_step(iterator, model):
        next(iterator)
        return real_step(iterator, model)

    script.forward_step = forward_step


def as_stream(counts, vp_stage=None):
    """The script's own samples as streams of token rows, read from front to back."""
    import datasets

    def rows(dataset):
        texts = [dataset._query_document_sample_shuffle_indices(i)[0] for i in range(min(len(dataset), 200))]
        stream = datasets.Dataset.from_dict({"input_ids": texts}).to_iterable_dataset()
        return samestep.Loader(stream, 1, shuffle=False, lanes=1)

    return [rows(dataset) for dataset in _own_datasets(counts, vp_stage)]


_own_datasets = script.gpt_datasets


def log_token_losses():
    """Print what an oracle needs: each micro-batch's labels that count, with their losses. TensorBoard prints too."""
    real_step = script.forward_step
    board = sys.modules["torch.utils.tensorboard"] = mock.Mock()
    board.SummaryWriter().add_scalar = lambda name, value, step: print(
        f"BOARD {step} {name}={float(value)}", flush=True
    )

    def forward_step(iterator, model):
        def after(module, args, kwargs, output):
            seen.append(kwargs["labels"])

        seen = []
        with model.register_forward_hook(after, with_kwargs=True):
            output, loss_func = real_step(iterator, model)
        if output.ndim == 2 and mpu.get_tensor_model_parallel_rank() == 0:
            counted = loss_func.args[0] != 0
            pairs = list(zip(seen[0][counted].tolist(), output[counted].tolist(), strict=True))
            print("TOKENS", json.dumps([torch.is_grad_enabled(), now(), pairs]), flush=True)
        return output, loss_func

    script.forward_step = forward_step
