"""Streams: lanes read blocks, the ranks plan each round on the counts, and each row moves once."""
