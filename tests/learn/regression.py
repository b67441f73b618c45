"""A regression with autoregressive errors, seen through noise, and its exact fits."""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, signal

import jaxsamp as js
from jaxsamp.distributions import Normal

model = js.StateSpaceModel(
    lambda p: Normal(p["first"], 1),
    lambda p, x, u: Normal(p["a"] * x, p["q"]),
    lambda p, x, u: Normal(x + p["mean"] + p["slope"] * u, p["r"]),
)
CONSTRAINTS = {"a": js.interval(-1, 1), "q": js.positive, "r": js.positive}
PLAIN = {"a": 0.5, "first": 0.0, "mean": 0.0, "q": 1.0, "r": 1.0, "slope": 0.0}
TRUTH = {"a": 0.7, "first": 8.0, "mean": 2.0, "q": 0.8, "r": 0.8, "slope": 1.0}


def exact(p, ys, us):
    """The Kalman filter's log-likelihood."""
    a, first, mean, q, r, slope = (float(p[name]) for name in PLAIN)
    state, variance, total = first, 1.0, 0.0
    for y in (ys - mean - slope * us).tolist():
        state, variance = a * state, a * a * variance + q * q
        if not math.isnan(y):
            spread = variance + r * r
            total -= (math.log(2 * math.pi * spread) + (y - state) ** 2 / spread) / 2
            state, variance = state + variance / spread * (y - state), variance * r * r / spread
    return total


def simulate(us, seed=0, **changes):
    p, (moves, errors) = TRUTH | changes, np.random.default_rng(seed).normal(size=(2, len(us)))
    states = signal.lfilter([1], [1, -p["a"]], p["q"] * moves, zi=[p["a"] * p["first"]])[0]
    return states + p["mean"] + p["slope"] * us + p["r"] * errors


class Maximum(NamedTuple):
    at: np.ndarray
    value: float
    errors: np.ndarray


def maximum(log_likelihood, start, axes=None):
    """The maximum of a function of a vector. `axes` are directions with errors near 0.1."""
    start = np.array(start, float)
    axes = np.eye(len(start)) if axes is None else axes

    def loss(v):
        return -log_likelihood(start + axes @ v)

    found, steps = optimize.minimize(loss, 0 * start), 1e-4 * np.eye(len(start))
    signs = [(s, t) for s in (1, -1) for t in (1, -1)]
    information = [
        [sum(s * t * loss(found.x + s * a + t * b) for s, t in signs) / 4e-8 for a in steps]
        for b in steps
    ]
    errors = np.sqrt(np.abs(np.diag(axes @ np.linalg.pinv(information) @ axes.T)))
    return Maximum(start + axes @ found.x, -found.fun, errors)


def best_fit(ys, us, **changes):
    axes = np.eye(6)
    axes[[2, 5], 5] = np.array([-us.mean(), 1]) / (us.std() or 1)
    start = list((TRUTH | changes).values())
    return maximum(lambda v: exact(dict(zip(PLAIN, v, strict=True)), ys, us), start, axes)
