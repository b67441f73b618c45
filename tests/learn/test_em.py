import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, stats

import jaxsamp as js
from jaxsamp.distributions import Beta, Binomial, Categorical, Normal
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


@pytest.mark.parametrize(
    "options",
    [
        {"e_step": e_step, "m_step": m_step},
        {"e_step": e_step, "optimizer": optax.sgd(0.05)},
        {"e_step": js.mcmc_update(js.metropolis), "m_step": m_step},
        {},
    ],
)
@pytest.mark.slow
def test_the_limit(options, key):
    fit = js.check(js.monte_carlo_em(key, log_joint, START, FIVE, constraints=POSITIVE, **options))
    for name, value in {"m": 1.2, "v": 3.56}.items():
        assert abs(fit.params[name] - value) < 4.5 * fit.monte_carlo_error[name] < 0.05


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


def test_a_trace_that_is_still_moving(key):
    start = {"m": 30, "v": 0.01}
    fit = js.monte_carlo_em(key, log_joint, start, FIVE, e_step=e_step, m_step=m_step, num_steps=60)
    assert "still moving" in str(fit)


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
    assert fit.params == approx(0.6268215, abs=4.5 * fit.monte_carlo_error + 1e-4)
    with pytest.raises(TypeError, match="integers"):
        js.monte_carlo_em(key, log_joint, 0.2, 0)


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

    fit = js.check(
        js.monte_carlo_em(key, log_joint, {"beta": 2, "v": 1}, np.zeros(10), constraints=POSITIVE)
    )
    assert fit.params == approx({"beta": 6.13216, "v": 1.76646}, rel=0.02)


@pytest.mark.slow
def test_the_nile_by_particle_gibbs(key):
    flow = nile()

    def loss(logs):
        return -nile_exact(
            flow, dict(zip(("level", "noise"), np.exp(logs), strict=True))
        ).log_likelihood

    fit = js.monte_carlo_em(
        key,
        lambda p, path: level.log_joint(p, path, flow),
        {"level": 5000, "noise": 5000},
        (1000, flow),
        e_step=js.path_update(level, flow, num_particles=20),
        constraints=js.positive,
    )
    best = optimize.minimize(
        loss, [7, 9.6], method="Nelder-Mead", options={"xatol": 0.01, "fatol": 1e-3}
    )
    assert loss(np.log(list(js.check(fit).params.values()))) < best.fun + 0.02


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
