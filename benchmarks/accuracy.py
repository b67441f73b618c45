"""The time to a log-likelihood with a given error: its variance times the seconds of one call."""

import dataclasses
import functools
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsamp as js
from benchmarks.harness import Case, Run, Unavailable, keys
from benchmarks.models import VOLATILITY
from jaxsamp import distributions as d

CALLS, ERROR = 100, 0.1


@dataclasses.dataclass(frozen=True)
class Series:
    """A model with its data, and the R expression that makes it in bssm from the matrix `y`."""

    model: js.StateSpaceModel
    params: Any
    ys: np.ndarray
    in_bssm: str


def reference(name: str) -> np.ndarray:
    """The last column of a public data set whose licence keeps it out of the repository."""
    path = Path(os.environ.get("JAXSAMP_REFERENCE_DATA", ""), name)
    if not path.exists():
        raise Unavailable(f"{name} is not in JAXSAMP_REFERENCE_DATA")
    return np.loadtxt(path, delimiter=",", skiprows=1, usecols=-1)


def volatility(returns: np.ndarray, mu: float, phi: float, sigma: float) -> Series:
    priors = f"rho = uniform({phi}, -1, 1), sd_ar = halfnormal({sigma}, 1), mu = normal({mu}, 0, 1)"
    params = {"mu": mu, "phi": phi, "sigma": sigma}
    return Series(VOLATILITY.model, params, returns - returns.mean(), f"svm(y[, 1], {priors})")


def sp500() -> Series:
    from arch.data import sp500

    return volatility(100 * np.diff(np.log(sp500.load()["Adj Close"])), -0.2, 0.984, 0.18)


def thalamus() -> Series:
    model = js.StateSpaceModel(
        lambda p: d.Normal(0.0, 1.0),
        lambda p, x, u: d.Normal(p[0] * x, p[1]),
        lambda p, x, u: d.Binomial(50, jax.nn.sigmoid(x)),
    )
    in_bssm = (
        "ssm_ung(y[, 1], Z = 1, T = 0.99, R = sqrt(0.11), a1 = 0, P1 = 0.99^2 + 0.11, "
        "distribution = 'binomial', u = 50)"
    )
    return Series(model, (0.99, 0.11**0.5), reference("thalamus.csv"), in_bssm)


def counts(size: int) -> Series:
    move = 0.7 * np.eye(size) + 0.15 * np.eye(size, k=1)
    model = js.StateSpaceModel(
        lambda p: d.Normal(jnp.zeros(size), 0.5),
        lambda p, x, u: d.Normal(p @ x, 0.25),
        lambda p, x, u: d.Poisson(jnp.exp(1.5 + x)),
    )
    in_bssm = (
        f"{{I <- diag({size}); A <- 0.7 * I + 0.15 * (col(I) == row(I) + 1); ssm_mng(y, Z = I, "
        "T = A, R = I / 4, a1 = 0 * I[, 1], P1 = A %*% t(A) / 4 + I / 16, "
        "distribution = rep('poisson', ncol(y)), u = 0 * y + exp(1.5))}"
    )
    ys = js.simulate(jax.random.key(7), model, move, 100).observations
    return Series(model, move, np.asarray(ys), in_bssm)


def on_bssm(series: Series, size: int) -> Run:
    """bssm's look-ahead filter, in an R process that makes `CALLS` calls for each line it reads."""
    if not shutil.which("Rscript"):
        raise Unavailable("R is not installed")
    script = f"""
        suppressMessages(library(bssm)); given <- file("stdin", "r")
        y <- matrix(scan(given, nlines = 1, quiet = TRUE), {len(series.ys)}, byrow = TRUE)
        model <- {series.in_bssm}; cat("ready", fill = TRUE); flush(stdout())
        while (length(readLines(given, 1))) {{
          values <- replicate({CALLS}, logLik(model, particles = {size}, method = "psi"))
          writeLines(paste(values, collapse = " ")); flush(stdout())
        }}"""
    command = ["Rscript", "-e", script]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(*numbers: Any) -> list[str]:
        print(*numbers, file=worker.stdin, flush=True)
        return worker.stdout.readline().split()

    if ask(*series.ys.ravel()) != ["ready"]:
        raise Unavailable("R has no bssm")
    return lambda: np.array(ask(), float)


def accuracy_case(name: str, make: Callable[[], Series]) -> Case:
    def calls(estimate: Callable[..., jax.Array]) -> Run:
        series, many = make(), list(keys(CALLS))
        one = jax.jit(lambda key, params, ys: estimate(key, series.model, params, ys))
        given = jax.device_put((series.params, series.ys))
        return lambda: np.array([one(key, *given).block_until_ready() for key in many], float)

    def ours(*given: Any, size: int) -> jax.Array:
        return js.log_likelihood(*given, num_particles=size).value

    def bootstrap(*given: Any) -> jax.Array:
        return js.particle_filter(*given, num_particles=1024).log_likelihood

    return Case(
        "likelihood to within 0.1",
        name,
        1,
        "likelihoods",
        {
            "jaxsamp log_likelihood, 256 particles": lambda: calls(
                functools.partial(ours, size=256)
            ),
            "our bootstrap filter, 1,024 particles": lambda: calls(bootstrap),
            "bssm, 128 particles": lambda: on_bssm(make(), 128),
        },
        # A log-likelihood leans low by about half its variance.
        answer=lambda values: float(values.mean() + values.var() / 2),
        tolerance=3,
        extra=lambda values, seconds: f"(sd {values.std():.2g} in {seconds / CALLS * 1e3:.3g} ms)",
        weight=lambda values: float(values.var(ddof=1)) / ERROR**2 / CALLS,
    )


def cases() -> Iterator[Case]:
    series = {
        "pound/dollar": lambda: volatility(reference("pound_dollar.csv"), -0.9183, 0.9743, 0.1697),
        "S&P 500": sp500,
        "thalamus": thalamus,
        "3 counts": lambda: counts(3),
        "10 counts": lambda: counts(10),
    }
    yield from map(accuracy_case, series, series.values())
