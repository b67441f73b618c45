import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import pandas as pd
import pytest
from scipy import stats

import jaxsamp as js
from jaxsamp.distributions import Binomial, Categorical, Custom, MultivariateNormal, Normal, Uniform
from tests.exact import approx, assert_likelihood, assert_mean, assert_same, forward, kalman, keys
from tests.key_reuse import no_noise_used_twice
from tests.models import GAPPED, U, Y, hidden, hidden_moves, linear, linear_exact, linear_guide

SCHEMES = ["systematic", "stratified", "multinomial", "residual"]


def filters(model, params, ys, count=60, num_particles=3000, **options):
    def one(key):
        return js.particle_filter(key, model, params, ys, num_particles=num_particles, **options)

    return js.check(js.map_runs(one, keys(count)))


def assert_matches(runs, exact, pick=lambda x: x):
    assert_likelihood(runs.log_likelihood, exact.log_likelihood, error=0.02)
    assert_mean(runs.log_likelihood_steps, exact.steps, bias=0.01, error=0.007)
    assert_mean(pick(runs.mean), exact.filtered[0], bias=0.005, error=0.007)
    assert_mean(pick(runs.variance), exact.filtered[1], bias=0.01, error=0.008)


def test_the_exact_filter_has_the_known_answers():
    assert linear_exact(0.8, Y, U).log_likelihood == approx(-3.6210, abs=1e-4)
    assert linear_exact(0.8, GAPPED, U).filtered[0] == approx([1.4339, -0.8529, 2.0401], abs=1e-4)


@pytest.mark.parametrize(
    "resampler", [SCHEMES[0], *(pytest.param(x, marks=pytest.mark.slow) for x in SCHEMES[1:])]
)
def test_agrees_with_kalman_at_every_threshold_and_is_unbiased_with_five_particles(resampler):
    for size, count in ((3000, 60), (5, 60_000)):

        def one(key, threshold, size=size):
            options = {"inputs": U, "resampler": resampler, "ess_threshold": threshold}
            return js.particle_filter(key, linear, 0.8, Y, num_particles=size, **options)

        for threshold in (0, 0.3, 0.8, 1):
            runs = js.map_runs(one, keys(count), np.full(count, threshold, float))
            assert_mean(np.exp(runs.log_likelihood + 3.6210), 1, bias=1e-4, error=0.01)
            if size > 5:
                assert_matches(runs, linear_exact(0.8, Y, U))


@pytest.mark.parametrize("threshold", [0, 1])
@pytest.mark.parametrize("proposal", [None, linear_guide])
@pytest.mark.slow
def test_a_missing_row(threshold, proposal):
    runs = filters(linear, 0.8, GAPPED, inputs=U, ess_threshold=threshold, proposal=proposal)
    assert_matches(runs, linear_exact(0.8, GAPPED, U))
    assert not runs.log_likelihood_steps[:, 1].any()


def test_noise_cannot_pass_for_agreement():
    with pytest.raises(AssertionError, match="too noisy"):
        assert_mean(np.tile([-1.0, 1.0], 50), 0.2)


def test_the_comparison_can_fail():
    with pytest.raises(AssertionError):
        assert_matches(filters(linear, 0.7, Y, inputs=U), linear_exact(0.8, Y, U))


@pytest.mark.parametrize("resampler", SCHEMES)
@pytest.mark.slow
def test_agrees_with_the_forward_algorithm(resampler):
    ys = np.array([0.1, 2.5, 1.0, -0.7, 1.8, 2.2])
    total, rows = forward([0.8, 0.2], hidden_moves(0.8), stats.norm.pdf(ys[:, None], [0, 2]))
    runs = filters(
        hidden, 0.8, ys, resampler=resampler, ess_threshold=0.9, record=lambda w: w.pmf(2)
    )
    assert runs.final.particles.samples.dtype == jnp.int32
    assert_likelihood(runs.log_likelihood, total, error=0.008)
    assert_mean(runs.recorded, rows, bias=1e-3)
    assert_mean(runs.variance, rows.prod(1), bias=1e-3)


MOVE, NOISE = np.array([[0.9, 0.3], [-0.2, 0.7]]), np.array([[1.0, 0.4], [0.4, 0.5]])
PAIRS = np.array([[1.0, 0.2], [np.nan, -1.0], [0.3, np.nan], [np.nan, np.nan], [1.0, 1.0]])


@pytest.mark.parametrize(
    ("observation", "error"),
    [
        (lambda x: Normal(x, 1.0), np.eye(2)),
        (lambda x: MultivariateNormal(x, NOISE), NOISE),
        (lambda x: numpyro.Normal(x, 1.0).to_event(1), np.eye(2)),
        (lambda x: Custom(log_prob=Normal(x, 1.0).log_prob), np.eye(2)),
    ],
)
@pytest.mark.slow
def test_partly_missing_rows(observation, error):
    model = js.StateSpaceModel(
        lambda p: Normal(jnp.zeros(2), 1),
        lambda p, x, u: MultivariateNormal(MOVE @ x, NOISE),
        lambda p, x, u: observation(x),
    )
    exact = kalman(PAIRS, MOVE, NOISE, np.eye(2), error, np.zeros(2), np.eye(2))
    assert_matches(filters(model, None, PAIRS), exact)


def test_a_density_that_cannot_drop_a_component_says_so(key):
    model = js.StateSpaceModel(
        linear.initial,
        linear.transition,
        lambda p, x, u: numpyro.MultivariateNormal(x + jnp.zeros(2), NOISE),
    )
    run = js.particle_filter(key, model, 0.8, PAIRS[[0, 3, 1]], num_particles=10)
    assert (run.status, run.failed_step) == (js.Status.PARTLY_MISSING, 2)


def test_dict_states_and_observations_with_numpyro_a_simulator_and_a_lag():
    model = js.StateSpaceModel(
        lambda p: {"now": numpyro.Normal(0.0, 1.0), "lag": 0},
        lambda p, x, u: {
            "now": Custom(lambda key: 0.5 * x["now"] + 0.3 * x["lag"] + jax.random.normal(key)),
            "lag": x["now"],
        },
        lambda p, x, u: {"a": numpyro.Normal(x["now"], 1.0), "b": Normal(x["lag"], 1.0)},
    )
    only_first = np.diag([1.0, 0])
    exact = kalman(
        PAIRS, [[0.5, 0.3], [1, 0]], only_first, np.eye(2), np.eye(2), [0, 0], only_first
    )
    runs = filters(model, None, {"a": PAIRS[:, 0], "b": PAIRS[:, 1]})
    assert_matches(runs, exact, lambda x: np.stack([x["now"], x["lag"]], -1))


def test_weights_are_carried_when_there_is_no_resampling(key):
    model = js.StateSpaceModel(
        lambda p: 0, lambda p, x, u: x, lambda p, x, u: Custom(log_prob=lambda y: jnp.log(y[x]))
    )
    start = js.particle_filter(key, model, None, [[1.0, 1.0]], num_particles=2).final
    start = start._replace(particles=js.WeightedSample([0, 1]))
    run = js.particle_filter(
        key, model, None, [[0.9, 0.1], [0.8, 0.2]], num_particles=2, ess_threshold=0, start=start
    )
    assert run.log_likelihood == approx(-0.9943, abs=1e-4)
    assert run.final.particles.weights == approx(np.array([72, 2]) / 74)


def test_the_prior_is_counted_once():
    model = js.StateSpaceModel(
        lambda p: Categorical([0.2, 0.6, 0.2]),
        lambda p, x, u: x,
        lambda p, x, u: Custom(log_prob=lambda y: jnp.log(y[x])),
    )
    runs = filters(model, None, [[0.05, 0.8, 0.1]])
    assert_mean(runs.final.particles.pmf(3), [0.0196, 0.9412, 0.0392], bias=1e-4)


def test_a_failure_stays_in_its_own_run():
    model = js.StateSpaceModel(
        linear.initial, linear.transition, lambda p, x, u: Uniform(x - 1, x + 1)
    )
    run = jax.jit(
        jax.vmap(lambda key, ys: js.particle_filter(key, model, 0.8, ys, num_particles=100))
    )
    sound = np.zeros((3, 4))
    broken = sound.copy()
    broken[1, 1] = 1e6
    runs, repaired = run(keys(3), broken), run(keys(3), sound)
    assert runs.failed_step.tolist() == [-1, 1, -1]
    assert runs.log_likelihood[1] == -np.inf
    assert np.isnan(runs.mean[1]).tolist() == [False, True, True, True]
    assert_same(*(jax.tree.map(lambda x: x[::2], r) for r in (runs, repaired)))
    with pytest.raises(js.SamplingError, match=r"ZERO_WEIGHTS in run 1 .* at step 1"):
        js.check(runs)
    failed = jax.tree.map(lambda x: x[1], runs.final)
    later = js.particle_filter(keys(1)[0], model, 0.8, [0.0], num_particles=100, start=failed)
    assert (later.status, later.log_likelihood) == (js.Status.ZERO_WEIGHTS, -np.inf)


def test_each_numerical_failure_names_its_cause(key):
    model = js.StateSpaceModel(
        lambda p: Normal(0, p[0]),
        lambda p, x, u: Normal(x + u, p[1]),
        lambda p, x, u: Normal(x, p[2]),
    )
    for scales, ys, inputs, status, step in [
        ([-1, 1, 1], Y, U, "INVALID_DRAW", 0),
        ([1, -1, 1], Y * np.nan, U, "INVALID_DRAW", 0),
        ([1, 1, 1], Y, GAPPED, "INVALID_DRAW", 1),
        ([1, 1, -1], Y, U, "INVALID_DENSITY", 0),
        ([1, 1, 0], Y, U, "ZERO_WEIGHTS", 0),
    ]:
        run = js.particle_filter(key, model, scales, ys, inputs=inputs, num_particles=50)
        assert (run.status, run.failed_step, run.log_likelihood) == (
            js.Status[status],
            step,
            -np.inf,
        )
        assert status in str(run)


@pytest.mark.parametrize("size", [1, 33, 1000])
def test_an_outlier_leaves_the_numbers_finite(size, key):
    ys = [0, 1e6, 1e12, 0]
    run = js.particle_filter(key, linear, 0.8, ys, num_particles=size)
    assert run.status == js.Status.LOST_TRACK
    assert run.log_likelihood == approx(-2e24, rel=1e-3)
    assert np.all((run.ess >= 1) & (run.ess <= size * 1.0001))
    assert run.final.particles.weights.sum() == approx(1)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"num_particles": 0}, ValueError, "at least 1"),
        ({"num_particles": 1e3}, TypeError, "integer"),
        ({"resampler": "best"}, ValueError, "Unknown resampler"),
        ({"ess_threshold": 50}, ValueError, "share"),
        ({"inputs": U[:2]}, ValueError, "2 rows"),
        ({"observations": Y[:, None]}, ValueError, r"shape \(1,\)"),
        ({"observations": []}, ValueError, "at least 1"),
        ({"observations": ["a"]}, TypeError, "numbers"),
        ({"observations": 0.8, "params": Y}, ValueError, "The order is"),
        ({"key": 0}, TypeError, "random key"),
        ({"key": keys(2)}, ValueError, "map_runs"),
        ({"num_rows": 4}, ValueError, "3 observations"),
        ({"proposal": Normal()}, TypeError, "function"),
        ({"proposal": lambda p, x, u, y: Normal(jnp.zeros(2))}, ValueError, "nothing is broadcast"),
        ({"proposal": lambda p, x, u, y: Custom(jax.random.normal)}, TypeError, "density"),
        (
            {
                "model": js.StateSpaceModel(
                    linear.initial, lambda p, x, u: Normal(np.sin(x)), linear.observation
                )
            },
            TypeError,
            "jax.numpy",
        ),
        (
            {
                "model": js.StateSpaceModel(
                    linear.initial, linear.transition, lambda p, x, u: Normal(x + jnp.zeros(3))
                )
            },
            ValueError,
            r"y\[None\]",
        ),
        (
            {"num_particles": 10**7, "observations": np.zeros(10**6), "record": lambda w: w},
            ValueError,
            "GB",
        ),
    ],
)
def test_mistakes_raise(change, error, words, key):
    arguments = {"key": key, "model": linear, "params": 0.8, "observations": Y, "num_particles": 10}
    with pytest.raises(error, match=words):
        js.particle_filter(**(arguments | change))


def test_data_as_people_hold_it(key):
    def run(ys, key=key):
        return js.particle_filter(key, linear, 1, ys, num_particles=50).log_likelihood

    dates = pd.date_range("2020-01-01", periods=3)
    for ys in (
        [1, None, 2],
        (1, np.nan, 2),
        pd.Series([1, None, 2], dates, "Int64"),
        pd.Series([1, pd.NA, 2], dtype=object),
        pd.array([1, None, 2], "Float64"),
        np.ma.array([1, 99, 2], mask=[0, 1, 0]),
    ):
        assert run(ys) == run(np.array([1, np.nan, 2]))
    assert run(Y, jax.random.PRNGKey(3)) == run(Y, jax.random.key(3))
    assert np.isfinite(run(Y, jax.random.key(3, impl="rbg")))
    assert run([np.nan] * 3) == 0


def test_a_stream_with_one_key_is_the_whole_run(key):
    ys, start, steps = np.full(100, np.nan), None, []
    ys[:3] = Y
    for y in ys:
        run = js.particle_filter(key, linear, 1.0, [y], num_particles=4000, start=start)
        start = run.final
        steps.append(run.log_likelihood)
    whole = js.particle_filter(key, linear, 1.0, ys, num_particles=4000)
    assert start.step == 100
    assert np.array(steps) == approx(whole.log_likelihood_steps, abs=0.01)
    assert np.sqrt(start.particles.variance) == approx(97.2**0.5, rel=0.1)


@pytest.mark.parametrize(
    ("inputs", "rows"), [(np.zeros(11), 8), (np.where(np.arange(11) == 5, np.nan, 0), None)]
)
def test_a_long_run_in_pieces_is_the_whole_run(inputs, rows, key, monkeypatch):
    def run():
        return js.particle_filter(
            key, linear, 0.8, np.ones(11), inputs=inputs, num_particles=10, num_rows=rows
        )

    whole = run()
    monkeypatch.setattr("jaxsamp.filtering.filter._PIECE", 20)
    pieces = run()
    assert_same(pieces._replace(final=None), whole._replace(final=None), 1e-4)
    for field in ("samples", "ess", "log_normalizer", "log_normalizer_error"):
        assert_same(*(getattr(x.final.particles, field) for x in (pieces, whole)), 1e-4)


def test_series_of_different_lengths_share_a_batch(key):
    def one(ys, inputs, rows):
        return js.particle_filter(
            key, linear, 0.8, ys, inputs=inputs, num_particles=99, num_rows=rows
        )

    runs = jax.vmap(one, (None, None, 0))(
        np.r_[Y[:2], np.inf], np.r_[U[:2], np.nan], jnp.array([2, 0, 5])
    )
    short = one(Y[:2], U[:2], None)
    assert_same(jax.tree.map(lambda x: x[0], runs.final), short.final, 1e-4)
    assert runs.log_likelihood.tolist() == approx([short.log_likelihood, 0, -np.inf])
    assert np.isnan(runs.mean[0]).tolist() == [False, False, True]
    assert runs.status[2] == js.Status.INVALID_NUM_ROWS


def test_float64(x64):
    runs = filters(linear, 0.8, Y, inputs=U)
    assert runs.mean.dtype == jnp.float64
    assert_matches(runs, linear_exact(0.8, Y, U))
    narrow = js.StateSpaceModel(
        lambda p: Normal(np.float32(0), 1), lambda p, x, u: Normal(0.8 * x, 1), linear.observation
    )
    assert_matches(filters(narrow, None, Y), linear_exact(0.8, Y))


def test_no_noise_is_used_twice():
    first, second = keys(2, seed=1)
    with jax.debug_key_reuse(True), no_noise_used_twice():
        run = js.particle_filter(first, linear, 0.8, Y, num_particles=7, resampler="stratified")
        js.simulate(first, linear, 0.8, 3)
        js.smooth(second, linear, 0.8, Y, num_particles=7, num_paths=5, resampler="multinomial")
    js.check(run)


def test_memory_is_particles_plus_steps(key):
    def run(ys):
        return js.particle_filter(key, linear, 0.8, ys, num_particles=10**5)

    used = jax.jit(run).lower(jnp.zeros(10**4)).compile().memory_analysis().temp_size_in_bytes
    assert used < 200 * (10**5 + 10**4)


def test_simulation_and_the_joint_density_align_with_the_filter():
    paths = js.map_runs(lambda key: js.simulate(key, linear, 0.8, 3, inputs=U), keys(20_000))
    assert_mean(paths.observations, [1, -1.2, 2.04], error=0.02)
    assert_mean((paths.observations - paths.states) ** 2, 0.25, error=0.004)
    x0, xs = float(paths.initial[0]), np.asarray(paths.states[0])
    moves = stats.norm.logpdf(xs, 0.8 * np.r_[x0, xs[:-1]] + U).sum()
    expected = stats.norm.logpdf(x0) + moves + np.nansum(stats.norm.logpdf(GAPPED, xs, 0.5))
    assert linear.log_joint(0.8, (x0, xs), GAPPED, U) == approx(expected, rel=1e-5)


def test_a_state_held_in_a_list():
    model = js.StateSpaceModel(
        lambda a: [Normal(), Normal(jnp.zeros(2))],
        lambda a, x, u: [Normal(a * x[0]), Normal(x[1])],
        lambda a, x, u: Normal(x[0], 0.5),
    )
    assert_matches(
        filters(model, 0.8, Y, record=lambda w: w.ess), linear_exact(0.8, Y), lambda x: x[0]
    )


def test_mistakes_inside_a_model_are_explained(key):
    with pytest.raises(TypeError, match=r"transition must take \(params, x, u\)"):
        js.StateSpaceModel(linear.initial, lambda p, x: x, linear.observation)
    model = js.StateSpaceModel(
        linear.initial, lambda p, x, u: Normal(x + u["flag"]), linear.observation
    )
    frame = pd.DataFrame({"flag": [True, None, False]}, dtype="boolean")
    for inputs, words in (
        (None, "pass `inputs`"),
        (frame.fillna(True), r"dict\(frame\)"),
        ({"flg": U}, "spelling"),
        (dict(frame), "has NA"),
    ):
        with pytest.raises((TypeError, KeyError, ValueError), match=words):
            js.particle_filter(key, model, None, Y, inputs=inputs, num_particles=5)


@pytest.mark.parametrize(
    ("observation", "words"),
    [
        (lambda p, x, u: Custom(lambda y: Normal(x).log_prob(y - x)), r"Custom\(log_prob="),
        (lambda p, x, u: Normal(x[:, 0]), "one particle"),
        (lambda p, x, u: Normal(x, u), "^The function .* pass `inputs`"),
        (lambda p, x, u: Normal(x + u.rain), "^The function .* pass `inputs`"),
        (lambda p, x, u: Normal((x + jnp.ones(2)) * jnp.ones(3)), "one particle"),
    ],
)
def test_mistakes_inside_an_observation_are_explained(observation, words, key):
    model = js.StateSpaceModel(linear.initial, linear.transition, observation)
    with pytest.raises((TypeError, ValueError, IndexError), match=words):
        js.particle_filter(key, model, 0.8, Y, num_particles=5)


@pytest.mark.parametrize(
    "observation",
    [lambda p, x, u: Normal(x), lambda p, x, u: Custom(log_prob=lambda y: -jnp.abs(y - x).sum())],
)
def test_data_with_an_extra_axis_are_explained(observation, key):
    model = js.StateSpaceModel(lambda p: Normal(jnp.zeros(2)), linear.transition, observation)
    with pytest.raises(ValueError, match=r"^(An obs|The function).*\(4, 3\).* axis.* map_runs"):
        js.particle_filter(key, model, 0.8, np.ones((5, 4, 3)), num_particles=5)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("update", [jnp.add, jnp.subtract, lambda x, n: -x - n])
@pytest.mark.slow
def test_a_simulator_cannot_hide_an_invalid_count_in_a_sum(update, wide, key):
    model = js.StateSpaceModel(
        lambda p: 300,
        lambda p, x, u: Custom(lambda key: update(x, Binomial(x, p).sample(key))),
        lambda p, x, u: Normal(x, 1e6),
    )
    with jax.enable_x64(wide):
        run = js.particle_filter(key, model, 1.5, [100.0], num_particles=10)
    assert (int(run.status), int(run.failed_step)) == (js.Status.INVALID_DRAW, 0)


def test_a_filter_given_the_key_of_a_simulation_shares_no_noise_with_it():
    def both(key):
        truth = js.simulate(key, linear, 0.8, 3)
        run = js.particle_filter(key, linear, 0.8, Y, num_particles=1)
        return run.mean * jnp.stack([truth.states, truth.observations])

    assert_mean(js.map_runs(both, keys(2000)), 0, error=0.09)
