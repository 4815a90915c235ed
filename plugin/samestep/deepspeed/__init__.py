"""The DeepSpeed hook. Importing it does not import DeepSpeed."""
