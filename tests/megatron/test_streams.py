"""`pretrain()` on streams. The oracle is an unbroken run on one rank, itself checked against plain iteration."""

import json
import shutil
import signal

import numpy as np
import pyarrow.parquet as pq
import pytest

from samestep.megatron.saved import read_state
from tests.megatron.launch import CP, GLOBAL_BATCH, PP, RELEASE, SEQ_LENGTH, TP, VPP, Remote

FILES = "--data-path web --split 8,1,1 --data-cache-path cache"
ASYNC = "--async-save --use-persistent-ckpt-worker"
wide = pytest.mark.wide


@pytest.fixture(scope="module")
def train(megatron):
    """Runs the script with a provider of streams."""

    def run(flags, *, provider=None, **options):
        return megatron.pretrain(f"{FILES} {flags}", provider=provider or Remote("data.streams"), **options)

    return run


@pytest.fixture(scope="module")
def unbroken(train):
    return train("--eval-iters 1 --save unbroken")


@pytest.fixture
def checkpoint(megatron, unbroken, tmp_path):
    """A copy of the unbroken run's checkpoints, as they were after iteration 3."""
    shutil.copytree(megatron.cwd / "unbroken/iter_0000003", tmp_path / "iter_0000003")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("3")
    return tmp_path


def config(folder, **section):
    (folder / "config.json").write_text(json.dumps({"samestep": section}))
    return f"--samestep-config {folder / 'config.json'}"


def test_each_pass_has_every_row_once_in_a_new_order(megatron, unbroken):
    rows = pq.read_table(list(megatron.cwd.glob("train-*.parquet")))["input_ids"].to_pylist()
    seen = [[*sample["tokens"][1], sample["labels"][1][-1]] for sample in unbroken.samples()]
    assert sorted(seen[: len(rows)]) == sorted(rows)
    assert len(rows) < len(seen) and seen[len(rows) :] != seen[: len(seen) - len(rows)]


@pytest.mark.parametrize(
    "flags",
    [
        "--eod-mask-loss --reset-attention-mask",
        "--reset-position-ids --no-create-attention-mask-in-dataloader",
        *["--dataloader-inter-document-masking"] * (RELEASE >= (0, 19)),
    ],
)
def test_a_loader_of_token_rows_gives_the_batches_and_losses_of_gpt_dataset(megatron, train, flags):
    ours = train(f"{flags} --train-iters 3", provider=Remote("job.as_stream"))
    stock = megatron.pretrain(f"{FILES} {flags} --train-iters 3", plugin=False)
    assert ours.batches() == stock.batches() and ours.losses() == stock.losses()


def test_a_resume_equals_the_unbroken_run_bit_for_bit(train, unbroken, checkpoint):
    resumed = train(f"--eval-iters 1 --load {checkpoint} --num-workers 2")
    assert resumed.steps() == unbroken.steps(3) and resumed.losses() == unbroken.losses(3)
    assert resumed.losses(training=False) == unbroken.losses(3, training=False)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((2, ""), (2, PP)),
        ((2, TP), (4, "--micro-batch-size 1")),
        ((4, VPP), (1, "--micro-batch-size 4")),
        ((2, CP), (4, "--pipeline-model-parallel-size 4")),
        pytest.param((4, "--pipeline-model-parallel-size 4"), (4, f"{TP} --num-workers 1"), marks=wide),
        pytest.param((8, f"{TP} {PP}"), (4, CP), marks=wide),
        pytest.param((2, "--ckpt-format torch"), (1, "--ckpt-format torch"), marks=wide),
    ],
)
def test_a_resume_in_another_layout_goes_on_with_the_same_steps(train, unbroken, tmp_path, before, after):
    flags = f"--save {tmp_path} --load {tmp_path} --eval-iters 1"
    first = train(f"{flags} --exit-interval 3 {before[1]}", ranks=before[0])
    second = train(f"{flags} {after[1]}", ranks=after[0])
    assert list(second.steps()) == [3, 4, 5] and first.steps() | second.steps() == unbroken.steps()
    assert (first.steps(training=False) | second.steps(training=False))[4] == unbroken.steps(training=False)[4]


PACKED = {"pack": {"seq_length": SEQ_LENGTH + 1}}


@pytest.mark.parametrize(
    ("ranks", "layout"), [(8, f"{TP} {PP}"), pytest.param(4, f"{VPP} --micro-batch-size 1", marks=wide)]
)
def test_a_balanced_step_has_the_gradient_of_one_batch_on_one_rank(megatron, train, checkpoint, ranks, layout):
    flags = f"--load {checkpoint} --finetune --train-iters 2 --exit-interval 1 --no-save-optim --optimizer sgd --lr 1"
    flags += " --lr-warmup-fraction 0 --lr-decay-style constant --weight-decay 0 --clip-grad 0"
    flags += " --hidden-dropout 0 --attention-dropout 0 --reset-attention-mask --reset-position-ids"
    runs = {
        "whole": (1, f"--micro-batch-size {GLOBAL_BATCH}", False),
        "balanced": (ranks, f"{layout} --calculate-per-token-loss", True),
    }
    whole, balanced = (
        train(
            f"{flags} {own} --save {checkpoint / name} {config(checkpoint, balance=balance, **PACKED)}",
            provider=Remote("data.documents"),
            ranks=count,
        ).samples()
        for name, (count, own, balance) in runs.items()
    )
    assert whole != balanced and sorted(map(str, whole)) == sorted(map(str, balanced))
    folders = [checkpoint / "iter_0000003", *(checkpoint / name / "iter_0000001" for name in runs)]
    before, expected, found = megatron.call(1, Remote("data.read_weights"), folders).events
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected - before)


@pytest.mark.parametrize(
    ("section", "remedy"), [(PACKED, "Pass --calculate-per-token-loss"), pytest.param({}, 'Add "pack"', marks=wide)]
)
def test_balance_is_refused_where_it_would_change_the_gradient_or_the_shapes(train, tmp_path, section, remedy):
    assert remedy in train(config(tmp_path, balance=True, **section), fails=True).log


def test_a_batch_size_schedule_keeps_the_order_and_its_steps_are_in_the_state(train, unbroken, tmp_path):
    flags = f"--save {tmp_path} --load {tmp_path} "
    flags += "--train-iters 8" if RELEASE >= (0, 21) else "--train-samples 48"
    if RELEASE >= (0, 18):
        flags, without = f"{flags} --step-batch-size-schedule '0:4 {16 * SEQ_LENGTH}:8'", ["--global-batch-size"]
    else:
        flags, without = f"{flags} --rampup-batch-size 4 4 16", []
    runs = []
    for ranks in (2, 1, 2):  # Some releases exit at each change of the batch size.
        if sum(len(run.samples()) for run in runs) < 48:
            stop = "--exit-interval 3" * (not runs)
            runs.append(train(f"{flags} {stop}", ranks=ranks, without=["--train-iters", *without]))
    assert [len(step) for run in runs for step in run.steps().values()] == [4, 4, 4, 4, 8, 8, 8, 8]
    assert [sample for run in runs for sample in run.samples()] == unbroken.samples()
    assert read_state(tmp_path)["step"] == 8


@pytest.mark.parametrize(
    ("ranks", "layout"), [(2, ""), pytest.param(4, "--pipeline-model-parallel-size 4", marks=wide)]
)
def test_skipped_iterations_are_read_but_not_trained_on(train, unbroken, tmp_path, ranks, layout):
    flags = f"--save {tmp_path} --load {tmp_path} --iterations-to-skip 2 5 {layout}"
    runs = [train(f"{flags} --exit-interval 3", ranks=ranks), train(flags, ranks=ranks)]
    trained = sorted({loss.iteration for run in runs for loss in run.losses()})
    assert trained == [0, 2, 3, 5]
    for run in runs:
        run.events = [event for event in run.events if event.iteration in trained]
    assert runs[0].steps() | runs[1].steps() == {number: unbroken.steps()[number] for number in trained}


def test_a_range_skipped_after_a_spike_stays_skipped(train, unbroken, checkpoint):
    flags = f"--save {checkpoint} --load {checkpoint} {config(checkpoint, skip=[[24, 32]])}"
    runs = [train(f"{flags} --exit-interval 4", ranks=2), train(f"{flags} --exit-interval 5")]
    assert runs[0].steps() | runs[1].steps() == {3: unbroken.steps()[4], 4: unbroken.steps()[5]}
    assert read_state(checkpoint)["position"] == 5 * GLOBAL_BATCH


def test_a_step_that_is_rerun_in_place_takes_no_new_samples(train, unbroken):
    meddle = Remote("job.reject_a_loss_in", 2, persistent=False)
    steps = train("--rerun-mode validate_results", ranks=2, meddle=meddle).steps()
    assert steps == unbroken.steps() | {2: unbroken.steps()[2] * 2}


def test_a_checkpoint_of_the_rerun_state_machine_resumes_with_the_step_in_doubt(train, unbroken, tmp_path):
    flags = f"--rerun-mode validate_results --save {tmp_path} --load {tmp_path}"
    assert train(flags, meddle=Remote("job.reject_a_loss_in", 4, persistent=True), fails=True).codes == [16]
    assert read_state(tmp_path)["position"] == 4 * GLOBAL_BATCH
    assert train(flags, fails=True).steps() == {4: unbroken.steps()[4]}  # Megatron reruns it, then exits.
    assert train(f"{flags} --rerun-mode disabled").steps() == unbroken.steps(4)


@pytest.mark.parametrize(
    ("flags", "complete"), [("", True), (ASYNC, True), (ASYNC, False), pytest.param("", False, marks=wide)]
)
def test_a_kill_during_a_save_leaves_a_checkpoint_with_its_state(train, unbroken, tmp_path, flags, complete):
    flags = f"{flags} --save {tmp_path} --load {tmp_path} --save-interval 2"
    killed = train(flags, meddle=Remote("job.die_in_the_save_of", 4, complete), fails=True)
    assert killed.codes == [-signal.SIGKILL]
    iteration = 4 if complete else 2
    assert read_state(tmp_path)["position"] == iteration * GLOBAL_BATCH
    assert train(flags, ranks=2).steps() == unbroken.steps(iteration)
    assert read_state(tmp_path)["position"] == 6 * GLOBAL_BATCH


@pytest.mark.parametrize("complete", [False, pytest.param(True, marks=wide)])
def test_a_kill_during_a_non_persistent_save_leaves_a_checkpoint_with_its_state(train, unbroken, tmp_path, complete):
    flags = f"--save {tmp_path} --load {tmp_path} --save-interval 9"
    flags += " --non-persistent-ckpt-type global --non-persistent-save-interval 2"
    train(flags, meddle=Remote("job.die_in_the_save_of", 4, complete), fails=True)
    assert train(flags).steps() == unbroken.steps(4 if complete else 2)


def test_a_missing_state_is_an_error_until_the_config_says_where_to_start(train, unbroken, checkpoint):
    (checkpoint / "iter_0000003/samestep.json").unlink()
    flags = f"--load {checkpoint} --save {checkpoint}"
    refused = train(flags, fails=True)
    assert "holds no samestep.json" in refused.log and "start_position" in refused.log and not refused.events
    flags += " " + config(checkpoint, start_position=8)
    assert train(f"{flags} --exit-interval 4").samples() + train(flags).samples() == unbroken.samples()[8:32]


def test_a_stale_state_is_an_error(megatron, train, checkpoint):
    shutil.copy(megatron.cwd / "unbroken/iter_0000006/samestep.json", checkpoint / "iter_0000003")
    assert "saved after 48 samples, but Megatron resumes after 24" in train(f"--load {checkpoint}", fails=True).log


def test_other_files_are_an_error_but_finetuning_starts_afresh(train, unbroken, checkpoint):
    fewer = Remote("data.streams", train="train-[01].parquet")
    assert "saved with other" in train(f"--load {checkpoint}", provider=fewer, fails=True).log
    assert train(f"--load {checkpoint} --finetune").steps() == unbroken.steps()


def test_a_script_that_takes_batches_behind_megatrons_back_is_stopped(train):
    log = train("", meddle=Remote("job.take_an_extra_batch"), fails=True).log
    assert "Megatron has counted 0 training samples, but the loader has handed out 8" in log


def test_data_that_may_not_repeat_ends_with_an_error(train, tmp_path):
    assert "The data ended after 32 samples" in train(config(tmp_path, repeat=False), fails=True).log


@wide
def test_readers_outlive_the_signal_that_asks_megatron_to_save_and_exit(train, unbroken, tmp_path):
    flags = f"--num-workers 2 --exit-signal-handler --save {tmp_path}"
    assert train(flags, meddle=Remote("job.signal_every_process_in", 4)).samples() == unbroken.samples()[:40]
    assert read_state(tmp_path)["position"] == 5 * GLOBAL_BATCH


def test_a_provider_may_return_a_mix_and_an_empty_split(megatron, train):
    rows = pq.read_table(list(megatron.cwd.glob("valid-*.parquet")))["input_ids"].to_pylist()
    run = train("--eval-iters 1 --train-iters 2", provider=Remote("data.mixed"))
    assert sum(sample["tokens"][1] in [row[:-1] for row in rows] for sample in run.samples()) == 4
    assert run.losses(training=False)


def test_a_provider_may_keep_its_data_loader(train, tmp_path):
    flags, own = "--no-create-attention-mask-in-dataloader", Remote("data.own_batches")
    whole = train(f"{flags} --save {tmp_path}", provider=own, ranks=2)
    assert len({str(sample) for sample in whole.samples()[:16]}) == 16
    resumed = train(f"{flags} --load {tmp_path} --ckpt-step 3", provider=own, ranks=2)
    assert resumed.steps() == whole.steps(3) and resumed.losses() == whole.losses(3)
