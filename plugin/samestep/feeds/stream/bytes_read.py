"""How far a pass has come in stored bytes. That is all there is to go by until a stream's first pass has ended."""

from samestep.feeds.stream.courses import Courses
from samestep.feeds.stream.pacing import USUAL_EXPANSION, bytes_into_extent
from samestep.feeds.stream.pass_plans import Line, extent_sizes
from samestep.feeds.stream.reading import Reading
from samestep.state.rounds import RoundStart

_UNCOMPRESSED = (".arrow", ".csv", ".json", ".jsonl", ".tar", ".tsv", ".txt")


def share_read(start: RoundStart, courses: Courses, reading: Reading) -> float:
    """The share of the bytes that lies before a round."""
    reading, left = reading.viewed(courses.plan.view), 0.0
    files = reading.layout.files
    expansion = 1 if files and files[0].path.endswith(_UNCOMPRESSED) else USUAL_EXPANSION
    for lane, cursor in enumerate(start.cursors):
        if cursor:
            course, place = courses[lane], cursor.extents_done
            sizes = extent_sizes(Line(course.units, course.parts), reading.sizes)
            if not start.paces:  # Format 1 keeps no count, and knows only the end of the open block or row group.
                reached = max((cursor.reach or 0) - course[place].start, 0)
                read = float(sizes[:place].sum() + min(reached, sizes[place]))
            elif (pace := start.paces[lane]).expanded:
                read = pace.spent_before + min(bytes_into_extent(start, lane, expansion), sizes[place])
            else:  # An extent's size says little here, since a row group belongs to the extent in which it begins.
                read = pace.spent
            left += float(sizes.sum() - read)
    return min(max(1 - left / int(reading.sizes.sum()), 0.0), 1.0)
