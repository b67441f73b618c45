import numpy as np
import pytest
from scipy import optimize

import jaxsamp as js
from jaxsamp.distributions import Custom, Normal
from tests.exact import approx

YS = 10 + 2 * np.random.default_rng(0).normal(size=25)
VALUES = np.linspace(0.6, 3.2, 14)
START = {"mean": 0.0, "sd": 1.0}
normal = js.StateSpaceModel(
    lambda p: Normal(), lambda p, x, u: Normal(p["mean"], p["sd"]), lambda p, x, u: Normal(x, 1)
)
simulator = js.StateSpaceModel(
    normal.initial, lambda p, x, u: Custom(Normal(p["mean"], p["sd"]).sample), normal.observation
)


def exact(sd):
    variance = sd**2 + 1
    return -len(YS) * (np.log(2 * np.pi * variance) + YS.var() / variance) / 2


def exact_interval(drop=1.9207):
    top = np.sqrt(YS.var() - 1)
    return [optimize.brentq(lambda x: exact(x) - exact(top) + drop, end, top) for end in (0, 9)]


def as_profile(values, heights, status=0, error=0):
    errors = np.full(len(values), error)
    return js.Profile(values, heights, errors, None, np.full(len(values), status), "x")


def test_the_profile_of_a_simulator_and_its_plot(key):
    profile = js.profile_likelihood(key, simulator, START, YS, "sd", VALUES, num_particles=1000)
    assert js.check(profile).log_likelihood[2:] == approx(exact(VALUES[2:]), abs=0.4)
    assert profile.params["sd"] == approx(VALUES)
    assert profile.interval() == approx(exact_interval(), abs=0.08)
    ax = js.plot.profile(profile)
    assert ax.get_xlabel() == "sd"
    assert f"{profile.interval()[1]:.3g}" in ax.get_title()


@pytest.mark.slow
def test_the_profile_of_a_panel_by_gradients_spares_the_points_that_are_sound(key):
    panel, values = js.Panel([YS[:10], YS[10:]]), np.r_[-1, VALUES]
    profile = js.profile_likelihood(
        key, normal, START, panel, "sd", values, num_particles=8, constraints={"sd": js.positive}
    )
    assert profile.status.tolist() == [js.Status.BAD_START] + [0] * 14
    assert profile.log_likelihood == approx(np.r_[-np.inf, exact(VALUES)], abs=0.01)
    assert profile.params["mean"][1:] == approx(np.full(14, YS.mean()), abs=0.02)
    assert profile.interval(0.9) == approx(exact_interval(1.3528), abs=0.02)


@pytest.mark.slow
def test_a_profile_with_nothing_left_to_fit(key):
    start, held = START | {"mean": YS.mean()}, {"mean": js.fixed}
    profile = js.profile_likelihood(
        key, normal, start, YS, "sd", VALUES, num_particles=8, constraints=held
    )
    assert profile.log_likelihood == approx(exact(VALUES), abs=0.01)


def test_the_interval_covers_in_spite_of_monte_carlo_error():
    rng, values, covered = np.random.default_rng(0), np.linspace(-4, 4, 12), []
    for estimate in rng.normal(size=300):
        heights = -((values - estimate) ** 2) / 2 + 3 * rng.normal(size=12)
        low, high = as_profile(values, heights, error=1).interval(0.8)
        covered.append(low < 0 < high)
    assert np.mean(covered) == approx(0.8, abs=0.07)


def test_an_end_beyond_the_values_is_infinite():
    values = np.linspace(-1, 4, 11)
    assert as_profile(values, -(values**2) / 2).interval() == approx((-np.inf, 1.96), abs=0.01)


@pytest.mark.parametrize(
    ("params", "name", "values", "message"),
    [
        (START, "scale", VALUES, "the parameters are .'mean', 'sd'."),
        (START | {"sd": np.ones(2)}, "sd", VALUES, "of one number"),
        (START, "sd", 1.0, "must be a vector"),
    ],
)
def test_a_mistake_is_explained(params, name, values, message, key):
    with pytest.raises(ValueError, match=message):
        js.profile_likelihood(key, normal, params, YS, name, values, num_particles=8)


def test_a_misspelt_option_is_refused_with_nothing_left_to_fit(key):
    options = {"num_particles": 8, "constraints": {"mean": js.fixed}, "resamplr": "residual"}
    with pytest.raises(TypeError, match="resamplr"):
        js.profile_likelihood(key, normal, START, YS, "sd", VALUES, **options)


def test_an_interval_needs_a_level_and_enough_points():
    with pytest.raises(ValueError, match="between 0 and 1"):
        as_profile(VALUES, exact(VALUES)).interval(95)
    with pytest.raises(ValueError, match="needs 5 different values"):
        as_profile(VALUES[:4], exact(VALUES[:4])).interval()
    with pytest.raises(js.SamplingError, match="ZERO_WEIGHTS"):
        as_profile(VALUES, exact(VALUES), js.Status.ZERO_WEIGHTS.value).interval()
