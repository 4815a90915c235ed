"""A reader for each file format, and the columns and types of what they read."""
