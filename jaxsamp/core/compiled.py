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

from jaxsamp.core import devices
from jaxsamp.core.memory import require_room, size_of
from jaxsamp.core.programs import Program, executable, is_tracing, outermost_jit
from jaxsamp.core.slips import explained
from jaxsamp.core.trees import PyTree

F = TypeVar("F", bound=Callable[..., Any])

_TRACEABLE = (jax.Array, np.ndarray, np.generic, bool, int, float)
_AGES = itertools.count()


class _Owner:
    """Gives a function a new identity, and holds the code compiled from it."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.age = next(_AGES)
        self.programs: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with explained(self.fn.fn if isinstance(self.fn, _Watch) else self.fn, args):
            return self.fn(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.fn)


_LIBRARY = _Owner(lambda: None)  # holds the code of calls that involve no function of the user's


def hold(fn: Any, name: str) -> Partial:
    """A function as a pytree that owns compiled code. A `Partial`'s arguments stay traced."""
    if not callable(fn) or hasattr(fn, "log_prob"):
        raise TypeError(f"{name} must be a function, and got {type(fn).__name__}.")
    if isinstance(fn, Partial):
        return Partial(_Owner(fn.func), *fn.args, **fn.keywords)
    return Partial(_Owner(fn))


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

    def _is_unchanged(self) -> bool:
        now = list(map(id, _captured(self.fn, set())))
        return self.captured is not None and now == list(map(id, self.captured))

    def owner(self) -> _Owner:
        if not self._is_unchanged():
            self.captured, self.current = _captured(self.fn, set()), _Owner(self)
        return self.current

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        was_unchanged = self._is_unchanged()
        result = self.fn(*args, **kwargs)
        if was_unchanged:  # what the function rebinds itself, such as a counter, is no news
            self.captured = _captured(self.fn, set())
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
    tracing, on_cpu = is_tracing(), devices.on_cpu()

    def run(arrays: list[Any], *later: PyTree) -> PyTree:
        merged = [a if b is None else b for a, b in zip(arrays, others, strict=True)]
        result = fn(*jax.tree.unflatten(structure, merged), *later, **options)
        require_room(size_of(result))
        return result

    if all(other is None or isinstance(other, str) for other in others):
        # The newest owner is the likeliest to go first, and takes the code with it.
        programs = max(owners, key=lambda owner: owner.age).programs
        key = (fn, tracing, on_cpu, structure, others, *options.items())
        if key not in programs:
            programs[key] = jax.jit(run) if tracing else outermost_jit(run, on_cpu, donate=1)
        return functools.partial(programs[key], arrays)
    if tracing:
        return functools.partial(jax.jit(run), arrays)
    traced: list[Program] = []

    def call(*later: PyTree) -> PyTree:
        if not traced:
            traced.append(Program(run, arrays, *later))
        return executable(traced[0], on_cpu, donate=2)(traced[0].captured, arrays, *later)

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
