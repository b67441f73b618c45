"""Traced programs: what they close over, and reusing the code compiled for an equal one."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxsamp.core.trees import PyTree

# LLVM's first level compiles in half to two thirds of the time, and its code is as fast.
_CPU_OPTIONS = {"xla_backend_optimization_level": 1}
# XLA stops at 256-bit vectors unless told. That of JAX 0.10.2 gets `arctan` wrong on wider ones.
if jax.__version_info__ >= (0, 12, 2):
    _CPU_OPTIONS["xla_cpu_prefer_vector_width"] = 512

with jax.core.eval_context():
    _UNTRACED = core.get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether this call is inside `jit`, `vmap`, `grad` or any other transformation."""
    return core.get_opaque_trace_state() != _UNTRACED


class Program:
    """A function traced anew, with the arrays that it closes over made explicit.

    Two programs are equal when they compute the same function of `captured` and the arguments.
    """

    def __init__(self, fn: Callable[..., PyTree], *args: PyTree) -> None:
        # The lambda keeps JAX from recalling an earlier trace of `fn`.
        self.closed, self.output = jax.make_jaxpr(lambda *a: fn(*a), return_shape=True)(*args)
        self.captured = list(self.closed.consts)

    def __call__(self, captured: Sequence[Any], *args: PyTree) -> PyTree:
        flat = jax.core.eval_jaxpr(self.closed.jaxpr, captured, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.output), flat)

    def equations(self) -> Iterator[tuple[Any, int]]:
        """Every operation, with the number of loops around it."""
        return _equations(self.closed.jaxpr, 0)

    @functools.cached_property
    def _identity(self) -> Hashable:
        return _describe(self.closed.jaxpr), jax.tree.structure(self.output)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._identity == other._identity


def outermost_jit(
    fn: Callable[..., PyTree], on_cpu: bool, donate: int | tuple[()] = (), **options: Any
) -> Any:
    """`jax.jit` outside any transformation, which is the only place where XLA takes options."""
    compiler = _CPU_OPTIONS if on_cpu else None
    return jax.jit(lambda *a: fn(*a), donate_argnums=donate, compiler_options=compiler, **options)


@functools.lru_cache(maxsize=32)
def executable(
    program: Program, on_cpu: bool, donate: int | tuple[()] = ()
) -> Callable[..., PyTree]:
    """The compiled form of a program, shared with every equal one."""
    return outermost_jit(program, on_cpu, donate)


def _equations(jaxpr: Any, depth: int) -> Iterator[tuple[Any, int]]:
    for equation in jaxpr.eqns:
        yield equation, depth
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner, depth + (equation.primitive.name in ("scan", "while")))


_DESCRIPTIONS: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")


def _describe(jaxpr: Any) -> Hashable:
    """Everything that determines what a jaxpr evaluates to."""
    if jaxpr in _DESCRIPTIONS:
        return _DESCRIPTIONS[jaxpr]
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers = {var: number for number, var in enumerate(inputs)}

    def name(atom: Any) -> Hashable:
        return (atom.aval, _content(atom.val)) if isinstance(atom, core.Literal) else numbers[atom]

    lines: list[Hashable] = [tuple(var.aval for var in inputs)]
    for equation in jaxpr.eqns:
        options = equation.params
        if equation.primitive.name in _WITH_RULES:  # a transformation's rule is never evaluated
            options = {k: v for k, v in options.items() if k in ("call", "call_jaxpr")}
        settings = tuple((k, _setting(v)) for k, v in options.items())
        lines.append((equation.primitive, settings, *map(name, equation.invars)))
        numbers.update({var: len(numbers) + i for i, var in enumerate(equation.outvars)})
    # A frozenset remembers its hash, which a tuple works out again on every use.
    _DESCRIPTIONS[jaxpr] = frozenset([(*lines, *map(name, jaxpr.outvars))])
    return _DESCRIPTIONS[jaxpr]


def _setting(value: Any) -> Hashable:
    if isinstance(value, core.ClosedJaxpr):
        return _describe(value.jaxpr), *map(_content, value.consts)
    if isinstance(value, core.Jaxpr):
        return _describe(value)
    return tuple(map(_setting, value)) if isinstance(value, tuple | list) else value


def _content(value: Any) -> Hashable:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return np.asarray(value).tobytes()
