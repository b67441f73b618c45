"""The user's custom derivatives, which a trace of their function does not show."""

import functools
import weakref
from collections.abc import Hashable
from typing import Any

import jax
from jax.extend import core

from jaxsamp._device.jaxprs import bind
from jaxsamp._jax.programs import OUR_FOLDER, Program, content, describe_aval
from jaxsamp.core.trees import is_float

_RULES = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "bwd"}
_DESCRIPTIONS: weakref.WeakKeyDictionary[Any, tuple[Hashable, ...]] = weakref.WeakKeyDictionary()


def describe_rules(program: Program) -> Hashable:
    """What the rules in a program compute now. JAX traces those under a `jit` only once."""
    return _describe(program.jaxpr)


def _describe(jaxpr: Any) -> tuple[Hashable, ...]:
    if jaxpr not in _DESCRIPTIONS:
        found: list[Hashable] = []
        for equation in jaxpr.eqns:
            rule = equation.params.get(_RULES.get(equation.primitive.name))
            if rule is not None and OUR_FOLDER not in rule.debug_info.func_src_info:
                found.append(_describe_rule(equation))
            for inner in core.jaxprs_in_params(equation.params):
                found += _describe(inner)
        _DESCRIPTIONS[jaxpr] = tuple(found)
    return _DESCRIPTIONS[jaxpr]


def _describe_rule(equation: Any) -> Hashable:
    avals = (describe_aval(x.aval) for x in equation.invars)
    try:
        program = Program(functools.partial(_pull_back, equation), *avals)
        return program.identity, *map(content, program.captured)
    except Exception as error:  # it matters only if a derivative is taken, which will raise it
        return repr(error)


def _pull_back(equation: Any, *arrays: jax.Array) -> list[jax.Array]:
    count = equation.params["num_consts"]

    def floats(*own: jax.Array) -> list[jax.Array]:
        return list(filter(is_float, bind(equation, [*arrays[:count], *own])))

    values, backward = jax.vjp(floats, *arrays[count:])
    return list(filter(is_float, backward(values)))
