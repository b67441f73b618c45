import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsamp as js
from jaxsamp.core.constraints import FreeSpace, ordered, positive_definite, simplex
from tests.exact import approx, assert_same

MATRIX = np.array([[4e4, 30, -0.1], [30, 1, 0], [-0.1, 0, 1e-6]])
START = {
    "cov": np.stack([MATRIX, np.eye(3)]),
    "cuts": np.array([[-300.0, 0, 1e-3], [1, 2, 3]]),
    "n": 3,
    "p": np.array([[1e-9, 0.2, 0.3, 0.5 - 1e-9], [0.25] * 4]),
    "sd": 2.0,
}
RULES = {"cov": positive_definite, "cuts": ordered, "n": js.fixed, "p": simplex, "sd": js.positive}


def test_the_log_jacobian_is_that_of_the_numbers_which_a_density_is_of(x64):
    def independent(free):
        x = FreeSpace(RULES, START).constrain(free)
        parts = x["cov"][:, *np.tril_indices(3)], x["cuts"], x["p"][:, :-1], x["sd"]
        return jnp.concatenate([part.ravel() for part in parts])

    @jax.jit
    def both(free):
        space = FreeSpace(RULES, START)
        position, log_jacobian = space.constrain_with_jacobian(free)
        back = space.constrain(space.unconstrain(space.position))
        return log_jacobian, jax.jacfwd(independent)(free), space.unconstrain(position), back

    for free in np.random.default_rng(0).normal(size=(3, 12 + 6 + 6 + 1)):
        log_jacobian, slopes, again, back = both(free)
        assert log_jacobian == approx(np.linalg.slogdet(slopes)[1], abs=1e-9)
        assert_same(again, free, 1e-9)
        assert_same(back, START, 1e-10)


@pytest.mark.parametrize(
    ("rule", "outside", "extreme"),
    [
        (simplex, [[0.5, 0.6], [0.0, 1.0], [-0.5, 1.5]], [200.0]),
        (ordered, [[2.0, 1.0], [1.0, 1.0]], [1.0, -30.0]),
        (positive_definite, [[[1.0, 2], [2, 1]], [[1.0, 0.5], [0, 1]]], [0.0, 0, 1e4]),
    ],
)
def test_what_is_outside_or_rounds_to_the_boundary_is_known(rule, outside, extreme):
    frees = jax.jit(jax.vmap(rule.unconstrain))(np.array(outside, np.float32))
    assert not np.isfinite(frees).all(1).any()
    assert jax.jit(rule.constrain)(np.float32(extreme))[1].sum() == -np.inf


def test_errors_follow_the_delta_method():
    space = FreeSpace({"p": simplex, "n": js.fixed}, {"a": 1.0, "n": 3, "p": np.array([0.2, 0.8])})
    covariance = np.array([[np.inf, np.nan], [np.nan, 0.02]])
    errors = jax.jit(lambda: space.errors(space.unconstrain(space.position), covariance))()
    assert_same(errors, {"a": np.inf, "n": 0, "p": 0.2 * 0.8 * np.sqrt(2 * 0.02)}, 1e-6)


def test_mistakes_are_named():
    from numpyro.distributions import constraints, transforms

    theirs = constraints.positive, constraints.simplex, transforms.ExpTransform(), "positive"
    for rule in theirs:
        for given in rule, {"x": rule}:
            with pytest.raises(TypeError, match=r"js\.positive, .* js\.simplex, js\.ordered"):
                js.metropolis(lambda p: 0.0, constraints=given).init({"x": np.ones(2) / 2})
    for rule, start in (simplex, [1.0]), (ordered, 1.0), (positive_definite, np.ones((2, 3))):
        with pytest.raises(ValueError, match="and got"):
            FreeSpace(rule, np.array(start))
    with pytest.raises(ValueError, match="one size of step"):
        FreeSpace(simplex, np.ones(3) / 3).per_coordinate(np.ones(3))
