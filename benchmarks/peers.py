"""A `Problem` in each peer. The imports are late, so that a missing peer leaves out only itself."""

import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks.harness import Run, Unavailable
from benchmarks.models import Problem


def scan_filter(
    problem: Problem, ys: jax.Array, size: int, resampler: str = "systematic"
) -> Callable[..., Any]:
    """`(key, params) -> log-likelihood`: a careful scan on BlackJAX's resamplers."""
    from blackjax.smc import resampling

    def run(key: jax.Array, p: Any) -> jax.Array:
        def step(cloud: Any, given: Any) -> tuple[Any, jax.Array]:
            (move_key, pick_key), y = given
            cloud = problem.move(p, move_key, cloud, y)
            logs = problem.log_fit(p, cloud, y)
            total = jax.nn.logsumexp(logs)
            picks = getattr(resampling, resampler)(pick_key, jnp.exp(logs - total), size)
            return jax.tree.map(lambda x: x[picks], cloud), total - np.log(size)

        first_key, key = jax.random.split(key)
        rows = jax.random.split(key, (len(ys), 2)), ys
        return jax.lax.scan(step, problem.first(p, first_key, size), rows)[1].sum()

    return run


def _one(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0], tree)


def _many(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[None], tree)


def pomp(problem: Problem, ys: jax.Array) -> tuple[Any, jax.Array]:
    """pypomp's form of a model, with its fast whole-cloud transition, and its parameter vector."""
    import pandas as pd
    import pypomp

    vector, unravel = ravel_pytree(_one(problem.first(problem.params, jax.random.key(0), 1)))
    states = [f"x{i:02}" for i in range(len(vector))]
    frame = pd.DataFrame(
        np.asarray(ys, float).reshape(len(ys), -1), 1.0 + np.arange(len(ys))
    ).add_prefix("y")
    shaped = isinstance(unravel(vector), jax.Array) and unravel(vector).ndim == 1
    structure = jax.tree.structure(unravel(vector))

    def join(x: dict[str, jax.Array]) -> Any:
        columns = [x[name] for name in states]
        return jnp.stack(columns, -1) if shaped else structure.unflatten(columns)

    def part(x: Any) -> dict[str, jax.Array]:
        return dict(
            zip(states, jnp.unstack(x, axis=-1) if shaped else jax.tree.leaves(x), strict=True)
        )

    def rinit(theta_: Any, key: jax.Array, covars: Any, t0: Any) -> Any:
        return part(_one(problem.first(theta_, key, 1)))

    def rproc(X_: Any, theta_: Any, key: jax.Array, covars: Any, t: Any, dt: Any) -> Any:
        return part(problem.move(theta_, key, join(X_), None))

    def dmeas(Y_: Any, X_: Any, theta_: Any, covars: Any, t: Any) -> jax.Array:
        y = jnp.stack([Y_[name] for name in frame]).reshape(ys.shape[1:])
        return problem.log_fit(theta_, join(X_), y)

    struct = pypomp.Pomp(
        frame,
        pypomp.PompParameters(problem.params),
        states,
        0.0,
        rinit,
        pypomp.vectorized(rproc),
        dmeas=dmeas,
        nstep=1,
    ).to_struct()
    return struct, jnp.array([problem.params[name] for name in struct.param_names])


def pomp_filter(problem: Problem, ys: jax.Array, size: int) -> Callable[..., Any]:
    """`keys -> log-likelihoods`. pypomp batches over parameter sets, so each run gets one."""
    from pypomp.functional import pfilter

    struct, vector = pomp(problem, ys)
    return lambda keys: pfilter(struct, jnp.tile(vector, (len(keys), 1)), size, keys[:, None])[
        "logLik"
    ]


def cuthbert_filter(problem: Problem, ys: jax.Array, size: int) -> Callable[..., Any]:
    """`key -> filter states`."""
    import cuthbert
    from cuthbert.smc.particle_filter import build_filter
    from cuthbertlib.resampling import systematic

    p = problem.params
    method = build_filter(
        lambda key: _one(problem.first(p, key, 1)),
        lambda key, x, y: _one(problem.move(p, key, _many(x), y)),
        lambda before, x, y: problem.log_fit(p, x, y),
        size,
        systematic.resampling,
    )

    def run(key: jax.Array) -> Any:
        first_key, key = jax.random.split(key)
        return cuthbert.filter(method, ys, method.init_prepare(key=first_key), key=key)

    return run


def on_particles(python: str | None, task: str, **options: Any) -> Run:
    """A task in the `particles` package, which needs NumPy 1 and so a process of its own."""
    if python is None:
        raise Unavailable("pass --particles with an interpreter that has it")
    script = Path(__file__).with_name("particles_worker.py")
    worker = subprocess.Popen(
        [python, "-P", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )

    def run() -> float:
        print(json.dumps({"task": task, **options}), file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    return run
