"""Saved states. The files in `saved/` are of format 1, and have to load in every later version."""

import dataclasses
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsamp as js
from jaxsamp.distributions import Normal
from tests.exact import ROOT, assert_mean, assert_same, keys
from tests.models import Y, linear, linear_exact

SAVED = Path(__file__).parent / "saved"


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass(frozen=True)
class Box:
    held: object


def log_density(x):
    return Normal(3.0, 100.0).log_prob(x["wide"]) + Normal(-1.0, 0.01).log_prob(x["narrow"])


def through(path, state):
    js.save(path / "state", state)
    assert [file.name for file in path.iterdir()] == ["state"]
    return js.load(path / "state")


def test_a_stored_filter_goes_on():
    start = js.load(SAVED / "filter.npz")  # 500 particles, after two rows of Y
    runs = js.map_runs(
        lambda key: js.particle_filter(key, linear, 0.8, Y[2:], num_particles=500, start=start),
        keys(20),
    )
    final, exact = js.check(runs).final, linear_exact(0.8, Y)
    assert np.all(final.step == 3)
    particles = final.particles
    assert np.all(
        abs(particles.log_normalizer - exact.log_likelihood) < 4.5 * particles.log_normalizer_error
    )
    assert np.all(abs(runs.mean[:, 0] - exact.smoothed[0][2]) < 4.5 * runs.mean_error[:, 0])


def test_stored_chains_go_on_with_their_tuning(key):
    start = js.load(SAVED / "chains.npz")  # four Metropolis chains, warmed up
    chains = js.check(js.run_chains(key, js.metropolis(log_density), start, num_samples=4000))
    assert_same(chains.final.states.tuning, start.states.tuning)
    assert chains.final.step == start.step + 4000
    scores = (chains.samples["wide"] - 3) / 100, (chains.samples["narrow"] + 1) / 0.01
    batches = np.stack(scores, -1).reshape(40, -1, 2)
    assert_mean(batches.mean(1), 0, error=0.04)
    assert_mean((batches**2).mean(1), 1, error=0.05)


@pytest.mark.slow
def test_a_batch_of_filters_takes_a_row_a_call_and_goes_on_in_a_new_process(tmp_path):
    @jax.jit
    @jax.vmap
    def run(key, final, ys):
        return js.particle_filter(key, linear, 0.8, ys, num_particles=200, start=final)

    ys, final = np.stack([Y, -Y]), None
    for row in range(2):
        final = run(keys(2), final, ys[:, row, None]).final
    js.save(path := tmp_path / "live.npz", (keys(2), final, ys[:, 2:]))
    program = """if True:
        import sys
        import jaxsamp as js
        from jaxsamp.distributions import Normal

        model = js.StateSpaceModel(
            lambda a: Normal(), lambda a, x, u: Normal(a * x), lambda a, x, u: Normal(x, 0.5)
        )

        def run(key, final, ys):
            return js.particle_filter(key, model, 0.8, ys, num_particles=200, start=final)

        js.save(sys.argv[1], js.map_runs(run, *js.load(sys.argv[1])))
    """
    subprocess.run([sys.executable, "-c", program, path], check=True, cwd=ROOT)
    resumed, whole = js.load(path), run(keys(2), None, ys)
    assert_same(resumed.final, whole.final, 1e-4)
    assert_same(resumed.mean_error[:, 0], whole.mean_error[:, 2], 1e-4)


def test_everything_comes_back_as_it_was(tmp_path, key):
    plain = {1: [None, True, 2**70, 0.1, "é"], (2, "b"): Pair(Box(-np.inf), ())}
    assert through(tmp_path, plain) == plain
    arrays = [jnp.ones((2, 3), jnp.bfloat16), jnp.array(True), np.float64(0.1), np.arange(3) << 40]
    for found, given in zip(through(tmp_path, arrays), arrays, strict=True):
        assert (type(found), found.dtype, found.tolist()) == (
            type(given),
            given.dtype,
            given.tolist(),
        )
    for given in (key, jax.random.key(1, impl="rbg")):
        assert through(tmp_path, given) == given


def test_mistakes_raise_and_spare_the_earlier_file(tmp_path):
    js.save(path := tmp_path / "state", 1)
    with pytest.raises(TypeError, match="cannot write a function"):
        js.save(path, [log_density])
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(lambda x: js.save(path, x))(1.0)
    with pytest.raises(TypeError, match="order"):
        js.save({}, path)
    assert js.load(path) == 1
    for damaged in (path.read_bytes()[:-30], b"", b"a,b\n1,2\n"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            js.load(path)


def test_what_this_process_cannot_hold_raises(tmp_path, monkeypatch):
    path = tmp_path / "state"
    with jax.enable_x64(True):
        js.save(path, jnp.array(0.1))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        js.load(path)
    js.save(path, Box(1))
    monkeypatch.delattr(sys.modules[__name__], "Box")
    with pytest.raises(ValueError, match="Import or define"):
        js.load(path)
