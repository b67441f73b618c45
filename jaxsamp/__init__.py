"""Differentiable sampling on JAX."""

from jaxsamp import distributions
from jaxsamp.core.batching import map_runs
from jaxsamp.core.constraints import fixed, interval, positive
from jaxsamp.core.status import SamplingError, Status, check
from jaxsamp.filtering.filter import particle_filter
from jaxsamp.filtering.model import StateSpaceModel, simulate
from jaxsamp.weights.sample import Estimate, WeightedSample
