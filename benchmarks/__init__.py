"""Timings of every sampler beside its peers. Run `python -m benchmarks --help`."""
