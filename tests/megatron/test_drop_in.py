"""`pretrain()` on .bin and .idx files. The oracle is the same script without samestep."""

import json
import shutil
from pathlib import Path

import pytest

from samestep.megatron.saved import read_state
from tests.megatron.launch import CP, GLOBAL_BATCH, PP, RELEASE, TP, VPP, Remote

FILES = "--split 8,1,1 --data-cache-path cache --data-path"
ONE, BLEND = f"{FILES} web", f"{FILES} 0.7 web 0.3 code"
EVAL = "--eval-iters 1"
EVAL_SIZES = "--eval-micro-batch-size 1 --eval-global-batch-size 6" if RELEASE >= (0, 18) else ""
wide = pytest.mark.wide


def assert_same_run(ours, stock):
    assert stock.losses() and ours.losses() == stock.losses()
    assert ours.losses(training=False) == stock.losses(training=False)
    assert ours.batches() == stock.batches()


@pytest.fixture(scope="module")
def stock(megatron):
    return megatron.pretrain(f"{BLEND} {EVAL} --save stock", plugin=False)


@pytest.fixture(scope="module")
def ours(megatron):
    return megatron.pretrain(f"{BLEND} {EVAL} --save ours --num-workers 2")


def test_training_validation_and_test_are_those_of_megatrons_loader(ours, stock):
    assert_same_run(ours, stock)
    assert [len(samples) for samples in ours.steps(training=False).values()] == [8, 8, 24]
    assert "corrupted checkpoint" not in ours.log


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, f"{ONE} --eod-mask-loss --reset-position-ids --reset-attention-mask"),
        (2, f"{ONE} {TP} --no-create-attention-mask-in-dataloader"),
        (2, f"{BLEND} {PP}"),
        (2, f"{ONE} {VPP}"),
        pytest.param(2, f"{ONE} {CP}", marks=wide),
        pytest.param(4, f"{BLEND} --pipeline-model-parallel-size 4", marks=wide),
        pytest.param(4, f"{ONE} {TP} {PP}", marks=wide),
        pytest.param(3, f"{ONE} --decrease-batch-size-if-needed --global-batch-size 14 {EVAL_SIZES}", marks=wide),
        pytest.param(1, f"{ONE} --no-mmap-bin-files --iterations-to-skip 2 5", marks=wide),
    ],
)
def test_every_layout_equals_megatrons_loader(megatron, ranks, flags):
    flags = f"{EVAL} {flags}"
    assert_same_run(megatron.pretrain(flags, ranks=ranks), megatron.pretrain(flags, ranks=ranks, plugin=False))


@pytest.mark.parametrize(("saver", "plugin"), [("ours", True), ("ours", False), ("stock", True)])
def test_checkpoints_resume_with_and_without_samestep(megatron, ours, stock, saver, plugin):
    resumed = megatron.pretrain(f"{BLEND} {EVAL} --load {saver} --ckpt-step 3", plugin=plugin)
    assert resumed.steps() == stock.steps(3) and resumed.losses() == stock.losses(3)
    assert resumed.losses(training=False) == stock.losses(3, training=False)


@pytest.mark.parametrize("form", ["torch_dist", "torch"])
def test_a_stock_cyclic_checkpoint_goes_on_only_at_a_start_position(megatron, stock, tmp_path, form):
    flags = f"{BLEND} {EVAL} --ckpt-format {form} --load {tmp_path}"
    megatron.pretrain(f"{flags} --save {tmp_path} --dataloader-type cyclic --exit-interval 3", plugin=False)
    assert "saved with --dataloader-type cyclic" in megatron.pretrain(flags, fails=True).log
    (tmp_path / "iter_0000003/run_config.yaml").unlink(missing_ok=True)  # Releases before 0.21 write none.
    assert "saved with --dataloader-type cyclic" in megatron.pretrain(flags, fails=True).log
    (tmp_path / "start.json").write_text('{"start_position": 24}')
    assert megatron.pretrain(f"{flags} --samestep-config {tmp_path}/start.json").samples() == stock.samples(3)


def test_a_released_state_goes_on(megatron, stock, tmp_path):
    """Every later release must go on from golden.json, so never change what it holds."""
    shutil.copytree(megatron.cwd / "stock", tmp_path, dirs_exist_ok=True)
    shutil.copy(Path(__file__).with_name("golden.json"), tmp_path / "iter_0000003/samestep.json")
    (tmp_path / "skip.json").write_text('{"skip": [[8, 16]]}')
    flags = f"{BLEND} {EVAL} --samestep-config {tmp_path}/skip.json --load {tmp_path} --ckpt-step 3 --exit-interval 5"
    resumed = megatron.pretrain(flags)
    assert resumed.samples() == stock.samples(4) and resumed.steps(training=False)[4] == stock.steps(training=False)[4]


def test_the_state_can_be_read_without_megatron(megatron, ours, stock):
    assert read_state(megatron.cwd / "ours")["position"] == 6 * GLOBAL_BATCH
    assert read_state(megatron.cwd / "ours/iter_0000003")["position"] == 3 * GLOBAL_BATCH
    assert read_state(megatron.cwd / "stock") is None


def test_a_finished_run_can_be_made_longer_on_more_ranks(megatron, ours):
    flags = f"{BLEND} {EVAL} --load ours --train-iters 9 --override-opt-param-scheduler"
    longer = megatron.pretrain(flags, ranks=2)
    assert list(longer.steps()) == [6, 7, 8] and longer.steps() == megatron.pretrain(flags, plugin=False).steps()


def test_a_shuffled_blend_cannot_be_made_longer_since_its_order_would_change(megatron, tmp_path):
    (tmp_path / "config.json").write_text('{"shuffle": true}')
    flags = f"{BLEND} --samestep-config {tmp_path}/config.json --save {tmp_path} --load {tmp_path}"
    megatron.pretrain(f"{flags} --exit-interval 1")
    log = megatron.pretrain(f"{flags} --train-iters 9 --override-opt-param-scheduler", fails=True).log
    assert "StateError" in log and "length was" in log


def test_a_resume_on_another_blend_is_refused(megatron, ours):
    log = megatron.pretrain(f"{FILES} 0.5 web 0.5 code --load ours --ckpt-step 3", fails=True).log
    assert "StateError" in log and "weights was" in log and "delete ours/iter_0000003/samestep.json" in log
    assert '"afresh_at_step": 3' in log


def test_another_blend_cannot_be_revised_but_can_start_afresh(megatron, ours, tmp_path):
    def other_blend(flags, section, **options):
        (tmp_path / "config.json").write_text(json.dumps(section))
        return megatron.pretrain(
            f"{FILES} 0.5 web 0.5 code --samestep-config {tmp_path}/config.json {flags}", **options
        )

    load, afresh = "--load ours --ckpt-step 3", {"afresh_at_step": 3}
    assert "cannot tell which rows are left" in other_blend(load, {"revise_at": 24}, fails=True).log
    first = other_blend(f"{load} --save {tmp_path} --exit-interval 4", afresh)
    second = other_blend(f"--load {tmp_path}", afresh)
    assert first.samples() + second.samples() == other_blend("--exit-interval 3", {}).samples()


@pytest.mark.parametrize(
    ("flags", "section", "provider", "message"),
    [
        ("--dataloader-type single", {}, None, "Pass --dataloader-type external"),
        (f"--split 1,0,0 {EVAL}", {}, None, "there is no validation data"),
        ("", {"batch_size_schedule": {"0": 8}}, None, "by --step-batch-size-schedule"),
        ("--save msc://profile/run", {"start_position": 0}, None, "cannot save with a URL as --save"),
        ("", {}, Remote("data.own_batches", drop_last=False), "Build it with drop_last=True"),
        ("", {}, str, "must return (training, validation, test)"),
        ("--full-validation --micro-batch-size 1", {}, Remote("data.streams"), "needs one of Megatron's own data sets"),
    ],
)
def test_what_cannot_work_is_named_before_training(megatron, tmp_path, flags, section, provider, message):
    (tmp_path / "config.json").write_text(json.dumps(section))
    refused = megatron.pretrain(
        f"{ONE} --samestep-config {tmp_path}/config.json {flags}", provider=provider, fails=True
    )
    assert message in refused.log and not refused.events


def test_virtual_stages_need_a_provider_that_takes_their_number(megatron):
    assert "keyword argument vp_stage" in megatron.pretrain(f"{ONE} {VPP}", ranks=2, provider=len, fails=True).log


def test_skipped_ranges_hold_across_restarts_and_megatron_counts_what_it_trained_on(megatron, stock):
    (megatron.cwd / "skip.json").write_text(json.dumps({"skip": [[8, 13], [32, 35]]}))
    flags = f"{BLEND} --samestep-config skip.json --save skip --load skip --save-interval 2"
    runs = [megatron.pretrain(f"{flags} --exit-interval {stop}", ranks=ranks) for stop, ranks in ((2, 1), (5, 2))]
    order = stock.samples()
    assert [sample for run in runs for sample in run.samples()] == order[:8] + order[13:32] + order[35:]
    assert read_state(megatron.cwd / "skip")["position"] == 5 * GLOBAL_BATCH


@wide
def test_a_new_phase_starts_its_data_where_megatron_does(megatron):
    def phases(plugin):
        flags = f"{EVAL} --phase-transition-iterations 2 --train-samples 48 --save phases{plugin} --load phases{plugin}"
        runs = [f"{ONE} {flags}", f"{BLEND} {flags} --exit-interval 4", f"{BLEND} {flags}"]
        return [megatron.pretrain(run, plugin=plugin, without=["--train-iters"]).steps() for run in runs]

    ours = phases(True)
    assert [list(steps) for steps in ours] == [[0, 1], [2, 3], [4, 5]] and ours == phases(False)


@wide
def test_evaluation_has_its_own_batch_sizes_and_needs_no_training(megatron, ours):
    flags = f"{BLEND} {EVAL} --load ours --skip-train {EVAL_SIZES}"
    evaluated = megatron.pretrain(flags).batches()
    assert evaluated and evaluated == megatron.pretrain(flags, plugin=False).batches()


@wide
def test_full_validation_reads_each_set_as_megatron_does(megatron):
    sets = "--train-data-path web --valid-data-path few few --multiple-validation-sets --full-validation"
    flags = f"{sets} --data-cache-path cache --micro-batch-size 1 --global-batch-size 1"
    ours = megatron.pretrain(flags)
    assert ours.losses(training=False)
    assert_same_run(ours, megatron.pretrain(flags, plugin=False))


def test_workers_outlive_the_signal_that_asks_megatron_to_save_and_exit(megatron, stock, tmp_path):
    flags = f"{BLEND} --num-workers 2 --exit-signal-handler --save {tmp_path}"
    assert megatron.pretrain(flags, meddle=Remote("job.signal_every_process_in", 1)).samples() == stock.samples()[:16]
    assert read_state(tmp_path)["position"] == 2 * GLOBAL_BATCH
