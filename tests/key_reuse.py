"""A check that no random number is used twice. JAX's own cannot see our generator."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxsamp._device import tricks
from jaxsamp._jax import random

# JAX's caches take this for a setting, so code with and without the spies is kept apart.
_watching = jax.make_user_context(False)


@contextlib.contextmanager
def no_noise_used_twice():
    """Fail if the code inside makes noise twice from one key and counter, or makes none."""
    seen = []
    hash_words, as_uniforms = random.threefry, random.as_uniforms

    def note(*words):
        seen.append(np.stack(np.broadcast_arrays(*words), -1).reshape(-1, 4))

    def spy_on_hash(key, counter):
        jax.debug.callback(note, *key, *counter)
        return hash_words(key, counter)

    def spy_on_uniforms(keys):
        words = jnp.unstack(jax.random.key_data(keys), axis=-1)
        jax.debug.callback(note, *words, np.uint32(0), np.uint32(0))
        return as_uniforms(keys)

    with (
        _watching(True),
        tricks.only([]),
        mock.patch("jaxsamp._jax.random.threefry", spy_on_hash),
        mock.patch("jaxsamp.weights.resampling.as_uniforms", spy_on_uniforms),
    ):
        yield
        jax.effects_barrier()
    words = np.concatenate(seen)
    # Deriving a key again is harmless, until noise is made from both copies.
    noise = words[(words[:, 2] < 2**30) | (words[:, 2] >= 2**31)]
    assert 0 < len(noise) == len(np.unique(noise, axis=0)), "some noise was used twice"
