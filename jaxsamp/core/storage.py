"""Keeping a state in a file, from which another process can go on.

The file is NumPy's zip of arrays, with the pytree that holds them as JSON. Nothing is pickled.
"""

import dataclasses
import importlib
import json
import os
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsamp.core.trees import PyTree, is_key

_FORMAT = 1
_SEQUENCES = {"list": list, "tuple": tuple}
# The only packages that a file can cause to be imported.
_TRUSTED = ("jaxsamp", "blackjax")


def save(path: str | os.PathLike[str], state: PyTree) -> None:
    """Write the `final` of a filter or of chains, a batch of them, or a pytree that holds some.

    The pytree may be of dicts, lists, tuples, named tuples and dataclasses, with arrays, random
    keys, numbers and strings. A file at `path` is replaced only once the new one is whole.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The order is save(path, state), but path is a {type(path).__name__}.")
    arrays: dict[str, Any] = {}
    layout = json.dumps({"format": _FORMAT, "state": _describe(state, arrays)})
    target = Path(path).resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        with (draft := Path(folder, target.name)).open("wb") as file:
            np.savez(file, layout=np.array(layout.encode()), **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)


def load(path: str | os.PathLike[str]) -> PyTree:
    """Read what `save` wrote, to the last digit. Classes of your own have to be imported first."""
    with Path(path).open("rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file))
            layout = json.loads(arrays["layout"].item())
            version, state = layout["format"], layout["state"]
        except (zipfile.BadZipFile, KeyError, ValueError) as error:
            raise ValueError(f"{path} is damaged, or was not written by jaxsamp.save.") from error
    if version != _FORMAT:
        raise ValueError(f"{path} was saved by a newer jaxsamp. Upgrade to load it.")
    return _build(state, arrays)


def _describe(node: Any, arrays: dict[str, Any]) -> Any:
    """A pytree as JSON, whose arrays are added to `arrays`."""
    kind = type(node)
    if isinstance(node, jax.core.Tracer):
        raise TypeError("save cannot write under jit or vmap: return the state, and save it.")
    if isinstance(node, jax.Array) and is_key(node):
        words = _describe(jax.random.key_data(node), arrays)
        return {"key": words, "impl": str(jax.random.key_impl(node))}
    if isinstance(node, jax.Array | np.ndarray | np.generic) and not node.dtype.hasobject:
        name, is_jax = str(len(arrays)), isinstance(node, jax.Array)
        arrays[name] = np.asarray(node)
        return {"array": name, "dtype": str(node.dtype), "jax": is_jax}
    if node is None or kind in (bool, int, float, str):
        return node
    if kind in _SEQUENCES.values():
        return {kind.__name__: [_describe(x, arrays) for x in node]}
    if kind is dict:
        return {"dict": [_describe(item, arrays) for item in node.items()]}
    if (names := _field_names(kind)) is None:
        raise TypeError(
            f"save cannot write a {kind.__name__}. Keep arrays, numbers and strings, in dicts, "
            "lists, tuples, named tuples or dataclasses."
        )
    if "<locals>" in kind.__qualname__:
        raise TypeError(f"load could not find {kind.__name__}: define it outside any function.")
    fields = {name: _describe(getattr(node, name), arrays) for name in names}
    return {"module": kind.__module__, "class": kind.__qualname__, "fields": fields}


def _build(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    """The inverse of `_describe`."""
    if not isinstance(node, dict):
        return node
    if "key" in node:
        return jax.random.wrap_key_data(_build(node["key"], arrays), impl=node["impl"])
    if "array" in node:
        array = arrays[node["array"]].view(jnp.dtype(node["dtype"]))  # NumPy forgets bfloat16
        if node["jax"] and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            raise ValueError(f"The state was saved in {array.dtype}. Turn on jax_enable_x64.")
        return jnp.asarray(array) if node["jax"] else array[()]
    if "class" in node:
        fields = {name: _build(x, arrays) for name, x in node["fields"].items()}
        return _instance(node["module"], node["class"], fields)
    ((name, items),) = node.items()
    return (_SEQUENCES | {"dict": dict})[name](_build(x, arrays) for x in items)


def _field_names(kind: Any) -> tuple[str, ...] | None:
    """Those of a named tuple or a dataclass, and None for anything else."""
    if not isinstance(kind, type):
        return None
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return getattr(kind, "_fields", None) if issubclass(kind, tuple) else None


def _instance(module: str, name: str, fields: dict[str, Any]) -> Any:
    """A named tuple or a dataclass with these fields, made without its constructor."""
    is_trusted = module.partition(".")[0] in _TRUSTED
    kind: Any = importlib.import_module(module) if is_trusted else sys.modules.get(module)
    for part in name.split("."):
        kind = getattr(kind, part, None)
    if (names := _field_names(kind)) is None:
        raise ValueError(f"The file holds a {module}.{name}. Import or define it before loading.")
    if set(names) != set(fields):
        raise ValueError(f"{name} was saved with the fields {tuple(fields)}, and now has {names}.")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [fields[name] for name in names])
    instance = object.__new__(kind)
    for name in names:
        object.__setattr__(instance, name, fields[name])
    return instance
