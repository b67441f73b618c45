"""Tracing past JAX's memory of the functions handed to `lax.scan` and its like."""

from collections.abc import Callable
from typing import Any

from jax._src import ad_checkpoint
from jax._src.interpreters import partial_eval
from jax.extend import core

from jaxsamp._jax.programs import WITH_RULES, Program
from jaxsamp.core.trees import PyTree

# JAX has no public way to forget one trace. A version that moves these leaves such functions as
# they were first traced, and fails `tests/plumbing/test_compiled.py`.
_CACHES: list[Any] = [
    cache
    for module, name in ((partial_eval, "trace_to_jaxpr"), (ad_checkpoint, "_trace_to_jaxpr"))
    if hasattr(cache := getattr(module, name, None), "evict_weakref")
]


def trace_afresh(fn: Callable[..., PyTree], *args: PyTree) -> tuple[Program, bool]:
    """The program as it is now, and whether JAX may have remembered part of it until now.

    What is under a `jax.jit` stays as JAX traced it.
    """
    program, forgotten = Program(fn, *args), set[str]()
    while (bodies := _bodies(program) - forgotten) and _forget(bodies):
        program, forgotten = Program(fn, *args), forgotten | bodies
    return program, bool(forgotten)


def _bodies(program: Program) -> set[str]:
    """Where the source of each loop's body and each branch is."""
    return {
        inner.debug_info.func_src_info
        for equation, _ in program.equations(skip="jit")
        if equation.primitive.name not in WITH_RULES
        for inner in core.jaxprs_in_params(equation.params)
    }


def _forget(sources: set[str]) -> bool:
    """Drop the traces of the functions with these sources, and say whether there were any."""
    found = [
        (cache, fn)
        for cache in _CACHES
        for reference, _, arguments, _ in cache.cache_keys()
        if any(getattr(x, "func_src_info", None) in sources for x in arguments)
        and (fn := reference()) is not None
    ]
    for cache, fn in found:
        cache.evict_weakref(fn)
    return bool(found)
