"""The truncated normal distribution, accurate far in the tails."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import erfcx, ndtr, ndtri

from jaxsamp.distributions.base import FromNoise, guard, is_positive, shrinking

# An interval that starts this many sds out is measured from its near end, not from the centre.
_TAIL = 2.0
# No mass lies this many sds beyond the near end, so an infinite bound can stop there.
_REACH = 50.0


class _Standard(NamedTuple):
    """The interval in sds, mirrored so that most of it lies above the centre."""

    sign: jax.Array
    near: jax.Array
    start: jax.Array
    stop: jax.Array
    width: jax.Array


class TruncatedNormal(FromNoise):
    """A normal distribution kept between `low` and `high`, either of which may be left out."""

    loc: Any = 0.0
    scale: Any = 1.0
    low: Any = -math.inf
    high: Any = math.inf

    def __post_init__(self) -> None:
        self._set(low=-math.inf if self.low is None else self.low)
        self._set(high=math.inf if self.high is None else self.high)
        super().__post_init__()

    @property
    def support(self) -> tuple[jax.Array, jax.Array]:
        """The bounds of a draw."""
        return self.low, self.high

    def _valid(self) -> jax.Array:
        return is_positive(self.scale) & (self.low < self.high) & jnp.isfinite(self.loc)

    def _in_sds(self, x: jax.Array, origin: jax.Array) -> jax.Array:
        unit = shrinking(jnp.maximum(jnp.abs(x - origin), self.scale))
        gap = x * unit - origin * unit
        finite = jnp.isfinite(gap)
        sds = jnp.where(finite, gap, 0) / (self.scale * jnp.where(finite, unit, 1))
        return jnp.where(finite, sds, lax.stop_gradient(gap))

    def _standard(self) -> _Standard:
        a, b = self._in_sds(self.low, self.loc), self._in_sds(self.high, self.loc)
        mirror = a + b < 0
        start = jnp.clip(jnp.where(mirror, -b, a), -_REACH, jnp.finfo(a.dtype).max / 64)
        stop = jnp.minimum(jnp.where(mirror, -a, b), _REACH)
        width = jnp.minimum(self._in_sds(self.high, self.low), 2 * _REACH)
        near = jnp.where(start > -_REACH, jnp.where(mirror, self.high, self.low), self.loc)
        return _Standard(jnp.where(mirror, -1, 1), near, start, stop, width)

    def from_noise(self, noise: jax.Array) -> jax.Array:
        sign, near, start, stop, width = self._standard()
        in_tail = start > _TAIL
        offset = _tail_offset(jnp.where(in_tail, start, _TAIL), width, noise)
        a, b = jnp.where(in_tail, 0, start), jnp.where(in_tail, 1, stop)
        # Each half is inverted from its own tail, where the distribution function has digits.
        below = ndtr(a) * noise + ndtr(b) * (1 - noise)
        above = ndtr(-a) * noise + ndtr(-b) * (1 - noise)
        z = jnp.where(below < above, 1, -1) * ndtri(jnp.where(below < above, below, above))
        draws = jnp.where(
            in_tail, near + sign * self.scale * offset, self.loc + sign * self.scale * z
        )
        # Rounding may step over a bound; putting that right is no part of the derivative.
        inside = lax.stop_gradient(jnp.clip(draws, self.low, self.high))
        return jnp.where(self._valid(), inside + (draws - lax.stop_gradient(draws)), jnp.nan)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        sign, near, start, stop, width = self._standard()
        in_tail = start > _TAIL
        offset, far = sign * self._in_sds(x, near), jnp.where(in_tail, start, _TAIL)
        tail_mass = _mills(far) * -jnp.expm1(_log_survival(far, width))
        central_mass = math.sqrt(2 * math.pi) * (ndtr(-start) - ndtr(-stop))
        # Both are differences, which a narrow interval leaves with no digits: use its midpoint.
        middle = start + width / 2
        narrow = width * jnp.maximum(jnp.abs(middle), 1) < (1e-3 if x.dtype == jnp.float64 else 0.1)
        thin, middle = jnp.where(narrow, width, 1), jnp.where(narrow, middle, 0)
        drop = jnp.where(in_tail, thin / 2 * (middle - thin / 4), middle**2 / 2)
        thin_mass = jnp.exp(-drop) * (1 + ((thin * middle) ** 2 - thin**2) / 24)
        mass = jnp.where(narrow, thin_mass, jnp.where(in_tail, tail_mass, central_mass))
        length = jnp.where(narrow, self.high - self.low, self.scale)
        decay = jnp.where(in_tail, offset * (2 * far + offset), self._in_sds(x, self.loc) ** 2)
        value = -decay / 2 - jnp.log(mass) - jnp.log(length)
        return guard(value, x, (x >= self.low) & (x <= self.high), self._valid())


def _mills(z: jax.Array) -> jax.Array:
    """The normal's mass beyond `z` over its density at `z`."""
    return math.sqrt(math.pi / 2) * erfcx(z / math.sqrt(2))


def _log_survival(start: jax.Array, offset: jax.Array) -> jax.Array:
    """The log of the mass beyond `start + offset` over that beyond `start`."""
    return -offset * (start + offset / 2) + jnp.log(_mills(start + offset) / _mills(start))


def _tail_offset(start: jax.Array, width: jax.Array, noise: jax.Array) -> jax.Array:
    """How far past `start` the draw lies, by Newton's method from the Rayleigh approximation."""
    kept = -jnp.expm1(_log_survival(start, width))
    target = jnp.where(
        kept < 0.5, jnp.log1p((noise - 1) * kept * (kept < 0.5)), jnp.log(1 - kept + noise * kept)
    )

    def newton(offset: jax.Array) -> jax.Array:
        return offset + (_log_survival(start, offset) - target) * _mills(start + offset)

    guess = -2 * target / (start + jnp.sqrt(start**2 - 2 * target))
    turns = 4 if noise.dtype == jnp.float64 else 2
    # One last step from the fixed point has the implicit derivative.
    return newton(lax.stop_gradient(lax.fori_loop(0, turns, lambda _, x: newton(x), guess)))
