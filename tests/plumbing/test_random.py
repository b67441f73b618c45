import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry2x32_p
from scipy import stats

from jaxsamp._device.fusion import materialize
from jaxsamp._device.threefry import threefry
from jaxsamp._jax import random
from tests.exact import assert_follows, assert_mean, assert_same, keys


def test_threefry_has_the_bits_of_jax():
    words = np.random.default_rng(0).integers(2**32, size=(4, 1001), dtype=np.uint32)
    words[:, :2] = 0, 2**32 - 1
    expected = tuple(threefry2x32_p.bind(*words))
    assert_same(threefry(words[:2], words[2:]), expected)
    assert_same(jax.vmap(threefry, 1)(words[:2], words[2:]), expected)


def test_derived_keys_are_those_of_jax(key):
    found = random.derive(key, 7), random.split_key(key, (2, 3))
    expected = jax.random.fold_in(key, 7), jax.random.split(key, (2, 3))
    assert_same(*jax.tree.map(jax.random.key_data, (found, expected)))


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
def test_storing_changes_nothing(dtype):
    floats = np.array([-np.inf, -1.5, 0, np.inf, np.nan], dtype)
    counts = np.array([-(2**31), -1, 0, 1, 2**31 - 1], np.int32)
    found = jax.jit(materialize)(floats, counts)
    assert [x.dtype for x in found] == [dtype, np.int32]
    assert_same([np.asarray(x, float) for x in found], [floats.astype(float), counts])
