"""The user's own functions: how the library calls them, and how to tell that they have changed.

While a program is traced, a `Tape` notes each call of user code, with the shapes of its arguments.
Tracing those calls alone is quick, and gives a `Fingerprint`, which changes if the program does.
"""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from jaxsamp._jax.programs import describe_aval
from jaxsamp._jax.retracing import trace_afresh
from jaxsamp._jax.rules import describe_rules
from jaxsamp._jax.settings import user_settings
from jaxsamp.core.hints import with_hints
from jaxsamp.core.struct import Struct
from jaxsamp.core.trees import PyTree

ARRAYS = (jax.Array, np.ndarray, np.generic, bool, int, float)

_tape: contextvars.ContextVar["Tape | None"] = contextvars.ContextVar("tape", default=None)


class _UserFunction:
    """A function whose calls go on the tape, and whose usual mistakes are explained."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with with_hints(self.fn, args):
            return call_user(_apply, self.fn, args, kwargs)

    def __repr__(self) -> str:
        return repr(self.fn)


def _apply(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def as_function(fn: Any, name: str) -> Partial:
    """A user's function as a pytree. A `Partial`'s arguments stay traced."""
    if not callable(fn) or hasattr(fn, "log_prob"):
        raise TypeError(f"{name} must be a function, and got {type(fn).__name__}.")
    if not isinstance(fn, Partial):
        return Partial(_UserFunction(fn))
    return fn if _is_held(fn) else Partial(_UserFunction(fn.func), *fn.args, **fn.keywords)


def as_optional_function(fn: Any, name: str) -> Partial | None:
    """`as_function`, or None."""
    return None if fn is None else as_function(fn, name)


def call_user(fn: Callable[..., Any], *args: PyTree) -> Any:
    """`fn(*args)`, where `fn` captures nothing, and runs code of the user's that is in `args`."""
    # Playing this call again will also make those that it makes.
    with recording(None), user_settings():
        result = fn(*args)
    if (tape := _tape.get()) is not None:
        tape.note(fn, args, result)
    return result


@contextlib.contextmanager
def recording(tape: "Tape | None") -> Iterator[None]:
    """A context in which calls of user code go on this tape."""
    token = _tape.set(tape)
    try:
        yield
    finally:
        _tape.reset(token)


def current_tape() -> "Tape | None":
    """The tape that is recording, if the library is being traced and user code is not."""
    return _tape.get()


class Skeleton(NamedTuple):
    """The structure of a pytree in which user functions are leaves."""

    structure: Any
    functions: tuple["Skeleton | None", ...]
    """For each leaf of `structure` that is a user function, the skeleton of its bound arguments."""
    classes: frozenset[type]
    """The kinds of node from outside the library, whose methods may be user code."""

    def fill(self, leaves: Iterator[Any]) -> PyTree:
        """The pytree with these leaves."""

        def node(bound: Skeleton | None) -> Any:
            if bound is None:
                return next(leaves)
            fn, (args, keywords) = next(leaves), bound.fill(leaves)
            return Partial(_UserFunction(fn), *args, **keywords)

        return self.structure.unflatten(map(node, self.functions))

    @property
    def has_subclass(self) -> bool:
        """Whether a class of ours has been extended, so that any method may be user code."""
        return any(issubclass(cls, Struct) for cls in self.classes)


_NO_ARGUMENTS = Skeleton(jax.tree.structure(((), {})), (), frozenset())


def take_apart(tree: PyTree) -> tuple[list[Any], Skeleton]:
    """The leaves of a pytree, among which are its user functions, and its skeleton."""
    kinds: set[type] = set()

    def is_function(node: Any) -> bool:
        if _is_held(node):
            return True
        kinds.add(type(node))
        return False

    nodes, structure = jax.tree.flatten(tree, is_function)
    leaves, functions = [], list[Skeleton | None]()
    for node in nodes:
        if not _is_held(node):
            kinds.discard(type(node))
            leaves.append(node)
            functions.append(None)
            continue
        bound = node.args, node.keywords
        inner, skeleton = take_apart(bound) if any(bound) else ([], _NO_ARGUMENTS)
        kinds |= skeleton.classes
        leaves += [node.func.fn, *inner]
        functions.append(skeleton)
    return leaves, Skeleton(structure, tuple(functions), frozenset(filter(_is_foreign, kinds)))


def _is_held(node: Any) -> bool:
    return isinstance(node, Partial) and isinstance(node.func, _UserFunction)


def _is_foreign(cls: type) -> bool:
    return cls.__module__.partition(".")[0] not in ("builtins", "jaxsamp")


def is_opaque(leaf: Any) -> bool:
    """Whether a leaf is an object, such as a function, that only its calls can describe."""
    return not isinstance(leaf, (*ARRAYS, str))


class Fingerprint(NamedTuple):
    """What user code does now, on the calls of a tape."""

    code: Hashable
    captured: list[Any]
    was_remembered: bool
    """Whether JAX may have held an older trace of part of it."""


class Tape:
    """The calls of user code that tracing a program made.

    A call's arguments are noted as shapes, constants, and the numbers of opaque objects. Those are
    the program's own arguments, and then whatever earlier calls returned, such as a `Custom`'s
    functions. Any other object makes the tape incomplete, so that the whole program is traced.
    """

    def __init__(self, objects: list[Any], is_complete: bool) -> None:
        self.calls: dict[tuple[Any, Skeleton, tuple[Any, ...]], int] = {}
        self.is_complete, self.count = is_complete, len(objects)
        # Holding an object keeps its id from being used again.
        self.known = {id(x): (number, x) for number, x in enumerate(objects)}
        self.inner: dict[Hashable, Any] = {}
        """The library's own compiled functions that this trace has called."""

    def note(self, fn: Callable[..., Any], args: PyTree, result: PyTree) -> None:
        """Add a call, unless an equal one is on the tape."""
        (given, skeleton), (returned, outcome) = take_apart(args), take_apart(result)
        objects = list(filter(is_opaque, returned))
        call = fn, skeleton, tuple(map(self._describe, given))
        if call not in self.calls:
            self.calls[call], self.count = self.count, self.count + len(objects)
        self.known |= {id(x): (n, x) for n, x in enumerate(objects, self.calls[call])}
        self.is_complete &= not outcome.has_subclass

    def _describe(self, leaf: Any) -> tuple[str, Any]:
        if isinstance(leaf, jax.Array | np.ndarray):
            return "array", jax.typeof(leaf)
        if not is_opaque(leaf):
            return "constant", leaf
        self.is_complete &= id(leaf) in self.known
        return "object", self.known.get(id(leaf), (-1,))[0]

    def close(self) -> None:
        """Let go of everything but the calls."""
        self.known, self.inner = {}, {}

    def play(self, objects: list[Any]) -> Fingerprint | None:
        """Trace the calls on the objects of a new call of the program, or None if that fails."""
        avals = [x for _, _, given in self.calls for kind, x in given if kind == "array"]
        outcomes: list[Any] = []

        def calls(*arrays: jax.Array) -> list[Any]:
            known, supply, outputs = list(objects), iter(arrays), []
            outcomes.clear()
            for fn, skeleton, given in self.calls:
                leaves = (
                    next(supply) if kind == "array" else known[x] if kind == "object" else x
                    for kind, x in given
                )
                returned, outcome = take_apart(fn(*skeleton.fill(leaves)))
                known += filter(is_opaque, returned)
                outputs += [_as_output(x) for x in returned if _is_data(x)]
                outcomes.append(
                    (outcome, *(x if isinstance(x, str) else type(x) for x in returned))
                )
            outcomes.append(aliases(known))
            return outputs

        try:
            with user_settings():
                program, was_remembered = trace_afresh(calls, *map(describe_aval, avals))
        except Exception:  # tracing the whole program will raise it, if it is an error there too
            return None
        code = tuple(self.calls), *outcomes, program.identity, describe_rules(program)
        return Fingerprint(code, program.captured, was_remembered)


def aliases(objects: list[Any]) -> tuple[int, ...]:
    """A number for each object, which is the same where one object stands in several places."""
    numbers = {id(x): number for number, x in enumerate(objects)}
    return tuple(numbers[id(x)] for x in objects)


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, ARRAYS) or hasattr(leaf, "__array__")


def _as_output(leaf: Any) -> Any:
    return leaf if isinstance(leaf, ARRAYS) else np.asarray(leaf)
