"""What reverse mode keeps of a step. On an accelerator, each stored array costs a kernel."""

from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxsamp._device import tricks

_NAME = "jaxsamp.kept"


def kept(array: jax.Array) -> jax.Array:
    """The same array, marked as dearer to work out again than to store."""
    return checkpoint_name(array, _NAME) if tricks.uses("lean_residuals") else array


def lean(step: Callable[..., Any]) -> Callable[..., Any]:
    """The same step, whose gradient works all but what is `kept` out again from its arguments."""
    if not tricks.uses("lean_residuals"):
        return step
    policy = jax.checkpoint_policies.save_only_these_names(_NAME)
    return jax.checkpoint(step, prevent_cse=False, policy=policy)
