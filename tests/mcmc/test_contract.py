"""What every kernel promises."""

import functools

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsamp as js
from jaxsamp.distributions import Custom, Gamma, Normal
from tests.exact import assert_follows, assert_same, keys
from tests.key_reuse import no_noise_used_twice

POSITIVE = {"a": js.positive}


def log_density(p):
    """a ~ Gamma(3, 1), and b ~ N(a, 1) twice over."""
    return Gamma(3, 1).log_prob(p["a"]) + Normal(p["a"], 1).log_prob(p["b"]).sum()


def exact(key):
    first, second = jax.random.split(key)
    a = jax.random.gamma(first, 3.0)
    return {"a": a, "b": a + jax.random.normal(second, (2,))}


def skewed(p):
    return {"a": Gamma(8, 7 / p["a"]), "b": Normal(p["b"] + 0.3, 1)}


def nuts(log_density):
    return blackjax.nuts(log_density, 0.7, jnp.ones(2))


def gibbs_with(make_kernel, b=lambda p: Normal(p["a"] + jnp.zeros(2), 1)):
    return js.gibbs({"b": b, "a": js.mcmc_update(make_kernel, log_density)})


KERNELS = {
    "metropolis": js.metropolis(log_density),
    "metropolis, constrained": js.metropolis(
        log_density, step_size={"a": 0.5, "b": 1}, constraints=POSITIVE
    ),
    "hastings": js.metropolis_hastings(log_density, skewed, constraints=POSITIVE),
    "slice": js.slice_sampler(log_density),
    "slice, at its limit": js.slice_sampler(
        log_density, width=0.3, max_steps=2, constraints=POSITIVE
    ),
    "nuts": js.nuts(log_density, constraints=POSITIVE),
    "gibbs with metropolis": gibbs_with(js.metropolis),
    "gibbs with slice and nuts": gibbs_with(
        functools.partial(js.slice_sampler, constraints=js.positive),
        js.mcmc_update(nuts, log_density),
    ),
    "gibbs with a joint block": js.gibbs({("a", "b"): js.mcmc_update(js.metropolis, log_density)}),
}
each_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)


def assert_target(p):
    assert_follows(p["a"], stats.gamma(3))
    assert_follows(p["b"] - p["a"][:, None], stats.norm())


@functools.cache
def starts():
    return jax.jit(jax.vmap(exact))(keys(10_000, seed=1))


def walk(kernel):
    """Where twenty steps take each of the exact draws."""

    def one(start, key):
        steps = jax.random.split(key, 20)
        end, _ = jax.lax.scan(lambda s, k: (kernel.step(k, s)[0], None), kernel.init(start), steps)
        return end.position

    return jax.jit(jax.vmap(one))(starts(), keys(10_000))


@each_kernel
def test_steps_leave_the_target_invariant(kernel):
    before, after = starts(), walk(kernel)
    assert_target(after)
    assert np.mean(before["a"] != after["a"]) > 0.8
    assert jax.tree.map(jnp.result_type, before) == jax.tree.map(jnp.result_type, after)


def test_a_wrong_kernel_fails():
    def uncorrected(p):
        return {name: Custom(part.sample, lambda x: 0.0) for name, part in skewed(p).items()}

    kernel = js.metropolis_hastings(log_density, uncorrected)
    with pytest.raises(AssertionError):
        assert_target(walk(kernel))


@each_kernel
@pytest.mark.slow
def test_tuned_chains_reach_the_target_repeat_and_resume(kernel, key):
    def run(initial, **options):
        return js.check(js.run_chains(key, kernel, initial, num_samples=37, **options))

    start = {"a": 2, "b": [1.0, 2.0]}
    first = run(start, num_chains=1500, num_warmup=400)
    assert first.samples["a"].dtype == jnp.float32
    assert_target(jax.tree.map(lambda x: x[:, -1], first.samples))
    assert_same(first, run(start, num_chains=1500, num_warmup=400))
    later = run(first.final)
    assert later.final.step == 474
    assert_target(jax.tree.map(lambda x: x[:, -1], later.samples))
    assert abs(later.acceptance_rate.mean() - first.acceptance_rate.mean()) < 0.02


@each_kernel
@pytest.mark.slow
def test_float64_and_fresh_keys(kernel, x64):
    # BlackJAX's NUTS trips the checker by itself.
    checked = all(kernel is not KERNELS[name] for name in KERNELS if "nuts" in name)
    start = {"a": np.float64(2), "b": np.ones(2)}
    with jax.debug_key_reuse(checked), no_noise_used_twice():
        run = js.run_chains(jax.random.key(0), kernel, start, num_samples=20, num_warmup=20)
    assert js.check(run).samples["b"].dtype == jnp.float64
    assert len(np.unique(run.samples["b"][:, -1, 0])) == 4
