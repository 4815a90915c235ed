"""One module for each group of cases. It has `CASES`, and may have `prepare()`, which writes what they read."""
