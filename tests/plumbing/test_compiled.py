"""Compiled, and never stale."""

import gc
import pickle
import weakref
from types import ModuleType, SimpleNamespace

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import optax
import pytest
from jax import lax
from jax.tree_util import Partial

import jaxsamp as js
from jaxsamp._jax import compiled
from jaxsamp.distributions import Custom, Normal
from tests.exact import approx, assert_same, compilations, keys
from tests.models import Y, linear

centre = 0.0


def around_centre(x):
    return -((x - centre) ** 2) / 2


@pytest.fixture
def whole_traces(monkeypatch):
    """A list that grows whenever one of the library's programs is traced."""
    seen, trace = [], compiled.Program
    monkeypatch.setattr(compiled, "Program", lambda *args: seen.append(args[0]) or trace(*args))
    return seen


def test_new_arguments_trace_only_the_users_functions(whole_traces):
    def log_density(mean, x):
        return -((x - mean) ** 2) / 2

    for i, key in enumerate(keys(3)):
        model = js.StateSpaceModel(
            linear.initial, linear.transition, lambda a, x, u: Normal(x, 0.1)
        )
        run = js.particle_filter(
            key, model, i / 3, [i], num_particles=2000, record=lambda w: w.mean
        )
        assert run.recorded[0] == approx(i, abs=0.1)
        sample = js.importance_sample(key, Partial(log_density, float(i)), Normal(i), 10_000)
        assert sample.mean == approx(i, abs=0.05)
        if i == 0:
            whole_traces.clear()
    assert not whole_traces


class Shifted:
    """A distribution that is no pytree, and reads a global."""

    def __init__(self, loc=0.0):
        self.loc = loc

    def sample(self, key, sample_shape=()):
        return centre + self.loc + jax.random.normal(key, sample_shape)

    def log_prob(self, x):
        return around_centre(x - self.loc)


class ShiftedPytree(numpyro.Normal):
    def sample(self, key, sample_shape=()):
        return super().sample(key, sample_shape) + centre


class ShiftedBuiltin(Normal):
    def from_noise(self, noise):
        return super().from_noise(noise) + centre


def filter_mean(transition=None, observation=None, **options):
    model = js.StateSpaceModel(
        lambda p: 0.0,
        lambda p, x, u: transition(x) if transition else Normal(x, 5.0),
        lambda p, x, u: observation(x) if observation else Normal(0.0),
    )
    return lambda key: (
        js.particle_filter(key, model, None, [0.0], num_particles=4000, **options).mean
    )


def chain_mean(kernel, start=0.0):
    def run(key):
        chains = js.run_chains(key, kernel, start, num_samples=2000, num_warmup=100)
        return jax.tree.leaves(chains.samples)[0].mean()

    return run


def ranked(key, weights, size):
    return jnp.full(size, int(centre))


def shifted_rule(slope):
    return optax.GradientTransformation(lambda p: (), lambda g, s, p: (slope(p), s))


# Each is made once, and estimates `centre`.
HOLDERS = {
    "a transition": filter_mean(lambda x: Normal(centre)),
    "a plain array": filter_mean(lambda x: np.array(centre)),
    "a simulator": filter_mean(lambda x: Custom(lambda key: centre + jax.random.normal(key))),
    "a density": filter_mean(observation=lambda x: Custom(log_prob=lambda y: around_centre(x))),
    "an object": filter_mean(Shifted),
    "a pytree's method": filter_mean(ShiftedPytree),
    "a subclass": filter_mean(ShiftedBuiltin),
    "record": lambda key: js.particle_filter(
        key, linear, 0.8, Y, num_particles=5, record=lambda w: w.weights.sum() * centre
    ).recorded[0],
    "a resampler": lambda key: js.WeightedSample(np.arange(9.0)).resample(key, 3, ranked).mean,
    "a kernel": chain_mean(js.metropolis(around_centre)),
    "a block": chain_mean(
        js.gibbs({"x": js.mcmc_update(js.metropolis, lambda p: around_centre(p["x"]))}), {"x": 0.0}
    ),
    "a maker of kernels": chain_mean(
        js.gibbs(
            {
                "x": js.mcmc_update(
                    lambda f: js.metropolis(lambda x: f(x - centre)), lambda p: -(p["x"] ** 2)
                )
            }
        ),
        {"x": 0.0},
    ),
    "BlackJAX": chain_mean(blackjax.mala(around_centre, 0.5)),
    "a target": lambda key: js.importance_sample(key, around_centre, Normal(0, 4), 20_000).mean,
    "a Partial": lambda key: (
        js.importance_sample(key, Partial(around_centre), Normal(0, 4), 20_000).mean
    ),
    "a proposal": lambda key: js.importance_sample(
        key, around_centre, Shifted(), 20_000
    ).samples.mean(),
    "an expectation": lambda key: js.WeightedSample([1.0]).expectation(lambda x: x * centre).value,
    "a quantile": lambda key: js.inverse_transform(key, lambda u: centre + 0 * u),
    "an M step": lambda key: (
        js.monte_carlo_em(
            key,
            lambda p, z: -(z**2),
            0.0,
            0.0,
            e_step=lambda p: Normal(),
            m_step=lambda z, p: p * 0 + centre,
            num_steps=2,
        ).params
    ),
    "an optimiser": lambda key: (
        js.tune_importance_proposal(
            key,
            lambda x: -(x**2),
            lambda q: Normal(q, 9.0),
            0.0,
            num_steps=2,
            optimizer=shifted_rule(lambda p: centre - p),
        ).params
    ),
    "map_runs": lambda key: js.map_runs(lambda x: x * centre, np.ones(1))[0],
}


@pytest.mark.parametrize("estimate", HOLDERS.values(), ids=HOLDERS)
def test_a_rebound_variable_is_seen_wherever_it_is_used(estimate, key, monkeypatch):
    for value in (np.array(0.0), np.array(0.0), np.array(3.0)):
        monkeypatch.setitem(globals(), "centre", value)
        assert np.squeeze(estimate(key)) == approx(value, abs=0.2)


def test_attributes_modules_and_arrays_edited_in_place_are_seen(key):
    module, table = ModuleType("settings"), np.zeros(3, np.float32)
    nested = SimpleNamespace(inner=SimpleNamespace(shift=0.0))
    exec("shift = 0.0\ndef get(): return shift", vars(module))
    run = filter_mean(lambda x: (table + x).sum() + nested.inner.shift + module.get())
    assert run(key) == 0
    table[1] = 1
    assert run(key) == approx(1)
    nested.inner.shift = 2.0
    assert run(key) == approx(3)
    module.shift = 4.0
    assert run(key) == approx(7)


def add_centre(x, _=None):
    return x + centre


def day(x, _):
    return add_centre(x), None


def turn(_, x):
    return add_centre(x)


def outer_day(x, _):
    return lax.scan(day, x, length=1)[0], None


@pytest.mark.parametrize(
    "advance",
    [
        lambda x: lax.scan(day, x, length=1)[0],
        lambda x: lax.scan(outer_day, x, length=1)[0],
        lambda x: lax.fori_loop(0, 1 + x.astype(int), turn, x),
        lambda x: lax.cond(x < 1, add_centre, jnp.abs, x),
        lambda x: jax.checkpoint(add_centre)(x),
    ],
)
@pytest.mark.slow
def test_a_named_function_that_jax_remembers_is_traced_again(advance, key, monkeypatch):
    run = filter_mean(lambda x: Custom(lambda key: advance(x)))
    jax.eval_shape(advance, np.float32(0))
    for value in (1.0, 2.0):
        monkeypatch.setitem(globals(), "centre", value)
        assert run(key) == approx(value)
    monkeypatch.setitem(globals(), "centre", 3.0)
    assert js.map_runs(advance, np.zeros(1)) == 3


def test_a_derivative_rule_is_never_stale(key, monkeypatch):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], centre * tangents[0]))

    def total(a):
        return js.inverse_transform(key, Partial(lambda a, u: identity(a), a))

    for value in (1.0, 2.0):
        monkeypatch.setitem(globals(), "centre", value)
        assert jax.grad(total)(1.0) == value


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_new_rule_is_seen_by_a_gradient_and_by_a_fit(wrap, key):
    def with_slope(slope):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda primals, tangents: (primals[0], slope.sum() * tangents[0]))
        return wrap(identity)

    for slope in (np.float32([0, 0]), np.float32([1, 2])):
        identity = with_slope(slope)
        found = jax.grad(lambda a, f=identity: js.inverse_transform(key, lambda u: f(a)))(1.0)
        assert found == slope.sum()
        tuned = js.tune_importance_proposal(
            key, lambda x: -(x**2), lambda q, f=identity: Normal(f(q), 2.0), 1.0, num_steps=2
        )
        assert tuned.status == (js.Status.OK if slope.any() else js.Status.ZERO_GRADIENT)


def test_one_function_in_two_places_may_become_two(key):
    draws = dict.fromkeys("ab", lambda key: 1.0)
    model = js.StateSpaceModel(
        lambda p: {"a": 0.0, "b": 0.0},
        lambda p, x, u: {name: Custom(draw) for name, draw in draws.items()},
        lambda p, x, u: Normal(),
    )
    assert js.simulate(key, model, None, 1).states["a"] == 1
    draws["a"] = lambda key: 2.0
    assert js.simulate(key, model, None, 1).states["a"] == 2


def test_the_configuration_of_jax_counts(key):
    def draw(key):
        return jax.random.normal(key, (2,))[0]

    run, found = filter_mean(lambda x: Custom(draw)), []
    for partitionable in (True, False):
        with jax.threefry_partitionable(partitionable):
            assert_same(js.map_runs(draw, keys(4), chunk_size=2), jax.vmap(draw)(keys(4)), 1e-6)
            assert run(key) == approx(jax.jit(lambda key: run(key))(key), abs=1e-6)
            found.append(run(key))
    assert found[0] != found[1]


def test_a_function_that_is_not_stale_is_not_traced_with_the_library(whole_traces, key):
    for name in ("a simulator", "an object", "a pytree's method", "a block", "BlackJAX"):
        HOLDERS[name](key)
        whole_traces.clear()
        HOLDERS[name](key)
        assert not whole_traces, name


def test_models_from_one_factory_can_take_turns(whole_traces, key):
    def walk(size):
        return js.StateSpaceModel(
            lambda p: jnp.zeros(size), lambda p, x, u: x + size, lambda p, x, u: Normal(x)
        )

    for _ in range(2):
        whole_traces.clear()
        assert [js.simulate(key, walk(n), None, 1).states.sum() for n in (1, 2)] == [1, 4]
    assert not whole_traces


def first_state(a):
    return Normal()


def next_state(a, x, u):
    return Normal(a * x)


def test_models_and_kernels_pickle_after_use(key):
    model = js.StateSpaceModel(first_state, next_state, next_state)
    for held, use in (
        (js.metropolis(around_centre), lambda k: js.run_chains(key, k, 0.0, num_samples=9).samples),
        (model, lambda m: js.particle_filter(key, m, 0.8, Y, num_particles=5).mean),
    ):
        before, result = pickle.dumps(held), use(held)
        assert len(pickle.dumps(held)) == len(before)
        assert_same(use(pickle.loads(pickle.dumps(held))), result)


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


def test_repeated_gradients_and_callbacks_compile_nothing(key):
    slope = jax.grad(
        lambda a: js.particle_filter(key, linear, a, Y, num_particles=5).log_likelihood
    )
    closure = jax.grad(lambda a: js.inverse_transform(key, lambda u: a * a + u))
    like = jax.ShapeDtypeStruct((), "float32")

    def work(a):
        slope(a)
        assert closure(a) == approx(2 * a)
        js.inverse_transform(
            key, lambda u: jax.pure_callback(lambda x: x, like, u, vmap_method="sequential")
        )

    work(0.8)
    with compilations() as seen:
        work(0.7)
    assert not seen


def test_compiled_code_does_not_keep_a_kernel_alive(key):
    def log_density(x):
        return -(x**2)

    js.run_chains(key, js.metropolis(log_density), 0.0, num_samples=1)
    alive = weakref.ref(log_density)
    del log_density
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("chunk_size", [None, 1])
def test_map_runs_keeps_no_data_alive(chunk_size):
    def run():
        data = jnp.arange(7.0)
        total = js.map_runs(lambda x: (x * data).sum(), jnp.ones(2), chunk_size=chunk_size)
        assert total.tolist() == [21, 21]
        return weakref.ref(data)

    data = run()
    gc.collect()
    assert data() is None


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
