"""Differentiable sampling on JAX."""

from jaxsamp import distributions, plot
from jaxsamp._jax.batching import map_runs
from jaxsamp.bayes.particle_gibbs import path_update
from jaxsamp.bayes.pmmh import pmmh
from jaxsamp.bayes.sampler import Evidence
from jaxsamp.bayes.squared import SequentialEvidence, smc_squared
from jaxsamp.bayes.tempered import tempered_smc
from jaxsamp.core.constraints import (
    Constraint,
    fixed,
    interval,
    ordered,
    positive,
    positive_definite,
    simplex,
)
from jaxsamp.core.series import SeriesResult
from jaxsamp.core.status import Result, SamplingError, Status, check
from jaxsamp.core.storage import load, save
from jaxsamp.direct.bound import find_log_bound
from jaxsamp.direct.importance import importance_sample
from jaxsamp.direct.inverse import inverse_transform, quantile_from_cdf
from jaxsamp.direct.rejection import RejectionResult, rejection_sample
from jaxsamp.direct.tabulated import quantile_from_log_density
from jaxsamp.distributions import Distribution
from jaxsamp.filtering.filter import particle_filter
from jaxsamp.filtering.likelihood import LogLikelihood, log_likelihood
from jaxsamp.filtering.marginal import marginalize
from jaxsamp.filtering.model import Simulation, StateSpaceModel, simulate
from jaxsamp.filtering.panel import Panel
from jaxsamp.filtering.prediction import Forecast, Predictions, forecast, one_step_ahead
from jaxsamp.filtering.run import FilterResult, FilterState
from jaxsamp.filtering.smoothing import SmoothResult, smooth
from jaxsamp.learn.augmentation import AugmentedChains, data_augmentation
from jaxsamp.learn.em import EMFit, monte_carlo_em, stochastic_em
from jaxsamp.learn.filter_fit import FilterFit
from jaxsamp.learn.iterated import iterated_filtering
from jaxsamp.learn.likelihood import LikelihoodFit, maximize_likelihood
from jaxsamp.learn.loop import Fit, Trace
from jaxsamp.learn.profile import Curve, Profile, profile_likelihood
from jaxsamp.learn.tune_filter import tune_filter_proposal
from jaxsamp.learn.tune_importance import tune_importance_proposal
from jaxsamp.learn.tune_metropolis import tune_metropolis_proposal
from jaxsamp.learn.tuning import Tuned
from jaxsamp.mcmc.chains import run_chains
from jaxsamp.mcmc.diagnostics import Summary
from jaxsamp.mcmc.gibbs import Update, gibbs, mcmc_update
from jaxsamp.mcmc.hastings import metropolis_hastings
from jaxsamp.mcmc.kernel import Kernel
from jaxsamp.mcmc.metropolis import metropolis
from jaxsamp.mcmc.nuts import nuts
from jaxsamp.mcmc.result import Chains, ChainsState
from jaxsamp.mcmc.slice import slice_sampler
from jaxsamp.weights.sample import Estimate, WeightedSample

__all__ = [
    "AugmentedChains",
    "Chains",
    "ChainsState",
    "Constraint",
    "Curve",
    "Distribution",
    "EMFit",
    "Estimate",
    "Evidence",
    "FilterFit",
    "FilterResult",
    "FilterState",
    "Fit",
    "Forecast",
    "Kernel",
    "LikelihoodFit",
    "LogLikelihood",
    "Panel",
    "Predictions",
    "Profile",
    "RejectionResult",
    "Result",
    "SamplingError",
    "SequentialEvidence",
    "SeriesResult",
    "Simulation",
    "SmoothResult",
    "StateSpaceModel",
    "Status",
    "Summary",
    "Trace",
    "Tuned",
    "Update",
    "WeightedSample",
    "check",
    "data_augmentation",
    "distributions",
    "find_log_bound",
    "fixed",
    "forecast",
    "gibbs",
    "importance_sample",
    "interval",
    "inverse_transform",
    "iterated_filtering",
    "load",
    "log_likelihood",
    "map_runs",
    "marginalize",
    "maximize_likelihood",
    "mcmc_update",
    "metropolis",
    "metropolis_hastings",
    "monte_carlo_em",
    "nuts",
    "one_step_ahead",
    "ordered",
    "particle_filter",
    "path_update",
    "plot",
    "pmmh",
    "positive",
    "positive_definite",
    "profile_likelihood",
    "quantile_from_cdf",
    "quantile_from_log_density",
    "rejection_sample",
    "run_chains",
    "save",
    "simplex",
    "simulate",
    "slice_sampler",
    "smc_squared",
    "smooth",
    "stochastic_em",
    "tempered_smc",
    "tune_filter_proposal",
    "tune_importance_proposal",
    "tune_metropolis_proposal",
]
