"""How far a pass has come in stored bytes. That is all there is to go by until a stream's first pass has ended."""

from samestep.feeds.stream.courses import Courses
from samestep.feeds.stream.pacing import bytes_into_extent
from samestep.feeds.stream.pass_plans import Line, extent_sizes
from samestep.order.arrays import Ints
from samestep.state.rounds import RoundStart


def share_read(start: RoundStart, courses: Courses, sizes: Ints) -> float:
    """The share of the bytes that lies before a round."""
    left = 0
    for lane, cursor in enumerate(start.cursors):
        if cursor:
            course = courses[lane]
            ahead = extent_sizes(Line(course.units, course.parts), sizes)[cursor.extents_done :]
            # Only strata keep count. Other lanes know no more than the end of their open block or row group.
            reached = (cursor.reach or 0) - course[cursor.extents_done].start
            into = bytes_into_extent(start, lane) if courses.plan.borders else reached
            left += int(ahead.sum()) - min(max(into, 0), int(ahead[0]))
    return max(1 - left / int(sizes.sum()), 0.0)
