import jax
import numpy as np
import pandas as pd
import pytest

import jaxsamp as js
from jaxsamp.distributions import Normal
from tests.exact import approx, assert_likelihood, assert_mean, kalman, keys, slope

model = js.StateSpaceModel(
    lambda p: Normal(0, 1),
    lambda p, x, u: Normal(p["a"] * x + u, 1),
    lambda p, x, u: Normal(x + p["level"], 1),
)
PARAMS = {"a": 0.7, "level": np.array([0.5, -1.0, 2.0])}
YS = [np.array([1.0, np.nan, 0.3, 1.2]), [-1, 0], pd.Series([2.5, 1.0, 3.0])]
US = [np.array([0.1, 0.0, -0.4, 1.0]), [0.5, -0.5], pd.Series([0.0, -1.0, 1.0])]
PANEL = js.Panel(YS, US, specific="level")


def exact(a, levels=PARAMS["level"]):
    return sum(
        kalman(np.asarray(y) - level, a, 1, 1, 1, 0, 1, np.asarray(u)).log_likelihood
        for y, u, level in zip(YS, US, levels, strict=True)
    )


def test_the_likelihood_of_a_panel_is_unbiased_and_has_the_right_gradient():
    def estimate(params, key):
        return js.log_likelihood(key, model, params, PANEL, num_particles=300).value

    values, slopes = js.map_runs(lambda k: jax.value_and_grad(estimate)(PARAMS, k), keys(400))
    assert_likelihood(values, exact(0.7), error=0.01)
    assert_mean(slopes["a"], slope(exact, 0.7), bias=0.02, error=0.03)
    last = slope(lambda level: exact(0.7, [0.5, -1, level]), 2.0)
    assert_mean(slopes["level"][:, 2], last, bias=0.01, error=0.01)


def test_series_have_their_own_noise_and_a_failure_names_its_series():
    far = js.StateSpaceModel(
        model.initial, model.transition, lambda p, x, u: Normal(0, p["level"] + 0.2 * abs(x))
    )
    same = js.Panel([YS[0]] * 16, [US[0]] * 16, specific=["level"])

    def estimate(key, level):
        return js.log_likelihood(key, far, {"a": 0.7, "level": level}, same, num_particles=200)

    levels = np.full((200, 16), 0.3)
    levels[0, 5] = -9
    found = js.map_runs(estimate, keys(200), levels)
    assert (found.value[0], found.failed_series[0]) == (-np.inf, 5)
    assert "of series 5" in repr(jax.tree.map(lambda x: x[0], found))
    # With one key for all of the series, the spread would be four times the stated error.
    assert np.std(found.value[1:]) == approx(np.mean(found.standard_error[1:]), rel=0.3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: js.Panel(np.zeros((3, 4))), "list with one entry for each series"),
        (lambda: js.Panel(YS, US[:2]), "each of its 3 series"),
        (lambda: js.Panel(YS, US[::-1]), "In series 0 .* inputs has 3 rows"),
        (lambda: js.Panel([np.zeros((3, 2)), np.zeros(3)]), "differ only in length"),
        (lambda: js.Panel([[1.0], np.zeros(0)]), "In series 1 .* at least 1"),
        (lambda: js.Panel(YS, US, ["levels"]), "specific names 'levels'"),
        (lambda: js.Panel(YS, US, ["a"]), "a is specific, so it needs a leading axis of 3"),
    ],
)
def test_a_mistake_in_a_panel_is_explained(make, message, key):
    with pytest.raises((TypeError, ValueError), match=message):
        js.log_likelihood(key, model, PARAMS, make(), num_particles=10)


def test_a_panel_holds_its_own_inputs(key):
    with pytest.raises(ValueError, match="its own inputs"):
        js.log_likelihood(key, model, PARAMS, PANEL, inputs=US, num_particles=10)
