"""Built-in adapters, one module per foreign library. samestep finds them through entry points."""
