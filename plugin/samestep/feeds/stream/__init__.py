"""Streams: lanes read blocks, the ranks plan each round on the counts, and each row moves once.

From large to small:

- A *unit* is usually a file. An *extent* is a unit, or a range of its bytes.
- A *pass plan* gives each lane its *course*: the extents that it reads in one pass (pass_plans.py, courses.py).
- A lane reads an extent *piece* by piece (extents.py). For each round it gives a *block* of rows (lanes.py), whose size
  its *pace* decides (pacing.py). A *run* is the part of a block that comes from one extent.
- From the blocks' reports, every rank works out the same *round* (rounds.py, intake.py).
- A revision works out what is left of a pass (leftovers.py), and makes a new pass plan of that (revising.py). An extent
  that was begun goes on as a *remnant*, which knows the rows and tokens that were *trained* on (remnants.py).
"""
