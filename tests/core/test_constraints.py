import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsamp as js
from jaxsamp.core.constraints import FreeSpace, ordered, positive_definite, simplex
from jaxsamp.distributions import Categorical, MultivariateNormal, Normal
from tests.exact import approx, assert_posterior, assert_same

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


ALL = {"cov": positive_definite, "cuts": ordered, "p": simplex}
PLAIN = {"cov": np.eye(2), "cuts": np.array([0.0, 1]), "p": np.ones(3) / 3}
SCALE, COUNTS = np.array([[4, 0.3], [0.3, 0.1]]), np.array([1.0, 2, 5])
MEANS = {"cov": 6 * SCALE, "cuts": np.array([-1, 1]) / np.pi**0.5, "p": COUNTS / 8}


def log_density(x):
    """A Wishart with six degrees of freedom, two sorted normals, and a Dirichlet."""
    wishart = 1.5 * jnp.linalg.slogdet(x["cov"])[1] - (np.linalg.inv(SCALE) * x["cov"]).sum() / 2
    return wishart - (x["cuts"] ** 2).sum() / 2 + ((COUNTS - 1) * jnp.log(x["p"])).sum()


@pytest.mark.parametrize("name", ["metropolis", "slice_sampler", "nuts"])
@pytest.mark.slow
def test_each_kernel_samples_the_density_as_written(name, key):
    kernel = getattr(js, name)(log_density, constraints=ALL)
    count = 20_000 if name == "metropolis" else 2000
    assert_posterior(js.run_chains(key, kernel, PLAIN, num_samples=count), MEANS)


def data_and_maximum():
    rng = np.random.default_rng(0)
    pairs = rng.multivariate_normal([0, 0], SCALE, 40)
    ys = {
        "cov": pairs,
        "cuts": rng.normal([-3, 2], 1, (40, 2)),
        "p": rng.choice(3, 40, p=MEANS["p"]),
    }
    cov, shares = pairs.T @ pairs / 40, np.bincount(ys["p"]) / 40
    variances = {
        "cov": cov**2 + np.outer(*[np.diag(cov)] * 2),
        "cuts": 1,
        "p": shares * (1 - shares),
    }
    best = {"cov": cov, "cuts": ys["cuts"].mean(0), "p": shares}
    return ys, best, jax.tree.map(lambda x: np.sqrt(x / 40), variances)


def observation(p):
    return {
        "cov": MultivariateNormal(jnp.zeros(2), p["cov"]),
        "cuts": Normal(p["cuts"], 1.0),
        "p": Categorical(p["p"]),
    }


@pytest.mark.parametrize("name", ["maximize_likelihood", "iterated_filtering", "monte_carlo_em"])
@pytest.mark.slow
def test_each_fit_finds_the_maximum(name, key):
    ys, best, sds = data_and_maximum()
    model = js.StateSpaceModel(
        lambda p: Normal(), lambda p, x, u: Normal(), lambda p, x, u: observation(p)
    )
    if name == "monte_carlo_em":
        path = 0.0, np.zeros(40)
        options = {"e_step": lambda p: (Normal(), Normal(np.zeros(40))), "num_samples": 8}
        fit = js.monte_carlo_em(
            key,
            lambda p, z: model.log_joint(p, z, ys),
            PLAIN,
            path,
            constraints=ALL,
            num_steps=40,
            **options,
        )
    else:
        size = 500 if name == "iterated_filtering" else 16
        fit = getattr(js, name)(key, model, PLAIN, ys, num_particles=size, constraints=ALL)
    for part, sd in sds.items():
        gap = np.abs(js.check(fit).params[part] - best[part]) / sd
        assert np.all(gap < (1 if name == "iterated_filtering" else 0.3))
        if name != "iterated_filtering":
            assert np.all(np.abs(fit.standard_errors[part] / sd - 1) < 0.1)
