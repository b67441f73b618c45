"""Compiled, and never stale."""

import contextlib
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxsamp as js
from jaxsamp.distributions import Normal
from tests.exact import approx, assert_same, keys
from tests.models import Y, linear

centre = 0.0


def around_centre(x):
    return -((x - centre) ** 2) / 2


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_a_model_is_traced_once_and_follows_new_data():
    traces = []

    def observation(a, x, u):
        traces.append(1)
        return Normal(x, 0.1)

    model = js.StateSpaceModel(linear.initial, linear.transition, observation)
    counts = set()
    for i, key in enumerate(keys(10)):
        run = js.particle_filter(key, model, i / 10, [i / 5], num_particles=2000)
        assert run.mean[0] == approx(i / 5, abs=0.1)
        counts.add(len(traces))
    assert len(counts) == 1


def test_a_partial_keeps_its_arguments_traced(key):
    traces = 0

    def log_density(mean, x):
        nonlocal traces
        traces += 1
        return -((x - mean) ** 2) / 2

    for mean in (0.0, 1.0, 2.0):
        assert js.importance_sample(
            key, Partial(log_density, mean), Normal(mean), 10_000
        ).mean == approx(mean, abs=0.05)
    assert traces == 1


@pytest.mark.parametrize(
    "wrap", [lambda f: f, Partial, lambda f: Partial(lambda x: around_centre(x))]
)
def test_a_rebound_variable_is_seen(wrap, key, monkeypatch):
    held = wrap(around_centre)
    for value in (0.0, 3.0, np.float32(-2), np.array(1.0)):
        monkeypatch.setitem(globals(), "centre", value)
        assert js.importance_sample(key, held, Normal(0, 4), 20_000).mean == approx(value, abs=0.1)
        assert js.map_runs(held, np.array([5.0]))[0] == approx(-((5 - value) ** 2) / 2)
    run = js.run_chains(key, js.metropolis(held), 0.0, num_samples=2000)
    assert run.samples.mean() == approx(1, abs=0.2)


def test_an_array_changed_in_place_is_seen_by_a_bare_function(key):
    table = np.zeros(3, np.float32)
    for value in (1, 2):
        table[:] = value
        assert (
            js.inverse_transform(key, lambda u: jax.jit(lambda u: (table + 0 * u).sum())(u))
            == 3 * value
        )
        assert js.map_runs(lambda x: (x * table).sum(), np.ones(2))[0] == 3 * value


def test_repeated_calls_compile_nothing():
    kernel = js.slice_sampler(around_centre)

    def work(key, ys):
        js.run_chains(key, kernel, ys[0], num_samples=5, record=lambda x: 2 * x)
        js.particle_filter(
            key, linear, ys[0], ys, num_particles=5, record=lambda w: w.quantile(0.5)
        )
        js.map_runs(
            lambda k: js.particle_filter(k, linear, 0.8, ys, num_particles=5),
            jax.random.split(key, 3),
        )
        js.importance_sample(key, lambda x: Normal(x).log_prob(ys).sum(), Normal(), 9).expectation(
            jnp.sin
        )

    first, second = keys(2)
    with compilations() as seen:
        work(first, Y)
        assert seen
        seen.clear()
        work(second, 2 * Y)
        assert not seen


def test_compiled_code_goes_with_its_kernel(key):
    def log_density(x):
        return -(x**2)

    js.run_chains(key, js.metropolis(log_density), 0.0, num_samples=1)
    alive = weakref.ref(log_density)
    del log_density
    gc.collect()
    assert alive() is None


def test_a_model_can_be_an_argument_of_jit(key):
    expected = js.particle_filter(key, linear, 0.8, Y, num_particles=5).log_likelihood
    for static in (["num_particles"], ["num_particles", "model"]):
        run = jax.jit(js.particle_filter, static_argnames=static)(
            key, linear, 0.8, Y, num_particles=5
        )
        assert run.log_likelihood == approx(expected, rel=1e-5)


def test_check_explains_itself(key):
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(lambda key: js.check(js.simulate(key, linear, 0.8, 1)))(key)
    with pytest.raises(TypeError, match="status"):
        js.check(1.0)
    with pytest.raises(AttributeError):
        js.simulate(key, linear, 0.8, 1).status = 0


def test_a_partial_sees_a_rebound_attribute_or_entry(key):
    class Target:
        def log_density(self, x):
            return -((x - self.centre - settings["shift"]) ** 2) / 2

    target, settings = Target(), {}
    for target.centre, settings["shift"] in ((0.0, 0.0), (2.0, 0.0), (2.0, -1.0)):
        sample = js.importance_sample(key, Partial(target.log_density), Normal(0, 4), 20_000)
        assert sample.mean == approx(target.centre + settings["shift"], abs=0.1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_our_compiler_options_change_no_elementary_function(dtype):
    names = [
        "arctan",
        "arcsin",
        "arcsinh",
        "sin",
        "cos",
        "tan",
        "sinh",
        "tanh",
        "exp",
        "expm1",
        "log",
        "log1p",
        "sqrt",
        "cbrt",
    ]
    functions = [getattr(jnp, name) for name in names] + [
        jax.lax.erf,
        jax.lax.erf_inv,
        jax.lax.lgamma,
    ]
    functions += [jax.nn.sigmoid, lambda x: jnp.arctan2(x, 1 - x), lambda x: x**x]

    def everything(x):
        return [function(x) for function in functions]

    with jax.enable_x64(dtype == "float64"):
        x = np.linspace(0.01, 0.99, 203, dtype=dtype)
        assert_same(js.map_runs(everything, x, chunk_size=203), everything(x), 1e-5)
