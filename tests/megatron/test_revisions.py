"""Changing the data of a `pretrain()` run at a resume."""

import json
import signal

from samestep.megatron.saved import read_state
from tests.megatron.launch import Remote
from tests.support.changing_run import LAST_STEP, SAVE_INTERVAL, VOCABULARY, go_through_revisions


def test_a_run_repeats_and_loses_no_token_through_revisions_a_kill_and_other_rank_counts(megatron, tmp_path):
    def run(launch):
        section = launch.section | {"pack": {"seq_length": launch.seq_length + 1}}
        (tmp_path / "config.json").write_text(json.dumps(section))
        flags = f"""
            --samestep-config {tmp_path}/config.json --save {tmp_path} --load {tmp_path} --save-interval {SAVE_INTERVAL}
            --seq-length {launch.seq_length} --global-batch-size {launch.global_batch_size} --micro-batch-size 1
            --train-iters {LAST_STEP} --override-opt-param-scheduler --vocab-size {VOCABULARY} --num-layers 1
        """
        if launch.is_killed:
            result = megatron.pretrain(flags, meddle=Remote("job.die_in", launch.until), fails=True)
            assert result.codes == [-signal.SIGKILL]
        else:
            result = megatron.pretrain(f"{flags} --exit-interval {launch.until}", ranks=launch.ranks)
        return {
            iteration + 1: [[*sample["tokens"][1], sample["labels"][1][-1]] for sample in samples]
            for iteration, samples in result.steps().items()
        }

    go_through_revisions(tmp_path, run)
    assert [each["position"] for each in read_state(tmp_path)["revisions"]] == [24, 72]
