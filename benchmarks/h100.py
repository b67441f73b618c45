"""Compiling for an H100 with no GPU. It needs JAX's CUDA plug-in, and `JAX_PLATFORMS=cpu`."""

import functools
import importlib.util
import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from benchmarks.harness import Unavailable

_MARK = b'device_description_str: "NVIDIA H100 80GB HBM3"'


def compile_to_text(fn: Callable[..., Any], *args: Any) -> str:
    """The optimised HLO of `jax.jit(fn)(*args)`."""
    sharding = jax.sharding.SingleDeviceSharding(device())
    abstract = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(lambda *args: args, *args),
    )
    return jax.jit(fn).lower(*abstract).compile().as_text()


@functools.cache
def device() -> jax.Device:
    """An H100 that compiles and cannot run."""
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=_target_config(), topology="1x1x1"
    )
    return topology.devices[0]


def _target_config() -> str:
    """XLA's description of the card, which is a C string in the plug-in's library."""
    plugins = importlib.util.find_spec("jax_plugins")
    for folder in plugins.submodule_search_locations if plugins else ():
        for library in Path(folder).glob("*/xla_cuda_plugin.so"):
            with (
                library.open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as binary,
            ):
                if (at := binary.find(_MARK)) >= 0:
                    start, end = binary.rfind(b"\0", 0, at) + 1, binary.find(b"\0", at)
                    return binary[start:end].decode()
    raise Unavailable("no CUDA plug-in of JAX describes an H100; `make gpu-count` installs one")
