"""Data augmentation (Tanner and Wong, 1987): the Gibbs sampler of parameters and imputations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.random import Key, as_key, fork
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.arrays import as_arrays
from jaxsamp.core.trees import PyTree
from jaxsamp.distributions import tree
from jaxsamp.mcmc.chains import run_chains
from jaxsamp.mcmc.gibbs import ExactUpdate, Gibbs
from jaxsamp.mcmc.result import Chains, ChainsState
from jaxsamp.weights.logspace import normalize


class AugmentedChains(Chains):
    """Chains whose samples are `{"params": ..., "latent": ...}`."""

    posterior: Callable[[PyTree], PyTree]

    def log_density(self, params: PyTree) -> jax.Array:
        """The log posterior density at one value: the mean of p(params | Z, X) over imputations."""
        if not (isinstance(self.samples, dict) and "latent" in self.samples):
            raise ValueError('The density needs the imputations: `record` has to keep "latent".')
        return _log_density(self.posterior, self.samples["latent"], as_arrays(params, "params"))

    def density(self, params: PyTree) -> jax.Array:
        """The exponential of `log_density`."""
        return jnp.exp(self.log_density(params))


def data_augmentation(
    key: Key,
    impute: Callable[[PyTree], PyTree],
    posterior: Callable[[PyTree], PyTree],
    params: PyTree,
    *,
    num_samples: int,
    **options: Any,
) -> AugmentedChains:
    """Impute the latent variables and draw the parameters, in turn (Tanner and Wong, 1987).

    Args:
        key: a random key.
        impute: `params -> distribution` of the latent variables, given the data.
        posterior: `latent -> distribution` of the parameters, given the data.
        params: where to start, or an earlier result's `final`.
        num_samples: the draws to keep from each chain.
        **options: the other options of `run_chains`.
    """
    first_key, key = fork(as_key(key), 2)
    impute, posterior = as_function(impute, "impute"), as_function(posterior, "posterior")
    updates = ExactUpdate(Partial(_of_params, impute)), ExactUpdate(Partial(_of_latent, posterior))
    initial = params
    if not isinstance(params, ChainsState):
        params = as_arrays(params, "params")
        initial = {"params": params, "latent": _impute(first_key, impute, params)}
    kernel = Gibbs(updates, ("latent", "params"))
    chains = run_chains(key, kernel, initial, num_samples=num_samples, **options)
    return AugmentedChains(**vars(chains), posterior=posterior)


def _of_params(impute: Callable[[PyTree], PyTree], position: dict[str, PyTree]) -> PyTree:
    return impute(position["params"])


def _of_latent(posterior: Callable[[PyTree], PyTree], position: dict[str, PyTree]) -> PyTree:
    return posterior(position["latent"])


@compiled
def _impute(key: Key, impute: Callable[[PyTree], PyTree], params: PyTree) -> PyTree:
    return tree.sample(key, impute(params))


@compiled
def _log_density(
    posterior: Callable[[PyTree], PyTree], latent: PyTree, params: PyTree
) -> jax.Array:
    draws = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), latent)
    terms = jax.vmap(lambda z: tree.log_prob(posterior(z), params, "params"))(draws)
    return jnp.where(jnp.isnan(terms).any(), jnp.nan, normalize(terms).log_mean)
