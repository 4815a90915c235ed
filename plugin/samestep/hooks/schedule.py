"""The arithmetic of `batch_size_schedule`, which maps a position to the global batch size from there on."""

from collections.abc import Mapping


def batch_size_at(schedule: Mapping[int, int] | None, position: int, default: int) -> int:
    """The global batch size of a step that starts at `position`. `default` holds before the first entry."""
    reached = [start for start in schedule or () if start <= position]
    return schedule[max(reached)] if schedule and reached else default


def step_range(schedule: Mapping[int, int] | None, step: int, default: int, position: int = 0) -> range:
    """The positions of the step that comes `step` whole steps after `position`."""
    for start in sorted(schedule or ()):
        if start > position:
            size = batch_size_at(schedule, position, default)
            steps = min(step, -((position - start) // size))
            position, step = position + steps * size, step - steps
    size = batch_size_at(schedule, position, default)
    return range(position + step * size, position + (step + 1) * size)
