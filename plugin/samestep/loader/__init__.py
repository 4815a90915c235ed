"""`Loader`, and the clock and the interface that it shares with `prepare`."""
