"""Immutable pytrees with named fields."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self, dataclass_transform

import jax


def static(**options: Any) -> Any:
    """A field that is part of the pytree's structure, and so is never traced."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Struct:
    """Subclasses are frozen dataclasses and pytrees.

    JAX rebuilds them without calling the constructor, which may therefore convert and check.
    """

    def __init_subclass__(cls) -> None:
        own_init = "__init__" in vars(cls)
        dataclasses.dataclass(cls, frozen=True, eq=False, init=not own_init, repr=False)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        traced = [field.name for field in fields if field.name not in fixed]

        def flatten(self: Struct) -> tuple[list[Any], tuple[Any, ...]]:
            values = vars(self)
            return [values[name] for name in traced], tuple(values[name] for name in fixed)

        def flatten_with_keys(self: Struct) -> tuple[Iterable[Any], tuple[Any, ...]]:
            children, structure = flatten(self)
            return zip(map(jax.tree_util.GetAttrKey, traced), children, strict=True), structure

        def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> Struct:
            self = object.__new__(cls)
            vars(self).update(zip(traced + fixed, (*children, *structure), strict=True))
            return self

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def _set(self, **fields: Any) -> None:
        """Assign fields, for constructors alone."""
        vars(self).update(fields)

    def _replace(self, **fields: Any) -> Self:
        """A copy with some fields changed."""
        new = object.__new__(type(self))
        new._set(**(vars(self) | fields))
        return new

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"
