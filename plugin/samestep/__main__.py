"""`python -m samestep`, which is also how launchers start `samestep run`."""

import sys

from samestep.cli import main

if __name__ == "__main__":
    sys.exit(main())
