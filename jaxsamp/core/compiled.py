"""Plain calls that run compiled, and are never stale.

Compiled code is stored on the object that the user holds (a model, a kernel, a `jax.jit` function
or a `Partial`). A bare function is traced on every call, so it sees what it captures now; it is
compiled only when the traced program is new.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.tree_util import Partial

from jaxsamp.core.arrays import PyTree, shapes
from jaxsamp.core.memory import require_room, size_of
from jaxsamp.core.programs import Program, executable, is_tracing, outermost_jit

F = TypeVar("F", bound=Callable[..., Any])

_TRACEABLE = (jax.Array, np.ndarray, np.generic, bool, int, float)
_HINTS = {
    "positional argument": "It must take exactly these arguments.",
    "string indexing": "A DataFrame or a Series becomes one array: pass dict(frame) to keep names.",
    "NoneType": "In a model, u is None unless you pass `inputs`.",
    "KeyError": "Check the spelling of the name.",
}
_AGES = itertools.count()


class _Owner:
    """Gives a function a new identity, and holds the code compiled from it."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.age = next(_AGES)
        self.programs: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.fn(*args, **kwargs)
        except jax.errors.TracerArrayConversionError as error:
            raise TypeError(
                f"{self!r} gave a JAX value to NumPy or SciPy. Use jax.numpy and jax.scipy in it, "
                "and jnp.asarray on any table that it indexes."
            ) from error
        except jax.errors.ConcretizationTypeError as error:
            raise TypeError(
                f"{self!r} used a JAX value as a Python number. Use jnp.where in place of `if`, "
                "and jax.numpy in place of math."
            ) from error
        except (TypeError, KeyError) as error:
            hints = [hint for sign, hint in _HINTS.items() if sign in repr(error)]
            if hints and not hasattr(error, "__notes__"):
                error.add_note(f"{self!r} was given shapes {shapes(args)}. {hints[0]}")
            raise

    def __repr__(self) -> str:
        return _name_of(self.fn)


_LIBRARY = _Owner(lambda: None)  # holds the code of calls that involve no function of the user's


def _name_of(fn: Any) -> str:
    while isinstance(fn, _Owner | _Watch):
        fn = fn.fn
    code = getattr(fn, "__code__", None)
    where = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
    return f"The function {getattr(fn, '__name__', type(fn).__name__)}{where}"


def hold(fn: Any, name: str) -> Partial:
    """A function as a pytree that owns compiled code. A `Partial`'s arguments stay traced."""
    if not callable(fn) or hasattr(fn, "log_prob"):
        raise TypeError(f"{name} must be a function, and got {type(fn).__name__}.")
    if isinstance(fn, Partial):
        return Partial(_Owner(fn.func), *fn.args, **fn.keywords)
    return Partial(_Owner(fn))


def require_arguments(fn: Any, name: str, arguments: str) -> None:
    """Raise if a plain function cannot take these arguments."""
    try:
        if isinstance(fn, FunctionType):
            inspect.signature(fn, follow_wrapped=False).bind(*arguments.split(", "))
    except TypeError:
        raise TypeError(
            f"{name} must take ({arguments}), and takes {inspect.signature(fn)}."
        ) from None


def lasting(fn: Any, name: str) -> Partial:
    """`hold`, except that a `Partial` or a `jax.jit` function keeps the code that it has."""
    return recall(fn) if isinstance(fn, Partial | jax.stages.Wrapped) else hold(fn, name)


def recall(fn: Callable[..., Any]) -> Partial:
    """`hold` for a function that cannot carry its owner, which is looked up in its place."""
    func, args, keywords = (
        (fn.func, fn.args, fn.keywords) if isinstance(fn, Partial) else (fn, (), {})
    )
    return Partial(func if isinstance(func, _Owner) else _watch(func).owner(), *args, **keywords)


class _Watch:
    """Gives a function a new owner whenever a variable that it captures has been rebound."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.captured: list[Any] | None = None

    def owner(self) -> _Owner:
        now = _captured(self.fn, set())
        if self.captured is None or list(map(id, now)) != list(map(id, self.captured)):
            self.captured, self.current = now, _Owner(self)
        return self.current

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.fn(*args, **kwargs)
        self.captured = _captured(self.fn, set())  # the function may rebind a variable itself
        return result


_watch = functools.lru_cache(maxsize=64)(_Watch)


def _captured(fn: Any, seen: set[Any]) -> list[Any]:
    """The variables, attributes and dict entries that a function names, or that its helpers do."""
    code = getattr(fn, "__func__", fn)
    if not isinstance(code, FunctionType) or code in seen:
        return []
    seen.add(code)
    names = _names(code.__code__)
    values = [getattr(fn, "__self__", None), *inspect.getclosurevars(code).nonlocals.values()]
    values += [code.__globals__[name] for name in names if name in code.__globals__]
    tables = [
        value if isinstance(value, dict) else getattr(value, "__dict__", {}) for value in values
    ]
    values += [table[name] for table in tables for name in names if name in table]
    helpers = [value for value in values if getattr(value, "__module__", None) == code.__module__]
    return values + [value for helper in helpers for value in _captured(helper, seen)]


def _names(code: Any) -> list[str]:
    inner = [name for part in code.co_consts if inspect.iscode(part) for name in _names(part)]
    return [*code.co_names, *(part for part in code.co_consts if isinstance(part, str)), *inner]


def compiled(fn: F) -> F:
    """Compile `fn`, whose arguments are pytrees that may hold functions, and static keywords."""
    return cast(F, functools.wraps(fn)(lambda *args, **options: stage(fn, *args, **options)()))


def stage(
    fn: Callable[..., PyTree], /, *args: PyTree, **options: Hashable
) -> Callable[..., PyTree]:
    """Bind the first arguments of `fn`, to call it compiled many times on arrays of one shape.

    The first of the later arguments is a buffer: it is updated in place, and cannot be used again.
    """
    owners = [_LIBRARY]
    leaves, structure = jax.tree.flatten(_adopt(args, owners))
    arrays = [leaf if isinstance(leaf, _TRACEABLE) else None for leaf in leaves]
    others = tuple(None if isinstance(leaf, _TRACEABLE) else leaf for leaf in leaves)
    tracing = is_tracing()

    def run(arrays: list[Any], *later: PyTree) -> PyTree:
        merged = [a if b is None else b for a, b in zip(arrays, others, strict=True)]
        result = fn(*jax.tree.unflatten(structure, merged), *later, **options)
        require_room(size_of(result))
        return result

    if all(other is None or isinstance(other, str) for other in others):
        # The newest owner is the likeliest to go first, and takes the code with it.
        programs = max(owners, key=lambda owner: owner.age).programs
        key = (fn, tracing, structure, others, *options.items())
        if key not in programs:
            programs[key] = jax.jit(run) if tracing else outermost_jit(run, donate=1)
        return functools.partial(programs[key], arrays)
    if tracing:
        return functools.partial(jax.jit(run), arrays)
    traced: list[Program] = []

    def call(*later: PyTree) -> PyTree:
        if not traced:
            traced.append(Program(run, arrays, *later))
        return executable(traced[0], donate=2)(traced[0].captured, arrays, *later)

    return call


def _adopt(tree: PyTree, owners: list[_Owner]) -> PyTree:
    """Give every `Partial` and `jax.jit` function in a pytree its owner, and list the owners."""

    def adopt(node: Any) -> Any:
        if not isinstance(node, Partial | jax.stages.Wrapped):
            return node
        held = recall(node)
        owners.append(held.func)  # type: ignore[arg-type]
        if not (held.args or held.keywords):
            return held
        args, keywords = _adopt((held.args, held.keywords), owners)
        return Partial(held.func, *args, **keywords)

    return jax.tree.map(adopt, tree, is_leaf=lambda node: isinstance(node, Partial))
