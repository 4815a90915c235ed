"""The earlier checkpoints of a run, from which a stream can be read on."""

from contextlib import suppress
from pathlib import Path

from samestep.cli.checkpoints import checkpoints_in, loader_state
from samestep.cli.job import Job
from samestep.cli.steps import skips_of_run
from samestep.errors import StateError
from samestep.hooks.resume import Checkpoint
from samestep.order.skips import Skips
from samestep.state.loader import LoaderState


def history(job: Job, position: int) -> list[tuple[LoaderState, Checkpoint]]:
    """The job's checkpoint and those beside it in the given folder, by their positions.

    They begin at the last revision up to `position`. Those of an abandoned try with other skips, revisions or order
    settings are left out.
    """
    latest = job.saved
    if latest is None or job.checkpoint is None:
        return []
    found, skips = {latest.position: (latest, job.checkpoint)}, Skips(skips_of_run(job))
    since = max((each.position for each in latest.revisions if each.position <= position), default=0)
    for checkpoint in checkpoints_in(Path(job.options.checkpoint)):
        with suppress(StateError):
            state, done = loader_state(checkpoint)
            revisions = [each for each in latest.revisions if each.position < state.position]
            if (
                since <= state.position < latest.position
                and done - state.step == job.steps_done - latest.step
                and state.skipped == skips.behind(state.position)
                and revisions == [each for each in state.revisions if each.position < state.position]
                and (state.order == latest.order or len(revisions) < len(latest.revisions))
            ):
                found[state.position] = state, checkpoint
    return [found[each] for each in sorted(found)]
