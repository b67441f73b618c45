import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, special, stats

import jaxsamp as js
from jaxsamp.distributions import Beta, Binomial, Categorical, MultivariateNormal, Normal, Poisson
from jaxsamp.learn.expansion import fit_frame
from tests.exact import approx, assert_mean, assert_posterior, keys
from tests.models import level, nile, nile_exact

FIVE = np.array([-2.0, 0, 1, 3, 4])
START, POSITIVE = {"m": 0, "v": 1}, {"v": js.positive}


def normal_means(ys):
    """z ~ N(m, v) and y ~ N(z, 1), with the exact E step."""

    def log_joint(p, z):
        return (Normal(p["m"], jnp.sqrt(p["v"])).log_prob(z) + Normal(z, 1).log_prob(ys)).sum()

    def e_step(p):
        share = p["v"] / (1 + p["v"])
        return Normal(p["m"] + share * (ys - p["m"]), jnp.sqrt(share))

    return log_joint, e_step


def m_step(z, p):
    return {"m": z.mean(), "v": z.var()}


log_joint, e_step = normal_means(FIVE)


@pytest.mark.parametrize("options", [{"e_step": e_step, "m_step": m_step}, {}])
def test_one_step(options, key):
    fit = js.monte_carlo_em(
        key,
        log_joint,
        START,
        FIVE,
        num_samples=20_000,
        num_steps=1,
        constraints=POSITIVE,
        **options,
    )
    # Each is a mean of 100,000 terms, whose sds are 0.7 and 1.7.
    assert (fit.params["m"], fit.params["v"]) == approx((0.6, 1.64), abs=0.02)
    assert fit.status == js.Status.NOT_SETTLED


def assert_maximum(fit, best, standard_errors, rel=0.05):
    """The fit is within its own error of `best`, that error is small, and it has the right sds."""
    found = (js.check(fit).params, fit.monte_carlo_error, fit.standard_errors)
    params, errors, sds = (np.hstack(jax.tree.leaves(x)) for x in found)
    assert np.all(np.abs(params - best) < 4.5 * errors), fit
    assert np.all(errors < 0.15 * np.asarray(standard_errors)), fit
    assert sds == approx(np.array(standard_errors), rel=rel)


def exact_maximum(log_likelihood, start):
    """The maximum and its standard errors."""
    options = {"xatol": 1e-7, "fatol": 1e-10, "maxiter": 5000}
    best = optimize.minimize(
        lambda x: -log_likelihood(x), start, method="Nelder-Mead", options=options
    ).x
    steps = 1e-4 * np.abs(best)
    signs = [(a, b) for a in (1, -1) for b in (1, -1)]
    hessian = [
        [
            sum(a * b * log_likelihood(best + a * u + b * v) for a, b in signs) / 4
            for u in np.diag(steps)
        ]
        for v in np.diag(steps)
    ]
    return best, steps * np.sqrt(np.diag(np.linalg.inv(-np.array(hessian))))


def by_quadrature(terms, design):
    """A random-intercept model's log-likelihood. `design` is (group, observation, regressor)."""
    grid = np.linspace(-7, 7, 701)[:, None, None]
    return lambda x: special.logsumexp(
        terms(design @ x[:-1] + x[-1] * grid).sum(2) - grid[:, 0] ** 2 / 2, 0
    ).sum()


@pytest.mark.parametrize(
    "options",
    [
        {"e_step": e_step, "m_step": m_step, "accelerate": False},
        {"e_step": e_step, "optimizer": optax.sgd(0.05)},
        {"e_step": e_step, "optimizer": optax.lbfgs()},
        {"e_step": js.mcmc_update(js.metropolis), "m_step": m_step},
    ],
)
@pytest.mark.slow
def test_the_limit(options, key):
    fit = js.monte_carlo_em(key, log_joint, START, FIVE, constraints=POSITIVE, **options)
    assert_maximum(fit, [1.2, 3.56], [(4.56 / 5) ** 0.5, 4.56 * 0.4**0.5])


def test_any_start_and_any_units_with_nearly_all_information_missing(key):
    scores = stats.zscore(np.random.default_rng(0).normal(size=200))

    @jax.jit
    def fit(start, unit, variance):
        log_joint, e_step = normal_means(5 + jnp.sqrt(1 + variance) * scores)

        def scaled(p):
            return {"m": p["m"] / unit, "v": p["v"] / unit**2}

        return js.monte_carlo_em(
            key,
            lambda p, z: log_joint(scaled(p), z),
            start,
            0 * scores,
            e_step=lambda p: e_step(scaled(p)),
            constraints=POSITIVE,
        )

    for m, v, unit in (30.0, 0.01, 1.0), (5.0, 1e-10, 1.0), (0.0, 1.0, 1e4), (0.0, 1.0, 1e-4):
        units = np.array([unit, unit**2])
        found = fit({"m": m, "v": v}, unit, 0.1)
        assert_maximum(found, [5, 0.1] * units, [(1.1 / 200) ** 0.5, 0.11] * units)
    # Where the best variance is zero, the fit stops just above it.
    found = js.check(fit({"m": 0.0, "v": 1.0}, 1.0, -0.3))
    assert found.params["v"] < 2 * found.monte_carlo_error["v"] < 0.002
    assert found.standard_errors["m"] == approx(200**-0.5, rel=0.02)


@pytest.mark.slow
def test_counts_with_raw_regressors_and_a_random_intercept(key):
    rng = np.random.default_rng(1)
    size, year = rng.normal(6, 1, (12, 1)) + rng.normal(0, 0.2, (12, 8)), np.arange(2001, 2009)
    design = np.stack(np.broadcast_arrays(1, size, year), -1)
    ys = rng.poisson(np.exp(design @ [-102, 0.8, 0.05] + rng.normal(0, 0.5, (12, 1))))

    def log_joint(p, b):
        rates = jnp.exp(design @ p["beta"] + b[:, None])
        return Normal(0, p["sd"]).log_prob(b).sum() + Poisson(rates).log_prob(ys).sum()

    exact = exact_maximum(
        by_quadrature(lambda x: ys * x - np.exp(x), design), [-102, 0.8, 0.05, 0.5]
    )
    for sd in 1.0, 1e-4:
        start, options = {"beta": np.zeros(3), "sd": sd}, {"constraints": {"sd": js.positive}}
        fit = js.monte_carlo_em(key, log_joint, start, np.zeros(12), num_samples=40, **options)
        assert_maximum(fit, *exact)


@pytest.mark.slow
def test_stochastic_em_on_hundreds_of_latents_knows_its_error():
    ys = np.random.default_rng(0).normal(1, 2, 400)
    log_joint, e_step = normal_means(ys)
    fits = js.map_runs(
        lambda key: js.stochastic_em(key, log_joint, START, ys, e_step=e_step, m_step=m_step),
        keys(60),
    )
    assert_mean(js.check(fits).params["v"], ys.var() - 1, bias=0.01)
    assert fits.monte_carlo_error["v"].mean() == approx(fits.params["v"].std(), rel=0.4)
    fit = js.check(
        js.stochastic_em(keys(1)[0], log_joint, START, ys, constraints=POSITIVE, num_steps=200)
    )
    assert abs(fit.params["v"] - ys.var() + 1) < 4.5 * fit.monte_carlo_error["v"] + 0.01


def test_stochastic_em_on_small_data_collapses_and_says_so():
    log_joint, e_step = normal_means(FIVE / 2)
    fits = js.map_runs(
        lambda key: js.stochastic_em(key, log_joint, START, FIVE, e_step=e_step, m_step=m_step),
        keys(20),
    )
    assert np.all(fits.status == js.Status.COLLAPSED)


@pytest.mark.slow
def test_one_parameter_and_one_latent_variable(key):
    def log_joint(sd, z):
        return Normal(0, sd).log_prob(z) + Normal(z, 1).log_prob(5.0)

    fit = js.monte_carlo_em(key, log_joint, 0.01, 0.0, constraints=js.positive)
    assert_maximum(fit, 24**0.5, [25 / 48**0.5])


@pytest.mark.slow
def test_a_frame_leaves_no_missing_information_in_a_normal_model_and_stops_at_an_edge():
    def log_density(step, z):
        factor = jnp.array([[jnp.exp(step[0]), 0], [0.5 + step[1], 1]])
        return MultivariateNormal(100 * step[2] * jnp.ones(2), scale_tril=factor).log_prob(z).sum()

    @jax.jit
    def scores(draws, edge):
        def walled(step, z):
            return jnp.where(z.min() > edge, log_density(step, z), -jnp.inf)

        def framed(step, z):
            moved, log_jacobian = frame.move(step, z)
            return log_density(step, moved) + log_jacobian

        frame = fit_frame(walled, jnp.zeros(3), draws[:30])[0]
        return [
            jax.vmap(jax.grad(f), (None, 0))(jnp.zeros(3), draws) for f in (log_density, framed)
        ]

    draws = np.random.default_rng(0).normal(size=(60, 10, 2)) @ np.array([[1, 0.5], [0, 1]])
    plain, framed = scores(draws, -np.inf)
    # The likelihood of no data is constant.
    assert np.all(np.abs(framed) < 1e-3 * plain.std(0))
    plain, framed = scores(draws, draws.min() - 0.1)
    assert framed == approx(plain, rel=1e-4, abs=1e-3)


def test_plain_em_that_creeps_has_not_settled(key):
    options = {"e_step": e_step, "m_step": m_step, "accelerate": False, "num_samples": 20}
    for start in {"m": 30.0, "v": 0.01}, {"m": 1.2, "v": 1e-4}:
        fit = js.monte_carlo_em(key, log_joint, start, FIVE, num_steps=60, **options)
        assert "still moving" in str(fit)
        assert fit.monte_carlo_error["v"] == fit.standard_errors["v"] == np.inf


@pytest.mark.parametrize(("means", "first"), [([0, 6], 0.0), ([0, 6], 0.1), ([0, 1000], 0.0)])
def test_a_mixture_that_degenerates(means, first, key):
    ys = jnp.array([first] * 3 + [5, 6, 7])

    def terms(p):
        return Normal(p["mean"], jnp.sqrt(p["variance"])).log_prob(ys[:, None])

    def m_step(z, p):
        shares = jax.nn.one_hot(z, 2).mean(0)
        mean = ys @ shares / shares.sum(0)
        return {
            "mean": mean,
            "variance": (shares * (ys[:, None] - mean) ** 2).sum(0) / shares.sum(0),
        }

    fit = js.monte_carlo_em(
        key,
        lambda p, z: terms(p)[jnp.arange(6), z].sum(),
        {"mean": means, "variance": [1, 1]},
        np.zeros(6, int),
        e_step=lambda p: Categorical(logits=terms(p)),
        m_step=m_step,
    )
    assert js.Status(int(fit.status)).name in ("COLLAPSED", "DIVERGED")
    assert np.isnan(fit.params["mean"]).all()
    assert np.isfinite(fit.trace.params["variance"][fit.failed_step]).all()


def impute(theta):
    return Binomial(125, theta / (2 + theta))


def test_genetic_linkage(key):
    def log_joint(theta, z):
        return (z + 34) * jnp.log(theta) + 38 * jnp.log1p(-theta)

    fit = js.check(
        js.monte_carlo_em(key, log_joint, 0.2, 0, e_step=impute, constraints=js.interval(0, 1))
    )
    assert_maximum(fit, 0.6268215, [0.05147], rel=0.01)
    with pytest.raises(TypeError, match="integers"):
        js.monte_carlo_em(key, log_joint, 0.2, 0)


@pytest.mark.slow
def test_an_m_step_that_knows_more_than_log_joint_is_followed(key):
    def with_prior(z, p):
        """The mean has a N(0, 1) prior."""
        return {"m": z.sum(1).mean() / (5 + p["v"]), "v": p["v"]}

    fit = js.monte_carlo_em(
        key, log_joint, START, FIVE, e_step=e_step, m_step=with_prior, constraints={"v": js.fixed}
    )
    assert abs(js.check(fit).params["m"] - 6 / 7) < 4.5 * fit.monte_carlo_error["m"] < 0.03


def test_data_augmentation(key):
    run = js.data_augmentation(key, impute, lambda z: Beta(z + 35, 39), 0.5, num_samples=5000)
    assert_posterior(run, {"params": 0.622806})
    for theta in (0.55, 0.62, 0.7):
        cells = np.array([2 + theta, 1 - theta, 1 - theta, theta]) / 4
        exact = stats.multinomial.logpmf([125, 18, 20, 34], 197, cells) + 9.602692
        assert run.log_density(theta) == approx(exact, abs=0.02)


@pytest.mark.slow
def test_booth_hobert(reference, key):
    ys = np.loadtxt(reference("booth_hobert.csv"), delimiter=",", skiprows=1)[:, 2].reshape(10, 15)

    def log_joint(p, u):
        logits = p["beta"] * np.arange(1, 16) / 15 + u[:, None]
        return (
            Normal(0, jnp.sqrt(p["v"])).log_prob(u).sum()
            + (ys * logits - jax.nn.softplus(logits)).sum()
        )

    fit = js.monte_carlo_em(key, log_joint, {"beta": 2, "v": 1}, np.zeros(10), constraints=POSITIVE)
    design = np.broadcast_to(np.arange(1, 16)[:, None] / 15, (10, 15, 1))
    exact = by_quadrature(lambda x: ys * x - np.logaddexp(0, x), design)
    sds = exact_maximum(lambda x: exact(np.array([x[0], x[1] ** 0.5])), [6, 2])[1]
    assert_maximum(fit, [6.13216, 1.76646], sds, rel=0.03)


@pytest.mark.slow
def test_the_nile_by_particle_gibbs(key):
    flow = nile()

    fit = js.monte_carlo_em(
        key,
        lambda p, path: level.log_joint(p, path, flow),
        {"level": 1, "noise": 1},
        (1000, flow),
        e_step=js.path_update(level, flow, num_particles=20),
        constraints=js.positive,
    )
    exact = exact_maximum(
        lambda x: nile_exact(flow, {"level": x[0], "noise": x[1]}).log_likelihood, [1500, 15000]
    )
    assert_maximum(fit, *exact, rel=0.1)


@pytest.mark.slow
def test_a_numerical_m_step_with_no_usable_gradient_fails(key):
    def masked(p, z):
        return log_joint(p, z) + jnp.where(False, jnp.nan * p["m"], 0)

    for density, start, status in (
        (masked, START, "DIVERGED"),
        (log_joint, START | {"idle": 1}, "ZERO_GRADIENT"),
    ):
        fit = js.monte_carlo_em(
            key, density, start, FIVE, e_step=e_step, constraints=POSITIVE, num_steps=20
        )
        assert fit.status == js.Status[status]
