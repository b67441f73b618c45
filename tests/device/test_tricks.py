"""Each trick against its plain twin, and the accelerator's code against exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsamp as js
from jaxsamp._device import compiler, tricks
from jaxsamp._device.gather import gather
from jaxsamp._device.logsumexp import peak_and_sums
from jaxsamp._device.prefix_sum import MAX_TERM, prefix_sum
from jaxsamp._jax.indexing import roll
from jaxsamp._jax.vmap import fast_vmap
from jaxsamp.distributions import Binomial, Gamma, Normal, Uniform
from tests.exact import assert_likelihood, assert_mean, assert_same, keys
from tests.models import GAPPED, U, Y, linear, linear_exact

RNG = np.random.default_rng(0)
TERMS = [np.float32(RNG.integers(MAX_TERM // 8, size=n)) for n in (1, 32, 33, 1000, 40_001)]
LOGS = np.float32([RNG.normal(-1e3, 9, 99), np.r_[np.full(98, -np.inf), 3], np.zeros(99)])


def sums(key):
    return [prefix_sum(terms) for terms in TERMS]


def noise(key):
    shapes = (), (0,), (2,), (7,), (5, 13)
    return [jax.vmap(lambda k, s=s: Normal().sample(k, s))(keys(3)) for s in shapes]


def counts(key):
    return Binomial(np.arange(70_001) % 500, 0.3).sample(key)


def filters(key):
    def one(key):
        return js.particle_filter(key, linear, 0.8, Y, inputs=U, num_particles=20).mean

    return jax.vmap(one)(keys(3))


def scores(key):
    def one(key, a):
        return js.particle_filter(key, linear, a, Y, inputs=U, num_particles=20).log_likelihood

    return jax.vmap(jax.grad(one, 1), (0, None))(keys(3), 0.8)


def chains(key):
    kernel = js.metropolis(lambda x: -(x * x).sum(), step_size=1.0)
    return js.run_chains(key, kernel, np.zeros(3), num_samples=11, num_warmup=0).samples


def slices(key):
    kernel = js.slice_sampler(lambda x: -(x * x).sum(), width=1.0)
    return js.run_chains(key, kernel, np.zeros(3), num_samples=11, num_warmup=0).samples


def rejections(key):
    run = js.rejection_sample(key, lambda x: -x * x, Normal(), 50, log_bound=1.0)
    return run.samples, run.acceptance_rate


def regressions(key):
    design = np.linspace(-1, 1, 120).reshape(40, 3)
    kernel = js.metropolis(lambda x: -jnp.cosh(design @ x - 1).sum() - x @ x, step_size=0.2)
    return js.run_chains(key, kernel, np.zeros(3), num_samples=11, num_warmup=0).samples


def normalizers(key):
    return jax.vmap(lambda x: (peak_and_sums(x), jax.grad(lambda x: peak_and_sums(x)[1])(x)))(
        jnp.asarray(LOGS)
    )


def gathers(key):
    rows, indices = jnp.arange(48.0).reshape(2, 3, 4, 2), jnp.arange(30).reshape(2, 3, 5) % 4

    def nested(rows):
        inner = [jax.vmap(gather, axes) for axes in ((0, 0), (0, None), (None, 0))]
        given = (rows, indices), (rows, indices[:, 0]), (rows[:, 0], indices)
        return [jax.vmap(f)(*args) for f, args in zip(inner, given, strict=True)]

    return nested(rows), jax.grad(lambda rows: (nested(rows)[0] ** 2).sum())(rows)


def products(key):
    def one(a, x):
        cube = a * jnp.einsum("ij,ik->ijk", x, x[:, :2])
        mixed = jnp.einsum("ijk,lij->kl", cube[:2], cube.T[:, :, :2].mT[..., :3])
        return mixed, x @ x[0], cube.max((0, 2)), (x > 0).all(1), cube.sum(), x.astype(int).min(0)

    rows = Normal().sample(key, (5, 4, 3))
    values = fast_vmap(lambda x: one(2.0, x), 5, rows)
    return values, jax.grad(lambda a: fast_vmap(lambda x: one(a, x)[0], 5, rows).sum())(2.0)


USES = {
    "batch_last": [chains],
    "cache_blocking": [counts],
    "compact_retries": [counts, lambda key: Gamma(np.linspace(1, 9, 600)).sample(key)],
    "flat_short_noise": [noise],
    "flat_gather": [filters, gathers],
    "unroll_short_axes": [products],
    "fused_noise": [noise, lambda key: Uniform().sample(key, 9)],
    "inline_threefry": [noise],
    "lean_residuals": [scores],
    "masked_turns": [counts, slices, rejections],
    "materialize": [noise],
    "matmul_prefix_sum": [sums],
    "online_logsumexp": [normalizers],
    "polynomial_sine": [noise],
    "skip_idle_work": [filters],
    "unroll": [filters, chains],
    "vector_first": [regressions],
    "windowed_prefix_sum": [sums],
}
OPTIONS = {"quick_compile", "wide_vectors"}


@pytest.mark.parametrize("runs, size", [(1, 2**16), (2**15, 2)])
@pytest.mark.slow
def test_masked_attempts_leave_no_draw_behind(runs, size):
    """Runs that share a key are rejected together, and overflow the room for what is left."""

    def draws(key):
        def one(p):
            return Binomial(jnp.array([22, 200]).repeat(size // 2), p).sample(key)

        return jax.vmap(one)(jnp.linspace(0.46, 0.5, runs))

    with tricks.only(tricks.ACCELERATOR):
        found = jax.jit(lambda keys: jax.lax.map(draws, keys))(keys(40))
    np.testing.assert_array_equal(found, jax.jit(lambda keys: jax.lax.map(draws, keys))(keys(40)))


def test_a_roll_has_the_gradient_of_jaxs_own():
    def slopes(fn):
        weighed = jax.grad(lambda x, shift: fn(x * x, shift) @ jnp.arange(5.0))
        return jax.vmap(weighed, (None, 0))(jnp.arange(1.0, 6), jnp.arange(5))

    np.testing.assert_array_equal(slopes(roll), slopes(jnp.roll))


def test_every_trick_is_tested():
    assert USES.keys() | OPTIONS == tricks.CPU | tricks.ACCELERATOR


@pytest.mark.parametrize("name", USES)
def test_a_trick_equals_its_plain_twin(name, key):
    def traced(use, names):
        with tricks.only(names):
            return jax.jit(use).lower(key)

    for use in USES[name]:
        ours, plain = traced(use, [name]), traced(use, [])
        assert ours.as_text() != plain.as_text()
        with tricks.only([name]):
            found = ours.compile()(key)
        with tricks.only([]):
            expected = plain.compile()(key)
        is_exact = all(x.dtype == np.int32 for x in jax.tree.leaves(found))
        assert_same(found, expected, 0 if is_exact else 2e-5)


@pytest.mark.parametrize("threshold", [0.5, 1])
def test_the_accelerators_filter_agrees_with_kalman(threshold):
    def one(key):
        def run(a):
            options = {"inputs": U, "num_particles": 2501, "ess_threshold": threshold}
            result = js.particle_filter(key, linear, a, GAPPED, **options)
            return result.log_likelihood, result

        return run(0.8)[1], jax.grad(run, has_aux=True)(0.8)[0]

    with tricks.only(tricks.ACCELERATOR):
        runs, scores = js.map_runs(one, keys(100))
    exact = linear_exact(0.8, GAPPED, U)
    assert_likelihood(js.check(runs).log_likelihood, exact.log_likelihood, error=0.006)
    assert_mean(runs.mean, exact.filtered[0], bias=0.005)
    assert_mean(runs.variance, exact.filtered[1], bias=0.005, error=0.005)
    assert_mean(scores, -0.9132, bias=2e-3, error=0.02)


def test_the_accelerators_weights_name_each_failure():
    logs = np.float32([[-np.inf] * 3, [0, np.nan, 0], [-np.inf, np.inf, -3e38], [0, -np.inf, 0]])
    with tricks.only(tricks.ACCELERATOR):
        samples = jax.vmap(js.WeightedSample)(logs, logs)
        assert samples.status.tolist() == [1, 2, 2, 0]
        assert samples.ess[3] == 2


def test_wide_vectors_are_only_for_versions_that_were_tested(monkeypatch):
    monkeypatch.setattr(jax, "jit", lambda fn, compiler_options: compiler_options)
    for version, expected in (((0, 10, 2), False), ((0, 12, 2), True), ((0, 99, 0), False)):
        monkeypatch.setattr(jax, "__version_info__", version)
        with tricks.only(["wide_vectors"]):
            assert bool(compiler.outermost_jit(jnp.sin)) == expected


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
