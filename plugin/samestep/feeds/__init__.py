"""Feeds fetch the samples of a step plan: from indexed data, or from streams."""
