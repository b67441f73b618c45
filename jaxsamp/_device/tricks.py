"""Which tricks are in use. Only speed, and rounding, may depend on one."""

import contextlib
from collections.abc import Iterable

import jax

CPU = frozenset(
    {
        "batch_last",
        "cache_blocking",
        "compact_retries",
        "flat_short_noise",
        "inline_threefry",
        "materialize",
        "matmul_prefix_sum",
        "polynomial_sine",
        "quick_compile",
        "skip_idle_work",
        "vector_first",
        "wide_vectors",
    }
)
ACCELERATOR = frozenset(
    {
        "compact_retries",
        "flat_gather",
        "fused_noise",
        "lean_residuals",
        "masked_turns",
        "online_logsumexp",
        "unroll",
        "unroll_short_axes",
        "windowed_prefix_sum",
    }
)

# JAX keeps this in the key of every cache, so nothing traced with other tricks is used again.
_chosen = jax.make_user_context(None)


def on_cpu() -> bool:
    """Whether work goes to a CPU by default."""
    device = jax.config.jax_default_device or jax.default_backend()  # type: ignore[attr-defined]
    return getattr(device, "platform", device) == "cpu"


def in_use() -> frozenset[str]:
    """The tricks of the default device, unless `only` has chosen others."""
    if _chosen.value is not None:
        return _chosen.value
    return CPU if on_cpu() else ACCELERATOR


def uses(name: str) -> bool:
    """Whether a trick is in use."""
    return name in in_use()


def only(names: Iterable[str]) -> contextlib.AbstractContextManager[None]:
    """A context in which exactly these tricks are in use, for tests and benchmarks."""
    chosen = frozenset(names)
    if unknown := chosen - CPU - ACCELERATOR:
        raise ValueError(f"Unknown tricks {sorted(unknown)}: see {sorted(CPU | ACCELERATOR)}.")
    return _chosen(chosen)
