"""Counts a pass over a lone source, and says from that count where any pass is expected to end.

Passes can differ in size. A count therefore never decides which samples come, or where an epoch ends.
"""

from tqdm import tqdm

from samestep.feeds.stream.planner import Planner
from samestep.feeds.stream.rounds import Rounds
from samestep.state.loader import PassCount


def count_pass(planner: Planner, revised_at: int, show_progress: bool) -> PassCount:
    """Read to the end of the current pass, and keep no rows. `revised_at` counts the source's samples."""
    planner.open(0)
    rounds = planner.rounds[0]
    start = rounds.next
    # A pass with a revision in it is partly of other data, so only the next one shows the size of later passes.
    is_revised = revised_at * rounds.sample_cells > start.pass_start_cells
    sizes = []
    with tqdm(desc="samestep: counting a pass", unit=" samples", delay=2, disable=not show_progress) as bar:
        for pass_index in range(start.pass_index, start.pass_index + 1 + is_revised):
            first_cell = rounds.next.pass_start_cells
            while rounds.next.pass_index == pass_index:
                index = max(rounds.complete + planner.turns.removed, planner.anchor)
                planner.plan(index, [(index, index + 1)], pass_index)
                bar.update(rounds.complete - start.cells // rounds.sample_cells - bar.n)
            sizes.append(rounds.next.pass_start_cells - first_cell)
    return PassCount(cells=sizes[-1], known_pass=start.pass_index, known_cells=sizes[0])


def expected_end(rounds: Rounds, samples: int, passes: float) -> tuple[float, bool]:
    """After how many of the source's samples so many passes are done, as seen after `samples` of them.

    Also whether the end of the current pass is known. If not, that pass is taken to hold at least one more sample.
    """
    start, count = rounds.start_at(samples), rounds.count_at(samples)
    assert count is not None
    is_known, left = count.known_pass == start.pass_index, passes - start.pass_index
    least = (samples + 1) * rounds.sample_cells - start.pass_start_cells
    current = count.known_cells if is_known else max(count.cells, least)
    cells = start.pass_start_cells + min(left, 1) * current + max(left - 1, 0) * count.cells
    return cells / rounds.sample_cells, is_known
