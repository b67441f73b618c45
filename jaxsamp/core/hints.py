"""Plain words for the usual mistakes inside a user's function."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import jax

from jaxsamp.core.trees import shapes

_ONE = "Write it for one particle or one chain, with no batch axis: the library adds that."
_EXTRA_AXIS = (
    "Do the data have an extra axis? Their first axis is time, and a batch of series goes through "
    "map_runs. Or does the function expect one?"
)
_NONE = re.compile(r"nonetype|none is not")
_HINTS = {
    "positional argument": "It must take exactly these arguments.",
    "nonetype": "Something is None: look at the arguments, and for a missing return.",
    "string indexing": "A DataFrame or a Series becomes one array: pass dict(frame) to keep names.",
    "keyerror": "Check the spelling of the name, and the order of the arguments.",
    "key<": "Custom takes the sampler first: give a density as Custom(log_prob=...).",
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
    except (TypeError, KeyError, IndexError, ValueError, AttributeError) as error:
        said = repr(error).lower()
        if "the function" in said:  # one that this called has explained it
            raise
        if _NONE.search(said) and len(args) > 2 and args[2] is None:
            raise TypeError(
                f"{name} seems to use u, which is None since this call has no covariates: pass "
                f"`inputs`, with a row for each step. It raised: {error}"
            ) from error
        given = f"{name} was given shapes {shapes(args)}."
        if "incompatible shapes" in said:
            raise type(error)(f"{given} {_EXTRA_AXIS} {_ONE} It raised: {error}") from error
        hints = [hint for sign, hint in _HINTS.items() if sign in said]
        if hints and not hasattr(error, "__notes__"):
            error.add_note(f"{given} {hints[0]}")
        raise
