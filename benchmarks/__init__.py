"""samestep beside its peers. `make bench` runs everything and writes docs/benchmarks.md."""
