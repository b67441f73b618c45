"""Exact answers in float64, and comparisons whose tolerance is the Monte Carlo error."""

import contextlib
import functools
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks.exact import assert_follows, kalman, slope  # noqa: F401

ROOT = Path(__file__).parent.parent


def approx(expected, **tolerances):
    """`pytest.approx` of something that may hold JAX arrays."""
    expected, tolerances = jax.tree.map(lambda x: np.asarray(x, float)[()], (expected, tolerances))
    return pytest.approx(expected, **tolerances)


def assert_mean(estimates, expected, bias=0.0, sds=4.5, error=0.003):
    """Independent estimates along the leading axis average to `expected`.

    Noise must not pass for agreement, so their standard error may be at most `error`, which is
    relative where `expected` is above 1. Set it to about 1.5 times what sound code gives.
    """
    estimates = np.asarray(estimates, float)
    found = estimates.std(0, ddof=1) / np.sqrt(len(estimates))
    gap = np.abs(estimates.mean(0) - expected)
    limit = sds * found + bias + 1e-6 * np.abs(expected)
    assert np.all(gap <= limit), f"{estimates.mean(0)} is not {expected}, to within {limit}"
    assert np.all(found <= error * np.maximum(np.abs(expected), 1)), f"too noisy: {found}"


def assert_likelihood(log_estimates, expected, bias=1e-3, error=0.003):
    """The exponentials of independent estimates are unbiased."""
    assert np.std(log_estimates) < 2, "too noisy to tell"
    assert_mean(np.exp(np.asarray(log_estimates, float) - expected), 1.0, bias, error=error)


def assert_posterior(chains, expected, reference_error=0.0):
    """The chains' means are right to within their Monte Carlo error, which is small."""
    summary = chains.summary()
    assert not np.any(chains.status)
    for name, value in expected.items():
        extra = reference_error[name] if isinstance(reference_error, dict) else reference_error
        error = np.hypot(summary.mcse[name], extra)
        assert np.all(np.abs(summary.mean[name] - value) < 4.5 * error), f"{name}\n{summary}"
        assert np.all(summary.mcse[name] < 0.15 * summary.sd[name]), f"{name}\n{summary}"


def assert_same(a, b, tolerance=0.0):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, tolerance, tolerance), a, b)


def keys(count, seed=0):
    """The keys of `split`, cut from one long list, since each length would be compiled."""
    return jax.random.wrap_key_data(_key_data(seed, max(count, 50_000))[:count])


@functools.cache
def _key_data(seed, count):
    with jax.core.eval_context():
        return np.asarray(jax.random.key_data(jax.random.split(jax.random.key(seed), count)))


def forward(first, moves, likelihoods):
    """A hidden Markov model's log-likelihood and filtered probabilities."""
    total, rows, belief = 0.0, [], np.asarray(first)
    for likelihood in likelihoods:
        belief = belief @ moves * likelihood
        total += np.log(belief.sum())
        rows.append(belief := belief / belief.sum())
    return total, np.array(rows)


def on_grid(points, first, move, fits):
    """The log-likelihood of a scalar state, and its smoothed means, by a filter on an even grid.

    `first(x)`, `move(t, x, later)` and `fits[t]` are densities, the last at the `points`.
    """
    width = points[1] - points[0]
    belief, total, kept = first(points) * width, 0.0, []
    for t, fit in enumerate(fits):
        moves = move(t, points[:, None], points) * width
        belief = belief @ moves * fit
        total += np.log(belief.sum())
        kept.append((belief := belief / belief.sum(), moves, fit))
    later, means = np.ones_like(points), []
    for belief, moves, fit in reversed(kept):
        means.append((belief * later) @ points / (belief @ later))
        later = moves @ (fit * later)
        later /= later.max()
    return total, np.array(means[::-1])


def pdf(x, loc, scale):
    return np.exp(-0.5 * ((x - loc) / scale) ** 2) / scale / np.sqrt(2 * np.pi)


def python(code, *args, **options):
    """Start a fresh interpreter on some code."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    return subprocess.Popen(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, **options)


def output_of(process, seconds=240):
    try:
        output = process.communicate(timeout=seconds)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return output


@contextlib.contextmanager
def compilations():
    """A list that grows whenever XLA compiles."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
