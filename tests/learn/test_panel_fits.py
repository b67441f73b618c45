import jax
import numpy as np
import pytest

import jaxsamp as js
from tests.exact import approx
from tests.learn.regression import CONSTRAINTS, PLAIN, TRUTH, exact, maximum, model, simulate
from tests.models import wrapped

LENGTHS, MEANS = [60, 25, 40, 8], np.array([50.0, -20.0, 0.0, 300.0])
US = [100 + 10 * np.random.default_rng(n).normal(size=n) for n in LENGTHS]
KNOWN = TRUTH | {"first": 0.0, "slope": 0.1}
YS = [simulate(US[i], i, **KNOWN | {"mean": MEANS[i]}) for i in range(4)]
PANEL = js.Panel(YS, US, specific=["mean"])
START = PLAIN | {"mean": np.zeros(4), "r": 0.8}
HELD = CONSTRAINTS | {"first": js.fixed, "r": js.fixed}


def log_likelihood(v):
    shared = KNOWN | {"a": v[0], "q": v[5], "slope": v[6]}
    return sum(exact(shared | {"mean": v[1 + i]}, YS[i], US[i]) for i in range(4))


def as_vector(p):
    return np.r_[p["a"], p["mean"], p["q"], p["slope"]].astype(float)


@pytest.fixture(scope="module")
def best():
    return maximum(log_likelihood, np.r_[0.7, MEANS, 0.8, 0.1], np.diag([1] * 6 + [0.01]))


@pytest.mark.slow
def test_the_gradient_fit_of_a_panel(best, key):
    fit = js.maximize_likelihood(key, model, START, PANEL, num_particles=16, constraints=HELD)
    assert log_likelihood(as_vector(js.check(fit).params)) > best.value - 0.05
    assert as_vector(fit.standard_errors) == approx(best.errors, rel=0.05)
    assert fit.log_likelihood == approx(best.value, abs=0.05)


@pytest.mark.slow
def test_the_gradient_fit_of_a_panel_that_cannot_look_ahead(best, key):
    hidden = wrapped(model, "transition")
    fit = js.maximize_likelihood(key, hidden, START, PANEL, num_particles=300, constraints=HELD)
    assert log_likelihood(as_vector(js.check(fit).params)) > best.value - 0.05
    assert as_vector(fit.standard_errors) == approx(best.errors, rel=0.1)


@pytest.mark.slow
def test_iterated_filtering_of_a_panel(best, key):
    fit = js.iterated_filtering(key, model, START, PANEL, num_particles=300, constraints=HELD)
    assert log_likelihood(as_vector(js.check(fit).params)) > best.value - 2
    assert fit.trace.params["mean"].shape == (100, 4)


@pytest.mark.slow
def test_plain_panel_iterated_filtering_keeps_each_series_within_its_own_bounds(best, key):
    start = KNOWN | {"mean": MEANS + 2, "q": 2.0}
    held = HELD | {"a": js.fixed, "slope": js.fixed, "mean": js.interval(MEANS - 5, MEANS + 5)}
    fit = js.iterated_filtering(
        key, model, start, PANEL, num_particles=300, constraints=held, step_size=0.05
    )
    top = maximum(lambda v: log_likelihood(np.r_[0.7, v, 0.1]), np.r_[MEANS, 0.8]).value
    assert log_likelihood(as_vector(js.check(fit).params)) > top - 1
    assert jax.tree.map(np.shape, fit.params) == jax.tree.map(np.shape, start)
