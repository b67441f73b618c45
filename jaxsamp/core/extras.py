"""Optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}, from jaxsamp's `{extra}` extra. "
            f'In a clone of jaxsamp, run: pip install ".[{extra}]"'
        ) from error
