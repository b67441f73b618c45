"""Traced programs: what they close over, and whether two are the same."""

import functools
import os
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxsamp.core.trees import PyTree, is_key

with jax.core.eval_context():
    _UNTRACED = core.get_opaque_trace_state()

WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")
# Operations that only move elements, and which of their operands say where to.
MOVES = {
    **dict.fromkeys(("reshape", "squeeze", "broadcast_in_dim", "transpose", "rev"), slice(0)),
    **dict.fromkeys(("slice", "split", "unstack", "concatenate", "stack", "tile", "pad"), slice(0)),
    "select_n": slice(1),
    "gather": slice(1, 2),
    "scatter": slice(1, 2),
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
}
# Where an operation's source may be. Without the separator, the first would begin the second.
JAX_FOLDER = f"{Path(jax.__file__).parent}{os.sep}"
OUR_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"


def is_tracing() -> bool:
    """Whether this call is inside `jit`, `vmap`, `grad` or any other transformation."""
    return core.get_opaque_trace_state() != _UNTRACED


@jax.tree_util.register_static
class _Token:
    """Equal only to itself."""


@jax.jit
def _new_token() -> _Token:
    return _Token()


def configuration() -> Hashable:
    """A value that changes with any setting for which `jax.jit` would trace again."""
    return _new_token.trace().out_tree


class Program:
    """A function traced anew, with the arrays that it closes over made explicit.

    Two programs are equal when they compute the same function of `captured` and the arguments.
    """

    def __init__(self, fn: Callable[..., PyTree], *args: PyTree) -> None:
        # The lambda keeps JAX from using an earlier trace of `fn`.
        closed, self.output = jax.make_jaxpr(lambda *a: fn(*a), return_shape=True)(*args)
        self.jaxpr, self.captured = closed.jaxpr, list(closed.consts)

    def __call__(self, captured: Sequence[Any], *args: PyTree) -> PyTree:
        return self.arrange(jax.core.eval_jaxpr(self.jaxpr, captured, *jax.tree.leaves(args)))

    def take_captured(self) -> list[Any]:
        """Remove the captured arrays, so that a cache of programs keeps no data alive."""
        captured, self.captured = self.captured, []
        # In newer JAX the jaxpr holds them too.
        self.jaxpr = core.ClosedJaxpr(self.jaxpr, [None] * len(captured)).jaxpr
        return captured

    def arrange(self, outputs: Sequence[Any]) -> PyTree:
        """A list of the jaxpr's outputs as the function's result."""
        return jax.tree.unflatten(jax.tree.structure(self.output), outputs)

    def equations(self, skip: str = "") -> Iterator[tuple[Any, int]]:
        """Every operation with the number of loops around it, but for those named `skip`."""
        return _equations(self.jaxpr, 0, skip)

    @functools.cached_property
    def identity(self) -> Hashable:
        """What equal programs share."""
        return _describe(self.jaxpr), jax.tree.structure(self.output)

    def __hash__(self) -> int:
        return hash(self.identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.identity == other.identity


def describe_aval(aval: Any) -> jax.ShapeDtypeStruct:
    """An abstract value as an argument of `Program`."""
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _equations(jaxpr: Any, depth: int, skip: str) -> Iterator[tuple[Any, int]]:
    for equation in jaxpr.eqns:
        if (name := equation.primitive.name) != skip:
            yield equation, depth
            for inner in core.jaxprs_in_params(equation.params):
                yield from _equations(inner, depth + (name in ("scan", "while")), skip)


_DESCRIPTIONS: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()


def _describe(jaxpr: Any) -> Hashable:
    """Everything that determines what a jaxpr evaluates to."""
    if jaxpr in _DESCRIPTIONS:
        return _DESCRIPTIONS[jaxpr]
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers = {var: number for number, var in enumerate(inputs)}

    def name(atom: Any) -> Hashable:
        return (atom.aval, content(atom.val)) if isinstance(atom, core.Literal) else numbers[atom]

    lines: list[Hashable] = [tuple(var.aval for var in inputs)]
    for equation in jaxpr.eqns:
        options = equation.params
        if equation.primitive.name in WITH_RULES:  # a transformation's rule is never evaluated
            options = {k: v for k, v in options.items() if k in ("call", "call_jaxpr")}
        settings = tuple((k, _setting(v)) for k, v in options.items())
        lines.append((equation.primitive, equation.ctx, settings, *map(name, equation.invars)))
        numbers.update({var: len(numbers) + i for i, var in enumerate(equation.outvars)})
    # A frozenset remembers its hash, which a tuple works out again on every use.
    _DESCRIPTIONS[jaxpr] = frozenset([(*lines, *map(name, jaxpr.outvars))])
    return _DESCRIPTIONS[jaxpr]


def _setting(value: Any) -> Hashable:
    if isinstance(value, core.ClosedJaxpr):
        return _describe(value.jaxpr), *map(content, value.consts)
    if isinstance(value, core.Jaxpr):
        return _describe(value)
    # A host callback that captures nothing is the same each time that its source is run.
    fn = getattr(value, "callback_func", None)
    if isinstance(fn, FunctionType) and not (
        fn.__closure__ or fn.__defaults__ or fn.__kwdefaults__
    ):
        return fn.__code__, id(fn.__globals__), getattr(value, "in_tree", None)
    return tuple(map(_setting, value)) if isinstance(value, tuple | list) else value


def content(value: Any) -> bytes:
    """The bytes of an array of numbers or of keys."""
    if isinstance(value, jax.Array) and is_key(value):
        with jax.core.eval_context():
            value = jax.random.key_data(value)
    return np.asarray(value).tobytes()
