"""Turns the chain of nodes inside an `IterableDataset` into parts."""
