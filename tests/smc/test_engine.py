"""The engine, on Feynman-Kac models of its own."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsamp as js
from jaxsamp.distributions import Normal
from jaxsamp.smc import engine
from jaxsamp.smc.collectors import EachStep, Sum
from jaxsamp.smc.selection import as_resampling
from jaxsamp.weights.logspace import normalize, weighted_moments
from tests.exact import approx, assert_mean, keys
from tests.models import Y, linear_exact

MOMENTS = EachStep(lambda step: weighted_moments(step.new.weights, step.new.particles))


@dataclasses.dataclass(frozen=True)
class Autoregression(engine.FeynmanKac):
    twist_sd: float | None = None

    def move(self, key, y, parents):
        states = Normal(0.8 * parents).sample(key)
        return states, Normal(states, 0.5).log_prob(y)

    def log_twist(self, y, particles):
        return self.twist_sd and Normal(0.8 * particles, self.twist_sd).log_prob(y)


def run(key, model, size, threshold, collectors, active=None):
    first_key, noise = engine.draw_noise(key, 0, len(Y))
    cloud = engine.Cloud(Normal().sample(first_key, size), normalize(jnp.zeros(size)))
    resampling = as_resampling("systematic", threshold)
    return engine.run(model, resampling, cloud, jnp.asarray(Y), noise, collectors, active)


@pytest.mark.parametrize("threshold", [0.7, 1])
@pytest.mark.slow
def test_a_twist_changes_the_noise_and_not_the_answer(threshold):
    exact = linear_exact(0.8, Y)

    def runs(twist_sd, size, count):
        model = Autoregression(twist_sd)
        return js.map_runs(lambda k: run(k, model, size, threshold, {"x": MOMENTS}), keys(count))

    ratios = [
        np.exp(runs(sd, 5, 40_000).log_gains.sum(1) - exact.log_likelihood) for sd in (None, 1.5)
    ]
    assert_mean(np.transpose(ratios), 1, error=0.02)
    assert not np.allclose(*ratios)
    assert_mean(runs(1.5, 3000, 60).rows["x"][0], exact.filtered[0], bias=0.005)


def test_a_collector_carries_only_the_active_steps(key):
    total = Sum(lambda step: step.row, 0.0)
    found = run(key, Autoregression(), 5, 0.5, {"y": total}, jnp.array([True, True, False]))
    assert found.carries["y"] == approx(Y[:2].sum())


def test_a_collector_that_nobody_reads_costs_nothing(key):
    def work(collectors):
        likelihood = jax.jit(lambda k: run(k, Autoregression(), 99, 1, collectors).log_gains.sum())
        return likelihood.lower(key).compile().cost_analysis()["flops"]

    assert work({"x": MOMENTS}) == work({})
