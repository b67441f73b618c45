"""JAX plumbing: tracing, compiling, derivative rules, random numbers, loops and batches."""
