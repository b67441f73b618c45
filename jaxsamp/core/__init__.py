"""What every sampler stands on: results, input checks, keys, compilation and batching."""
