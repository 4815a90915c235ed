"""The config, and building a loader from it."""
