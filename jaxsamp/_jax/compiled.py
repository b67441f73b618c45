"""Plain calls that run compiled, and are never stale.

Each call traces the user's own functions again (see `user_code.py`). If they are unchanged, the
code of an earlier call runs. If not, the whole program is traced, and compiled only if it is new.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np

from jaxsamp._device import tricks
from jaxsamp._device.compiler import outermost_jit
from jaxsamp._jax import devices
from jaxsamp._jax.memory import require_room, size_of
from jaxsamp._jax.programs import Program, configuration, content, is_tracing
from jaxsamp._jax.settings import library_settings
from jaxsamp._jax.user_code import (
    ARRAYS,
    Skeleton,
    Tape,
    aliases,
    current_tape,
    is_opaque,
    recording,
    take_apart,
)
from jaxsamp.core.trees import PyTree

F = TypeVar("F", bound=Callable[..., Any])

# The latest programs that are kept, and the latest tapes for each source.
_KEPT, _TAPES = 128, 4


def compiled(fn: F) -> F:
    """Compile `fn`, whose arguments are pytrees that may hold functions, and static keywords."""
    return cast(F, functools.wraps(fn)(lambda *args, **options: stage(fn, *args, **options)()))


def stage(
    fn: Callable[..., PyTree], /, *args: PyTree, **options: Hashable
) -> Callable[..., PyTree]:
    """Bind the first arguments of `fn`, to call it compiled many times on arrays of one shape.

    The first of the later arguments is a buffer: it is updated in place, and cannot be used again.
    """
    leaves, skeleton = take_apart(args)
    arrays = [leaf for leaf in leaves if isinstance(leaf, ARRAYS)]
    others = tuple(None if isinstance(leaf, ARRAYS) else leaf for leaf in leaves)
    job = _Job(fn, skeleton, others, tuple(options.items()))
    if not job.objects and not skeleton.classes:
        return functools.partial(_without_user_code(job, is_tracing(), tricks.in_use()), arrays)
    if (tape := current_tape()) is not None:  # whoever started the tape will check the user's code
        key = job.with_objects(id)
        return functools.partial(tape.inner.setdefault(key, jax.jit(job.run)), arrays)
    prepared: list[Callable[..., PyTree]] = []

    def call(*later: PyTree) -> PyTree:
        if not prepared:
            prepared.append(_prepare(job, arrays, *later))
        return prepared[0](arrays, *later)

    return call


class _Job(NamedTuple):
    """A call of a compiled function, but for its arrays."""

    fn: Callable[..., PyTree]
    skeleton: Skeleton
    others: tuple[Any, ...]
    """The leaves of the arguments, with None for each array."""
    options: tuple[tuple[str, Hashable], ...]

    @property
    def objects(self) -> list[Any]:
        return [x for x in self.others if x is not None and is_opaque(x)]

    def with_objects(self, describe: Callable[[Any], Any]) -> "_Job":
        """The job as the key of a cache."""
        others = (describe(x) if x is not None and is_opaque(x) else x for x in self.others)
        return self._replace(others=tuple(others))

    def run(self, arrays: list[Any], *later: PyTree) -> PyTree:
        supply = iter(arrays)
        args = self.skeleton.fill(next(supply) if x is None else x for x in self.others)
        with library_settings():
            result = self.fn(*args, *later, **dict(self.options))
        require_room(size_of(result))
        return result


@functools.cache
def _without_user_code(job: _Job, tracing: bool, in_use: Hashable) -> Callable[..., PyTree]:
    def run(*args: PyTree) -> PyTree:
        with recording(None):
            return job.run(*args)

    return jax.jit(run) if tracing else outermost_jit(run, donate_argnums=1)


def _prepare(job: _Job, *args: PyTree) -> Callable[..., PyTree]:
    """The compiled form of `job.run`, for user code as it is now."""
    leaves, structure = jax.tree.flatten(args)
    objects, tracing = job.objects, is_tracing()
    # Functions of one source usually make the same calls.
    sources = job.with_objects(lambda x: getattr(x, "__code__", type(x)))
    key = sources, aliases(objects), structure, *map(jax.typeof, leaves), tracing, configuration()
    # Models from one factory share a source, but may differ in their shapes.
    tapes = _slot(key).setdefault("tapes", [])
    for earlier in tapes[::-1]:
        known = _slot((key, now.code)) if (now := earlier.play(objects)) else {}
        if known and all(map(_is_unchanged, known["captured"], now.captured)):
            return known["call"]

    def trace() -> tuple[Program, Tape]:
        with recording(tape := Tape(objects, not job.skeleton.has_subclass)):
            program = Program(job.run, *args)
        tape.close()
        return program, tape

    program, tape = trace()
    now = tape.play(objects) if tape.is_complete else None
    if now and now.was_remembered:
        program, tape = trace()
    captured = list(map(_frozen, program.take_captured()))
    is_traced = _has_tracers(captured)
    if tracing and (not now or (is_traced and jax.config.jax_check_tracer_leaks)):  # type: ignore[attr-defined]
        # No cache may hold a derivative rule that was not checked, or a tracer if JAX minds.
        return functools.partial(jax.jit(lambda *args: program(*args)), captured)
    run = executable(program, donate=2, rules=now.code if now and tracing else None)
    if not tracing:
        captured = jax.device_put(devices.here(captured) if devices.is_spread(args) else captured)
    call = functools.partial(run, captured)
    if now and tape.is_complete and not (is_traced or _has_tracers(now.captured)):
        tapes[:] = [*(x for x in tapes if x.calls != tape.calls), tape][-_TAPES:]
        _slot((key, now.code)).update(call=call, captured=list(map(_frozen, now.captured)))
    return call


def executable(
    program: Program, donate: int | tuple[()] = (), rules: Hashable = None
) -> Callable[..., PyTree]:
    """The compiled form of a program, shared with every equal one that has the same `rules`."""
    return _executable(program, donate, rules, is_tracing(), configuration())


@functools.lru_cache(_KEPT)
def _executable(
    program: Program, donate: int | tuple[()], rules: Hashable, tracing: bool, settings: Hashable
) -> Callable[..., PyTree]:
    if tracing:
        return jax.jit(lambda *args: program(*args))
    return outermost_jit(program, donate_argnums=donate)


@functools.lru_cache(2 * _KEPT)
def _slot(key: Hashable) -> dict[str, Any]:
    """A place to keep things, for as long as its key is among those used last."""
    return {}


def _has_tracers(arrays: list[Any]) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in arrays)


def _frozen(array: Any) -> Any:
    """An array that stays as it is when the user edits theirs in place."""
    return array if isinstance(array, jax.Array | jax.Ref) else np.array(array)


def _is_unchanged(then: Any, now: Any) -> bool:
    if then is now:
        return True
    is_gone = isinstance(then, jax.Ref) or (isinstance(then, jax.Array) and then.is_deleted())
    return not (is_gone or isinstance(now, jax.core.Tracer)) and content(then) == content(now)
