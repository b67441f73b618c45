import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry2x32_p
from scipy import stats

import jaxsamp as js
from jaxsamp._device.fusion import materialize
from jaxsamp._device.threefry import threefry
from jaxsamp._jax import random
from jaxsamp.distributions import Normal, Uniform
from tests.exact import assert_follows, assert_mean, assert_same, keys
from tests.key_reuse import no_noise_used_twice


def test_threefry_has_the_bits_of_jax():
    words = np.random.default_rng(0).integers(2**32, size=(4, 1001), dtype=np.uint32)
    words[:, :2] = 0, 2**32 - 1
    expected = tuple(threefry2x32_p.bind(*words))
    assert_same(threefry(words[:2], words[2:]), expected)
    assert_same(jax.vmap(threefry, 1)(words[:2], words[2:]), expected)


@pytest.mark.parametrize("partitionable", [False, True])
def test_derived_keys_are_not_those_that_a_user_makes(partitionable, key):
    with jax.threefry_partitionable(partitionable):
        ours = random.split_key(key, 50), *random.step_keys(key, 0, 50, 4)[1:]
        theirs = (
            jax.random.split(key, 50),
            jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(50)),
        )
        ours, theirs = (np.array([jax.random.key_data(k) for k in some]) for some in (ours, theirs))
    assert not np.intersect1d(ours, theirs).size


def test_initial_particles_are_independent_of_what_a_user_draws():
    model = js.StateSpaceModel(lambda p: Normal(), lambda p, x, u: x, lambda p, x, u: Normal(x))

    def products(key):
        particle = js.particle_filter(key, model, None, [np.nan], num_particles=1).mean[0]
        return particle * jax.vmap(Normal().sample)(jnp.append(jax.random.split(key, 3), key))

    assert_mean(js.map_runs(products, keys(2000)), 0, error=0.04)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_rbg_keys_give_the_same_results_in_any_chunks(impl):
    def draw(key):
        return Normal().sample(key), jax.random.normal(key)

    many = jax.random.split(jax.random.key(0, impl=impl), 6)
    whole = js.map_runs(draw, many)
    assert_same(js.map_runs(draw, many, chunk_size=2), whole, 1e-6)
    assert_same(jax.vmap(Normal().sample)(many), whole[0], 1e-6)
    assert_same(Normal().sample(many[4]), whole[0][4], 1e-6)
    assert len(np.unique(whole)) == 12


def test_the_check_on_reuse_can_fail(key):
    with pytest.raises(AssertionError, match="twice"), no_noise_used_twice():
        jax.jit(lambda key: Normal().sample(key) + Uniform().sample(key))(key)


def test_step_keys_differ_and_resume(key):
    whole, later = (
        np.array([jax.random.key_data(k) for k in random.step_keys(key, first, 9 - first, 4)])
        for first in (0, 5)
    )
    assert len(np.unique(whole)) == whole.size
    assert_same(later, whole[:, 5:])


def test_the_uniforms_of_a_key_are_independent():
    u = np.asarray(jax.jit(random.as_uniforms)(keys(50_000)))
    assert_follows(u, stats.uniform())
    assert_mean(u.prod(1), 1 / 4)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_materializing_changes_nothing(dtype):
    floats = np.array([-np.inf, -1.5, 0, np.inf, np.nan], dtype)
    counts = np.array([-(2**31), -1, 0, 1, 2**31 - 1], np.int32)
    found = jax.jit(materialize)(floats, counts)
    assert [x.dtype for x in found] == [dtype, np.int32]
    assert_same([np.asarray(x, float) for x in found], [floats.astype(float), counts])


def test_the_high_word_of_a_product_is_exact():
    edges = [0, 1, 2**16 - 1, 2**16, 2**31, 2**32 - 1]
    words = np.r_[edges, np.random.default_rng(0).integers(2**32, size=50)].astype(np.uint32)
    expected = np.outer(words.astype(np.uint64), words) >> np.uint64(32)
    np.testing.assert_array_equal(random._high_word(jnp.asarray(words)[:, None], words), expected)
