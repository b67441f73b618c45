"""Data as people hold it: with an index, and with more digits than float32 has."""

import jax
import numpy as np
import pandas as pd
import pytest

import jaxsamp as js
from jaxsamp.core.tables import require_one_timeline
from jaxsamp.distributions import Binomial, Normal
from jaxsamp.filtering.model import as_problem
from tests.exact import approx

WALK = js.StateSpaceModel(
    lambda start: Normal(start, 1), lambda p, x, u: Normal(x, 0.1), lambda p, x, u: Normal(x, 0.2)
)
NOISE = np.random.default_rng(0).normal(size=(2, 200))
TRACK = np.cumsum(0.1 * NOISE[0]) + 0.2 * NOISE[1]
DAYS = pd.date_range("2021-03-01", periods=6)
Y = pd.Series(TRACK[:6], DAYS)
REMEDIES = r"float32 cannot resolve.*Centre them.*jax_enable_x64"


def accept(observations, inputs=None):
    return as_problem(WALK, None, observations, inputs)[1:]


@pytest.mark.parametrize(
    ("observations", "inputs"),
    [
        (Y, Y[::-1]),
        (Y[1:], Y[:-1]),
        (Y, Y[:4]),
        (Y, Y.reset_index(drop=True)),
        (Y, Y.tz_localize("UTC")),
        (Y.to_frame(), {"rain": Y, "sun": Y.shift(1, freq="D")}),
        ({"a": Y[1:], "b": Y[:-1]}, None),
        (Y.to_numpy(), (Y, Y[::-1])),
    ],
)
def test_different_indexes_are_refused(observations, inputs, key):
    with pytest.raises(ValueError, match=r"different indexes.*\.reindex.*\.shift.*\.to_numpy\(\)"):
        js.particle_filter(key, WALK, 0.0, observations, inputs=inputs, num_particles=10)


def test_equal_indexes_pair_rows_as_they_stand():
    utc = Y.tz_localize("UTC")
    for y, u in (Y, Y.shift(1)), (Y, Y[::-1].to_numpy()), (utc, utc.tz_convert("Asia/Tokyo")):
        np.testing.assert_array_equal(accept(y, {"u": u})[1]["u"], np.float32(u))


@pytest.mark.parametrize(
    "index",
    [
        DAYS,
        DAYS.tz_localize("Europe/Paris"),
        DAYS.to_period(),
        DAYS - DAYS[0],
        pd.Index(DAYS.date),
        DAYS.strftime("%Y-%m-%d"),
        DAYS.insert(3, pd.NaT)[:6],
        pd.RangeIndex(1990, 1996),
        pd.Index(range(6), name="time"),
        pd.Index(np.arange(6) / 4),
        pd.MultiIndex.from_product([[2001, 2002, 2003], [1, 2]], names=["year", "half"]),
    ],
    ids=lambda index: index.inferred_type,
)
def test_time_may_stand_still_but_not_go_backward(index, key):
    series = pd.Series(TRACK[:6], index)
    accept(series.iloc[[0, 1, 1, 2, 3, 5]])
    for rows in ([5, 4, 3, 2, 1, 0], [0, 2, 1, 3, 4, 5]):
        with pytest.raises(ValueError, match=r"observations goes backward.*sort_index"):
            accept(series.iloc[rows])
    with pytest.raises(ValueError, match="inputs goes backward"):
        js.simulate(key, WALK, 0.0, 6, inputs=series.iloc[::-1])


def test_row_labels_may_be_in_any_order():
    table = pd.DataFrame({"day": DAYS[::-1], "y": TRACK[:6]}).sort_values("day")
    accept(table["y"], table[["y"]])
    accept(pd.Series(TRACK[:3], ["jan", "feb", "mar"]))
    accept(pd.Series(TRACK[:3], pd.Index([11, 12, 1], name="month")))


UNRESOLVED = {
    "northing": 6.1e6 + TRACK,
    "python floats": list(-6.1e6 + TRACK),
    "latitude": 48.85 + 1e-5 * TRACK,
    "julian dates": 2459000.5 + np.arange(200) / 1440,
    "unix seconds": 1_600_000_000 + np.arange(200),
    "unix milliseconds": 1_600_000_000_000 + 1000 * np.arange(200),
    "one column": np.c_[TRACK, 6.1e6 + TRACK],
    "gaps": np.where(np.arange(200) % 2, np.nan, 6.1e6 + TRACK),
    "a stray zero": np.r_[0, 6.1e6 + TRACK[1:]],
    "a dict": {"y": pd.Series(6.1e6 + TRACK)},
}


@pytest.mark.parametrize("name", UNRESOLVED)
def test_variation_that_float32_would_lose_is_refused(name, key):
    data = UNRESOLVED[name]
    for call in (
        lambda: js.particle_filter(key, WALK, 0.0, data, num_particles=10),
        lambda: js.particle_filter(key, WALK, 0.0, TRACK, inputs=data, num_particles=10),
        lambda: js.WeightedSample(data),
        lambda: js.map_runs(lambda x: x, np.asarray(data, float) if "unix" in name else data),
    ):
        with pytest.raises(ValueError, match=REMEDIES):
            call()


def test_a_series_needs_its_steps_resolved_and_a_sample_only_its_spread():
    hours = 2459000.5 + np.arange(50_000) / 24
    sparse = np.where(np.arange(50_000) % 3, np.nan, hours)
    for series in hours, sparse:
        with pytest.raises(ValueError, match=REMEDIES):
            accept(series)
    assert js.WeightedSample(hours).mean == approx(hours.mean(), abs=1)


RESOLVED = {
    "coarse": 6.1e6 + 100 * TRACK,
    "whole days": 2459000.5 + np.arange(200),
    "decimal years": 2015 + np.arange(3000) / 365.25,
    "kelvin": 288.15 + 0.01 * TRACK,
    "constant": np.full(200, 6.1e6 + 0.1),
    "steps of a grid": np.diff(np.linspace(0, 70, 1000)),
    "steps of julian dates": 86400.1 * np.diff(2459000.5 + np.arange(200) / 24),
    "a fine grid": np.linspace(0, 1, 2_000_000),
    "tiny": 1e-20 * TRACK,
    "a long walk": np.cumsum(np.resize(NOISE[0] + 1, 2_000_000)),
    "large counts": (1e8 + 1e4 * NOISE[0]).astype(int),
    "float32": np.float32(6.1e6 + TRACK),
    "not finite": np.r_[np.inf, -np.inf, np.nan, TRACK],
    "all missing": np.full(1000, np.nan),
    "one row": [6.1e6 + 0.1],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", RESOLVED)
def test_other_data_pass(name):
    np.testing.assert_allclose(accept(RESOLVED[name])[0], RESOLVED[name], 1e-7)


def test_log_prob_checks_values_but_not_parameters_or_counts():
    for values in 6.1e6 + TRACK, 10**9 + np.arange(5):
        with pytest.raises(ValueError, match=REMEDIES):
            Normal(values[0], 1).log_prob(values)
    assert np.isfinite(Normal(6.1e6 + TRACK, 100).log_prob(6.1e6)).all()
    assert np.isfinite(Binomial(10**9, 0.5).log_prob(5 * 10**8 + np.arange(5))).all()


def test_seeds_stay_integers():
    seeds = 20_270_101 + np.arange(4)
    assert js.map_runs(lambda seed: seed, seeds).tolist() == seeds.tolist()


def test_both_remedies_give_one_answer(key):
    with jax.enable_x64(True):
        far = js.particle_filter(key, WALK, 6.1e6, 6.1e6 + TRACK, num_particles=2000)
        far = float(far.log_likelihood)
    centred = js.particle_filter(key, WALK, 0.0, TRACK, num_particles=2000)
    assert far == approx(float(centred.log_likelihood), abs=4 * np.sqrt(2) * 0.35)


def test_the_levels_of_an_index_are_ordered_together():
    days, hours = pd.date_range("2024-01-01", periods=2), pd.to_timedelta([9, 15], "h")
    for levels in ([days, hours], [[2023, 2024], [1, 2]], [["b", "a"], days]):
        index = pd.MultiIndex.from_product(levels)
        require_one_timeline(y=pd.Series(0.0, index[: 2 if levels[1] is days else 4]))
        with pytest.raises(ValueError, match="backward"):
            require_one_timeline(y=pd.Series(0.0, index[[1, 0, 2, 3]]))
