"""JAX's settings while the library, or a function of the user's, is traced."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax

_config: Any = jax.config
_users_promotion = contextvars.ContextVar[str | None]("users_promotion", default=None)
_UNCHECKED = "To call jaxsamp inside jax.shard_map, pass check_vma=False to shard_map."


def library_settings() -> contextlib.AbstractContextManager[None]:
    """A context for our own code, which broadcasts across ranks on purpose."""
    return _settings("allow", _users_promotion.get() or _config.jax_numpy_rank_promotion)


def user_settings() -> contextlib.AbstractContextManager[None]:
    """A context for the user's code, in which their rule for rank promotion holds again."""
    return _settings(_users_promotion.get() or _config.jax_numpy_rank_promotion, None)


@contextlib.contextmanager
def _settings(promotion: str, set_aside: str | None) -> Iterator[None]:
    # Left to itself, a GPU rounds the factors of a matrix product to ten bits.
    precision = _config.jax_default_matmul_precision or "highest"
    token = _users_promotion.set(set_aside)
    try:
        with jax.default_matmul_precision(precision), jax.numpy_rank_promotion(promotion):
            yield
    except (TypeError, ValueError) as error:
        if "manual ax" in str(error) and _UNCHECKED not in getattr(error, "__notes__", ()):
            error.add_note(_UNCHECKED)
        raise
    finally:
        _users_promotion.reset(token)
