"""XLA's options on a CPU."""

from collections.abc import Callable
from typing import Any

import jax

from jaxsamp._device import tricks

# XLA stops at 256-bit vectors unless told. That of JAX 0.10.2 gets `arctan` wrong on wider ones,
# so a version is listed only once `tests/device/test_tricks.py` has passed with it here.
_SOUND_WITH_512_BITS = {(0, 12, 2)}


def outermost_jit(fn: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` outside any transformation, which is the only place where XLA takes options."""
    compiler = {}
    if tricks.uses("quick_compile"):  # LLVM's first level, whose code is as fast
        compiler["xla_backend_optimization_level"] = 1
    if tricks.uses("wide_vectors") and jax.__version_info__ in _SOUND_WITH_512_BITS:
        compiler["xla_cpu_prefer_vector_width"] = 512
    return jax.jit(lambda *args: fn(*args), compiler_options=compiler or None, **options)
