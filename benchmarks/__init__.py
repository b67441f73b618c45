"""Timings, GPU counts and exact checks of every sampler. See docs/benchmarks.md."""
