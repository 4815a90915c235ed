"""Turns what users hand in into sources, and text into tokens."""
