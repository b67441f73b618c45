"""What is drawn from. Anything with `sample` and `log_prob` will do; these are fast and exact.

`log_prob` gives one term for each independent component, and -inf outside the support. Invalid
parameters give NaN, or, where the draws are integers, -2e9 (-8.6e18 in 64 bits).
"""

from jaxsamp.distributions.base import Custom, Distribution
from jaxsamp.distributions.bernoulli import Bernoulli
from jaxsamp.distributions.categorical import Categorical
from jaxsamp.distributions.continuous import Cauchy, Exponential, Normal, Uniform
from jaxsamp.distributions.counts import Binomial, NegativeBinomial, Poisson
from jaxsamp.distributions.gamma import Beta, Gamma
from jaxsamp.distributions.lognormal import LogNormal
from jaxsamp.distributions.multivariate import MultivariateNormal
from jaxsamp.distributions.shares import Dirichlet, Multinomial
from jaxsamp.distributions.student import StudentT
from jaxsamp.distributions.truncated import TruncatedNormal

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Custom",
    "Dirichlet",
    "Distribution",
    "Exponential",
    "Gamma",
    "LogNormal",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "StudentT",
    "TruncatedNormal",
    "Uniform",
]
