"""Plain words for the usual mistakes inside a user's function."""

import contextlib
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import jax

from jaxsamp.core.trees import shapes

_ONE = "Write it for one particle or one chain, with no batch axis: the library adds that."
_HINTS = {
    "positional argument": "It must take exactly these arguments.",
    "string indexing": "A DataFrame or a Series becomes one array: pass dict(frame) to keep names.",
    "nonetype": "In a model, u is None unless you pass `inputs`.",
    "keyerror": "Check the spelling of the name, and the order of the arguments.",
    "key<": "Custom takes the sampler first: give a density as Custom(log_prob=...).",
    "incompatible shapes": _ONE,
    "too many indices": _ONE,
}


def require_arguments(fn: Any, name: str, arguments: str) -> None:
    """Raise if a plain function cannot take these arguments."""
    try:
        if isinstance(fn, FunctionType):
            inspect.signature(fn, follow_wrapped=False).bind(*arguments.split(", "))
    except TypeError:
        raise TypeError(
            f"{name} must take ({arguments}), and takes {inspect.signature(fn)}."
        ) from None


@contextlib.contextmanager
def with_hints(fn: Any, args: tuple[Any, ...]) -> Iterator[None]:
    """Say which function raised, and what to do, where the error is a familiar one."""
    code = getattr(fn, "__code__", None)
    where = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
    name = f"The function {getattr(fn, '__name__', type(fn).__name__)}{where}"
    try:
        yield
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            f"{name} gave a JAX value to NumPy or SciPy. Use jax.numpy and jax.scipy in it, "
            "and jnp.asarray on any table that it indexes."
        ) from error
    except jax.errors.ConcretizationTypeError as error:
        raise TypeError(
            f"{name} used a JAX value as a Python number. Use jnp.where in place of `if`, "
            "and jax.numpy in place of math."
        ) from error
    except (TypeError, KeyError, IndexError, ValueError) as error:
        hints = [hint for sign, hint in _HINTS.items() if sign in repr(error).lower()]
        if hints and not hasattr(error, "__notes__"):
            error.add_note(f"{name} was given shapes {shapes(args)}. {hints[0]}")
        raise
