"""Every public sampler against an exact answer, on the default device.

A check takes a key, and raises if the sampler is wrong. Its name begins with the public name that
it checks.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import integrate, optimize, stats

import jaxsamp as js
from benchmarks.exact import assert_follows, kalman, slope
from jaxsamp import distributions as d

Check = Callable[..., None]

CHECKS: dict[str, Check] = {}
RESAMPLERS = "systematic", "stratified", "multinomial", "residual"
DRAWS = 2**18
_FALSE_ALARM = 1e-6


def check(name: str, **options: Any) -> Callable[[Check], Check]:
    """Register a check, which is called with these options."""

    def register(fn: Check) -> Check:
        CHECKS[name] = functools.partial(fn, **options)
        return fn

    return register


def assert_estimates(estimates: Any, exact: Any, *, within: float, bias: float = 0) -> None:
    """Independent estimates along the leading axis average to `exact`, by Student's t test.

    `bias` is allowed to an estimator that is only consistent. The whole tolerance must be no wider
    than `within`, so that noise cannot hide an error.
    """
    estimates = np.asarray(estimates, float)
    tolerance = stats.t.isf(_FALSE_ALARM / 2, len(estimates) - 1) * stats.sem(estimates) + bias
    found, exact, tolerance = map(
        np.ravel, np.broadcast_arrays(estimates.mean(0), exact, tolerance)
    )
    for mean, value, limit in zip(found, exact, tolerance, strict=True):
        assert abs(mean - value) <= limit, f"{mean:.5g} is not {value:.5g} to within {limit:.2g}"
    assert tolerance.max() <= within, f"too noisy: the tolerance is {tolerance.max():.2g}"


def replicate(fn: Callable[[jax.Array], Any], key: jax.Array, runs: int) -> Any:
    return js.map_runs(fn, jax.random.split(key, runs))


# Distributions: ours, SciPy's, and parameters that reach each method of drawing.

_UNIVARIATE = {
    d.Normal: (stats.norm, [(0, 1), (-3, 0.1)]),
    d.StudentT: (stats.t, [(1.5, 0, 1), (30, 2, 3)]),
    d.LogNormal: (lambda loc, scale: stats.lognorm(scale, 0, np.exp(loc)), [(1, 0.5)]),
    d.Bernoulli: (stats.bernoulli, [(0.3,), (0.99,)]),
    d.Cauchy: (stats.cauchy, [(1, 2)]),
    d.Uniform: (lambda low, high: stats.uniform(low, high - low), [(-1, 3)]),
    d.Exponential: (lambda rate: stats.expon(0, 1 / rate), [(2.5,)]),
    d.Gamma: (lambda shape, rate: stats.gamma(shape, 0, 1 / rate), [(0.3, 1), (2, 3), (500, 1)]),
    d.Beta: (stats.beta, [(0.5, 2), (30, 4)]),
    d.Poisson: (stats.poisson, [(0.7,), (8,), (15,), (1e6,)]),
    d.Binomial: (stats.binom, [(10, 0.3), (60, 0.7), (10**6, 0.4), (10**8, 2e-8)]),
    d.NegativeBinomial: (lambda mean, k: stats.nbinom(k, k / (k + mean)), [(3, 0.5), (200, 10)]),
}


def _univariate(key: jax.Array, cls: Any, reference: Any, settings: list[Any]) -> None:
    draws = cls(*map(np.array, zip(*settings, strict=True))).sample(key, (DRAWS,))
    for column, params in zip(np.asarray(draws).T, settings, strict=True):
        assert_follows(column, reference(*params))


for _cls, (_reference, _settings) in _UNIVARIATE.items():
    check(_cls.__name__, cls=_cls, reference=_reference, settings=_settings)(_univariate)


@check("TruncatedNormal")
def _truncated_normal(key: jax.Array) -> None:
    def standard(low: Any, high: Any) -> d.TruncatedNormal:
        return d.TruncatedNormal(0, 1, low=low, high=high)

    _univariate(key, standard, stats.truncnorm, [(-1, 2), (9, np.inf)])


@check("Categorical")
def _categorical(key: jax.Array) -> None:
    probs = np.array([0.1, 0.0, 0.45, 0.05, 0.4])
    draws = d.Categorical(probs).sample(key, (DRAWS,))
    assert_follows(draws, stats.rv_discrete(values=(range(5), probs)))


@check("Dirichlet")
def _dirichlet(key: jax.Array) -> None:
    concentration = np.array([0.5, 2.0, 7.0])
    draws = np.asarray(d.Dirichlet(concentration).sample(key, (DRAWS,)))
    for column, own in zip(draws.T, concentration, strict=True):
        assert_follows(column, stats.beta(own, concentration.sum() - own))


@check("Multinomial")
def _multinomial(key: jax.Array) -> None:
    probs = np.array([0.02, 0.6, 0.38])
    draws = np.asarray(d.Multinomial(100, probs).sample(key, (DRAWS,)))
    assert (draws.sum(1) == 100).all(), "the counts do not add up"
    for column, p in zip(draws.T, probs, strict=True):
        assert_follows(column, stats.binom(100, p))


MEAN, COVARIANCE = np.array([1.0, -2.0]), np.array([[1.0, 0.6], [0.6, 2.0]])


def _whiten(x: Any) -> np.ndarray:
    return (np.asarray(x) - MEAN) @ np.linalg.inv(np.linalg.cholesky(COVARIANCE)).T


@check("MultivariateNormal")
def _multivariate_normal(key: jax.Array) -> None:
    z = _whiten(d.MultivariateNormal(MEAN, COVARIANCE).sample(key, (DRAWS,)))
    for direction in [1, 0], [0, 1], [0.6, 0.8]:
        assert_follows(z @ direction, stats.norm())


@check("Custom")
def _custom(key: jax.Array) -> None:
    assert_follows(d.Custom(jax.random.laplace).sample(key, (DRAWS,)), stats.laplace())


# Direct samplers, of the standard logistic distribution with its density times three.

_PROPOSAL = d.Cauchy(0.0, 2.0)


def _log_logistic(x: jax.Array) -> jax.Array:
    return np.log(3) + jax.nn.log_sigmoid(x) + jax.nn.log_sigmoid(-x)


def _log_bound() -> float:
    grid = np.linspace(0, 10, 10_001)
    return np.log(3 * stats.logistic.pdf(grid) / stats.cauchy.pdf(grid, 0, 2)).max()


@check("inverse_transform", quantile=lambda: jax.scipy.special.logit)
@check("quantile_from_cdf", quantile=lambda: js.quantile_from_cdf(jax.nn.sigmoid))
@check(
    "quantile_from_log_density",
    quantile=lambda: js.quantile_from_log_density(_log_logistic, -np.inf, np.inf),
)
def _inversion(key: jax.Array, quantile: Callable[[], Any]) -> None:
    assert_follows(js.inverse_transform(key, quantile(), (DRAWS,)), stats.logistic())


@check("find_log_bound")
def _find_log_bound(key: jax.Array) -> None:
    excess = js.find_log_bound(key, _log_logistic, _PROPOSAL) - _log_bound()
    assert 0 <= excess < 0.011, f"the bound is {excess:.2g} above the largest log ratio"


@check("rejection_sample")
def _rejection_sample(key: jax.Array) -> None:
    run = js.rejection_sample(key, _log_logistic, _PROPOSAL, DRAWS, log_bound=_log_bound() + 0.01)
    assert_follows(js.check(run).samples, stats.logistic())


@check("importance_sample")
def _importance_sample(key: jax.Array) -> None:
    def integrals(key: jax.Array) -> jax.Array:
        sample = js.importance_sample(key, _log_logistic, _PROPOSAL, 10_000)
        return jnp.exp(sample.log_normalizer) * jnp.stack([1, sample.mean, sample.variance])

    # The variance about the sample's own mean leans low by about one part in 10,000.
    exact = [1, 0, stats.logistic.var()]
    assert_estimates(replicate(integrals, key, 256) / 3, exact, within=0.03, bias=5e-4)


# Filters, of a linear Gaussian model with a missing row.

A, YS = 0.8, np.array([1.5, -0.5, np.nan, 2.0, 1.0, -0.5, 0.3])
MODEL = js.StateSpaceModel(
    lambda a: d.Normal(0.0, 1.0),
    lambda a, x, u: d.Normal(a * x, 1.0),
    lambda a, x, u: d.Normal(x, 1.0),
)


def _kalman(a: float = A, ys: np.ndarray = YS) -> Any:
    return kalman(ys, a, 1.0, 1.0, 1.0, 0.0, 1.0)


def _locally_optimal(a: Any, x: Any, u: None, y: Any) -> d.Normal:
    return d.Normal((a * x + y) / 2, 0.5**0.5)


@check("simulate")
def _simulate(key: jax.Array) -> None:
    run = js.simulate(key, MODEL, A, 2**16)
    states = np.r_[run.initial, run.states]
    moves, errors = states[1:] - A * states[:-1], run.observations - states[1:]
    for noise in moves, errors, 0.6 * moves + 0.8 * errors:
        assert_follows(noise, stats.norm())


@check("particle_filter, default threshold", runs=4096, size=777)
@check("particle_filter, with a proposal", runs=4096, size=250, proposal=_locally_optimal)
@check("particle_filter, 2^20 particles", runs=16, size=2**20, ess_threshold=1)
def _filter(key: jax.Array, runs: int, size: int, **options: Any) -> None:
    """At each row, the likelihood so far times a moment of the particles is unbiased."""
    exact = _kalman()
    mean, variance = exact.filtered

    def one(key: jax.Array) -> Any:
        run = js.particle_filter(key, MODEL, A, YS, num_particles=size, **options)
        return run.log_likelihood, run.log_likelihood_steps, run.mean, run.variance

    total, steps, means, variances = map(np.asarray, replicate(one, key, runs))
    ratios = np.exp(np.cumsum(steps - exact.steps, 1))
    assert_estimates(np.exp(total - exact.log_likelihood), 1, within=0.02)
    assert_estimates(ratios * (means - mean), 0, within=0.02)
    assert_estimates(ratios * (variances + (means - mean) ** 2 - variance), 0, within=0.02)


def _resampler(key: jax.Array, resampler: str) -> None:
    weights = np.array([0.02, 0.3, 0.0, 0.11, 0.07, 0.45, 0.05])
    sample = js.WeightedSample(jnp.arange(7), jnp.log(weights))
    picks = replicate(lambda key: sample.resample(key, 9, resampler).samples, key, 2**15)
    assert_estimates(np.eye(7)[np.asarray(picks)].mean(1), weights, within=0.01)
    _filter(key, 2048, 1024, resampler=resampler, ess_threshold=1)


for _name in RESAMPLERS:
    check(f"particle_filter, {_name} resampling", resampler=_name)(_resampler)


@check("particle_filter, gradient")
def _gradient(key: jax.Array) -> None:
    """The likelihood times the gradient of its log is unbiased."""

    def log_likelihood(key: jax.Array, a: jax.Array) -> jax.Array:
        return js.particle_filter(key, MODEL, a, YS, num_particles=1000).log_likelihood

    both = jax.value_and_grad(log_likelihood, 1)
    values, scores = replicate(lambda key: both(key, A), key, 2048)
    score = slope(lambda a: _kalman(a).log_likelihood, A)
    ratios = np.exp(values - _kalman().log_likelihood)
    assert_estimates(ratios, 1, within=0.02)
    assert_estimates(ratios * (scores - score), 0, within=0.05)


# Hiding the observation from the Kalman filter leaves the twisted one, and the same likelihood.
_TWISTED = js.StateSpaceModel(
    MODEL.initial, MODEL.transition, lambda a, x, u: d.Custom(log_prob=d.Normal(x, 1.0).log_prob)
)


@check("log_likelihood, twisted", model=_TWISTED)
@check("marginalize", model=js.marginalize(MODEL))
def _exact_likelihood(key: jax.Array, model: js.StateSpaceModel) -> None:
    values = replicate(lambda key: js.log_likelihood(key, model, A, YS, num_particles=64), key, 64)
    assert_estimates(js.check(values).value, _kalman().log_likelihood, within=2e-3, bias=1e-3)


def _assert_smoothed(paths: Any, bias: float = 0) -> None:
    """`paths` has axes (run, path, row)."""
    mean, variance = _kalman().smoothed
    _assert_standardized((np.asarray(paths) - mean) / np.sqrt(variance), bias)


def _assert_standardized(z: np.ndarray, bias: float = 0) -> None:
    """Draws with axes (run, draw, ...) have mean 0 and variance 1."""
    assert_estimates(z.mean(1), 0, within=0.03, bias=bias)
    assert_estimates((z**2).mean(1), 1, within=0.04, bias=bias)


@check("smooth")
def _smooth(key: jax.Array) -> None:
    def paths(key: jax.Array) -> jax.Array:
        return js.smooth(key, _TWISTED, A, YS, num_particles=2000, num_paths=1000).states

    _assert_smoothed(replicate(paths, key, 256), bias=3e-3)


@check("forecast")
def _forecast(key: jax.Array) -> None:
    def paths(key: jax.Array) -> jax.Array:
        final = js.particle_filter(key, MODEL, A, YS, num_particles=4000).final
        return js.forecast(key, MODEL, A, final, 3).observations

    mean, variance = _kalman(ys=np.r_[YS, np.full(3, np.nan)]).filtered
    draws = np.asarray(replicate(paths, key, 256))
    _assert_standardized((draws - mean[-3:]) / np.sqrt(variance[-3:] + 1), bias=1e-3)


@check("one_step_ahead")
def _one_step_ahead(key: jax.Array) -> None:
    def pit(key: jax.Array) -> jax.Array:
        return js.one_step_ahead(key, MODEL, A, YS, num_particles=4000).pit

    mean, variance = _kalman().filtered
    mean, variance = A * np.r_[0, mean[:-1]], A**2 * np.r_[1, variance[:-1]] + 2
    exact, seen = stats.norm.cdf(YS, mean, np.sqrt(variance)), ~np.isnan(YS)
    assert_estimates(replicate(pit, key, 256)[:, seen], exact[seen], within=0.01, bias=1e-3)


# Markov chains. Each chain is one independent estimate.

_CHAINS = {"num_chains": 256, "num_samples": 1000, "num_warmup": 300}


def _draws(key: jax.Array, kernel: Any, initial: Any, **options: Any) -> Any:
    return js.check(js.run_chains(key, kernel, initial, **_CHAINS | options)).samples


def _log_normal(x: jax.Array) -> jax.Array:
    return d.MultivariateNormal(MEAN, COVARIANCE).log_prob(x)


def _assert_normal(draws: Any) -> None:
    z = _whiten(draws)
    _assert_standardized(np.dstack([z, z @ [0.6, 0.8]]))


@check("run_chains, tuned Metropolis", kernel=lambda: js.metropolis(_log_normal), thin=4)
@check("metropolis", kernel=lambda: js.metropolis(_log_normal, step_size=1.5), num_chains=1024)
@check(
    "metropolis_hastings",
    kernel=lambda: js.metropolis_hastings(_log_normal, lambda x: d.Normal((x + MEAN) / 2, 1.5)),
    num_chains=1024,
)
@check("slice_sampler", kernel=lambda: js.slice_sampler(_log_normal))
def _kernel(key: jax.Array, kernel: Callable[[], Any], **options: Any) -> None:
    _assert_normal(_draws(key, kernel(), np.zeros(2), **options))


@check("nuts")
def _nuts(key: jax.Array) -> None:
    _assert_normal(_draws(key, js.nuts(_log_normal), np.zeros(2)))


def _conditional(i: int, other: jax.Array) -> d.Normal:
    """Coordinate `i` of the normal target, given the other."""
    gain = COVARIANCE[0, 1] / COVARIANCE[1 - i, 1 - i]
    variance = COVARIANCE[i, i] - gain * COVARIANCE[0, 1]
    return d.Normal(MEAN[i] + gain * (other - MEAN[1 - i]), variance**0.5)


@check("gibbs", update=lambda: lambda p: _conditional(1, p["x"]))
@check(
    "mcmc_update",
    update=lambda: js.mcmc_update(js.metropolis, lambda p: _log_normal(jnp.r_[p["x"], p["y"]])),
)
def _gibbs(key: jax.Array, update: Callable[[], Any]) -> None:
    kernel = js.gibbs({"x": lambda p: _conditional(0, p["y"]), "y": update()})
    draws = _draws(key, kernel, {"x": 0.0, "y": 0.0}, num_chains=1024)
    _assert_normal(np.dstack([draws["x"], draws["y"]]))


def _assert_posterior(draws: Any, grid: np.ndarray, density: np.ndarray) -> None:
    """Draws of a scalar have the mean and variance that quadrature gives."""
    mean = np.average(grid, weights=density)
    variance = np.average((grid - mean) ** 2, weights=density)
    _assert_standardized((np.asarray(draws) - mean) / np.sqrt(variance))


@check("data_augmentation")
def _data_augmentation(key: jax.Array) -> None:
    """The genetic linkage of Rao (1973), with a flat prior."""
    chains = js.data_augmentation(
        key, lambda t: d.Binomial(125, t / (2 + t)), lambda z: d.Beta(z + 35, 39), 0.5, **_CHAINS
    )
    t = np.linspace(0, 1, 1001)
    _assert_posterior(js.check(chains).samples["params"], t, (2 + t) ** 125 * (1 - t) ** 38 * t**34)


def _posterior_of_a() -> tuple[np.ndarray, np.ndarray]:
    """A grid, and the likelihood there times a standard normal prior."""
    grid = np.linspace(-3, 3, 121)
    return grid, np.exp([_kalman(a).log_likelihood for a in grid]) * stats.norm.pdf(grid)


# With its transition hidden too, the model is left to the bootstrap filter.
_SIMULATOR = js.StateSpaceModel(
    MODEL.initial, lambda a, x, u: d.Custom(d.Normal(a * x, 1.0).sample), MODEL.observation
)


@check("pmmh")
def _pmmh(key: jax.Array) -> None:
    kernel = js.pmmh(_SIMULATOR, YS, d.Normal().log_prob, num_particles=16, step_size=0.8)
    _assert_posterior(_draws(key, kernel, 0.0, num_chains=512), *_posterior_of_a())


def _tempered(key: jax.Array) -> Any:
    def log_likelihood(a: jax.Array) -> jax.Array:
        return js.log_likelihood(key, MODEL, a, YS, num_particles=1).value

    return js.tempered_smc(key, d.Normal(), log_likelihood, num_particles=4000)


def _squared(key: jax.Array) -> Any:
    return js.smc_squared(key, _SIMULATOR, d.Normal(), YS, num_parameters=1000, num_particles=32)


@check("tempered_smc", sampler=_tempered)
@check("smc_squared", sampler=_squared)
def _evidence(key: jax.Array, sampler: Callable[[jax.Array], Any]) -> None:
    (grid, density), runs = _posterior_of_a(), replicate(sampler, key, 64)
    ratios = np.exp(js.check(runs).log_evidence) / integrate.trapezoid(density, grid)
    assert_estimates(ratios, 1, within=0.05, bias=0.005)
    mean = np.average(grid, weights=density)
    assert_estimates(runs.posterior.samples.mean(1), mean, within=0.03, bias=0.003)


@check("path_update")
def _path_update(key: jax.Array) -> None:
    kernel = js.gibbs({"path": js.path_update(MODEL, YS, num_particles=5)})
    draws = _draws(key, kernel, {"params": A, "path": (0.0, np.zeros(len(YS)))})
    _assert_smoothed(draws["path"][1])


# Fits and tuners, against the exact optimum. All are only consistent, so each is allowed a bias.

_FITS = 32


@check("maximize_likelihood", fit=js.maximize_likelihood, num_steps=100)
@check("iterated_filtering", fit=js.iterated_filtering, num_steps=100)
def _likelihood_fit(key: jax.Array, fit: Callable[..., Any], **options: Any) -> None:
    ys = 2 * np.sin(np.arange(20) / 2)
    best = optimize.minimize_scalar(lambda a: -_kalman(a, ys).log_likelihood, (0, 1)).x
    fits = replicate(
        lambda key: fit(key, MODEL, 0.3, ys, num_particles=300, **options).params, key, _FITS
    )
    assert_estimates(fits, best, within=0.05, bias=0.005)


@check("profile_likelihood")
def _profile(key: jax.Array) -> None:
    """With one parameter, the profile is the likelihood."""
    values = np.linspace(0.2, 1, 5)
    found = js.profile_likelihood(key, MODEL, A, YS, "x", values, num_particles=1).log_likelihood
    exact = [_kalman(a).log_likelihood for a in values]
    assert np.allclose(found, exact, atol=1e-3), f"{found} is not {exact}"


@check("monte_carlo_em", fit=js.monte_carlo_em, size=10, num_samples=100, num_steps=60)
@check("stochastic_em", fit=js.stochastic_em, size=400, exact_e_step=True, num_steps=400)
def _em(
    key: jax.Array, fit: Callable[..., Any], size: int, exact_e_step: bool = False, **options: Any
) -> None:
    """z ~ N(mean, sd^2) and y ~ N(z, 1)."""
    ys = 1 + 2 * stats.norm.ppf((np.arange(size) + 0.5) / size)

    def log_joint(p: Any, z: jax.Array) -> jax.Array:
        return (d.Normal(p["mean"], p["sd"]).log_prob(z) + d.Normal(z, 1).log_prob(ys)).sum()

    def e_step(p: Any) -> d.Normal:
        share = p["sd"] ** 2 / (1 + p["sd"] ** 2)
        return d.Normal(p["mean"] + share * (ys - p["mean"]), jnp.sqrt(share))

    def one(key: jax.Array) -> jax.Array:
        p = fit(key, log_joint, {"mean": 0.0, "sd": 1.0}, ys, **options).params
        return jnp.stack([p["mean"], p["sd"]])

    options |= {"constraints": {"sd": js.positive}, "e_step": e_step if exact_e_step else None}
    best = ys.mean(), np.sqrt(ys.var() - 1)
    assert_estimates(replicate(one, key, _FITS), best, within=0.02, bias=0.003)


@check("tune_importance_proposal")
def _tune_importance(key: jax.Array) -> None:
    """Inclusive KL matches a normal's moments to the target's."""

    def one(key: jax.Array) -> jax.Array:
        return js.tune_importance_proposal(
            key, _log_normal, lambda q: d.Normal(q[0], jnp.exp(q[1])), np.zeros((2, 2))
        ).params

    best = [MEAN, np.log(np.diag(COVARIANCE)) / 2]
    assert_estimates(replicate(one, key, _FITS), best, within=0.02, bias=0.005)


@check("tune_metropolis_proposal")
def _tune_metropolis(key: jax.Array) -> None:
    """On a standard normal, a jump of j is accepted with mean probability 2 Phi(-|j| / 2)."""

    def squared_jump(log_scale: float) -> float:
        j = np.linspace(0, 30, 3001)
        density = stats.norm.pdf(j, 0, np.exp(log_scale))
        return integrate.trapezoid(j**2 * stats.norm.sf(j / 2) * density, j)

    def one(key: jax.Array) -> jax.Array:
        return js.tune_metropolis_proposal(
            key, d.Normal().log_prob, lambda q, x: d.Normal(x, jnp.exp(q)), 0.0, 0.0
        ).params

    best = optimize.minimize_scalar(lambda q: -squared_jump(q), (0, 1)).x
    assert_estimates(replicate(one, key, _FITS), best, within=0.03, bias=0.005)


@check("tune_filter_proposal")
def _tune_filter(key: jax.Array) -> None:
    """The default family holds the locally optimal proposal, which minimises inclusive KL."""
    given, points = (A, jnp.array(1.0), None, jnp.array(2.0)), np.array([0.7, 1.4, 2.1])

    def one(key: jax.Array) -> jax.Array:
        proposal = js.tune_filter_proposal(key, MODEL, A, YS).proposal
        return jax.vmap(proposal(*given).log_prob)(points)

    # By chance, the tuner's last trial rejects a few good proposals, and it returns the start.
    medians = np.median(np.reshape(replicate(one, key, 16 * 7), (16, 7, -1)), 1)
    assert_estimates(medians, _locally_optimal(*given).log_prob(points), within=0.02, bias=0.005)
