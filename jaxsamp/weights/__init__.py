"""Weighted samples, and the one place that normalises and resamples weights."""
