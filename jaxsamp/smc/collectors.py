"""Collectors that need nothing but the step in hand."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxsamp.core.trees import PyTree
from jaxsamp.smc.engine import Cloud, Collector, Step


@dataclasses.dataclass(frozen=True)
class EachStep(Collector):
    """Keeps a function of each step."""

    fn: Callable[[Step], PyTree]

    def update(self, carry: None, step: Step) -> tuple[None, PyTree]:
        return None, self.fn(step)


@dataclasses.dataclass(frozen=True)
class Sum(Collector):
    """Carries the sum of a function of each step."""

    fn: Callable[[Step], PyTree]
    zeros: PyTree

    def start(self, cloud: Cloud) -> PyTree:
        return self.zeros

    def update(self, carry: PyTree, step: Step) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, carry, self.fn(step)), None


ESS = EachStep(lambda step: step.new.weights.ess)
