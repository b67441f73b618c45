import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsamp._jax.vmap import fast_vmap, with_fast_vmap
from jaxsamp.distributions import Binomial, MultivariateNormal, Normal
from tests.exact import assert_same, keys

SIZE = 37
RNG = np.random.default_rng(0)
ROWS, TABLE = np.float32(RNG.normal(size=(SIZE, 3))), np.float32(RNG.normal(size=(4, 3)))


@jax.custom_vjp
def reversing(x):
    return x


reversing.defvjp(lambda x: (x, None), lambda _, slope: (-slope,))

FUNCTIONS = {
    "broadcasts": lambda a, x: jax.nn.softplus(a * TABLE[..., None] + x).sum((0, 2)) * x[0],
    "chooses": lambda a, x: jnp.where(x > TABLE, jnp.clip(a * x, -1, 1) ** 2, x % 2),
    "indexes": lambda a, x: a * jnp.sort(x)[np.array([2, 0])] + jnp.asarray(TABLE)[x.argmax(), 1:],
    "factors": lambda a, x: MultivariateNormal(a * x, jnp.outer(x, x) + np.eye(3)).log_prob(TABLE),
    "loops": lambda a, x: jax.lax.scan(lambda c, t: (a * c, c), x, length=2)[1] * x + x**2 * x,
    "has rules": lambda a, x: Normal(reversing(a * x) + x, jnp.exp(x)).log_prob(TABLE),
    "is partly shared": lambda a, x: {"own": a * x + x, "shared": a * jnp.ones(2)},
}
each_function = pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS)


def has_batch_last(fn, *args):
    return f",{SIZE}]" in str(jax.make_jaxpr(fn)(*args))


@each_function
def test_values_and_gradients_are_those_of_vmap(fn):
    def ours(a, rows):
        return fast_vmap(lambda x: fn(a, x), SIZE, rows)

    @jax.jit
    def both(a, rows):
        found = []
        for mapped in (ours, jax.vmap(fn, (None, 0))):
            values, pull_back = jax.vjp(mapped, a, rows)
            found.append((values, pull_back(values)))
        return found

    assert has_batch_last(ours, 0.7, ROWS) or jax.default_backend() != "cpu"
    assert_same(*both(0.7, ROWS), 1e-3)


@each_function
@pytest.mark.parametrize("wide", [False, True])
def test_a_function_of_one_chain_may_close_over_batched_values(fn, wide):
    def nested(one):
        return jax.vmap(jax.vmap(one), (0, None))(np.float32([ROWS[:, 0], ROWS[:, 1]]), ROWS)

    with jax.enable_x64(wide):
        ours, plain = jax.jit(
            lambda: [nested(lambda a, x: with_fast_vmap(lambda x: fn(a, x), x, "")), nested(fn)]
        )()
    assert jax.tree.map(jnp.result_type, ours) == jax.tree.map(jnp.result_type, plain)
    assert_same(ours, plain, 1e-4)


def test_keys_and_counts_are_those_of_vmap():
    def draw(key, x):
        return Binomial(20, jax.nn.sigmoid(x * TABLE)).sample(key) + (x * TABLE > 0)

    ours, plain = jax.jit(lambda *a: (fast_vmap(draw, SIZE, *a), jax.vmap(draw)(*a)))(
        keys(SIZE), ROWS
    )
    assert_same(ours, plain)


def test_a_sum_keeps_its_infinities():
    rows = np.float32([[1, 2, -np.inf], [1, np.inf, 2], [np.inf, 1, -np.inf], [1, 2, 3]])
    assert_same(
        fast_vmap(lambda x: (2 * x).sum(), 4, rows), np.array([-np.inf, np.inf, np.nan, 12])
    )


def test_a_long_last_axis_is_left_as_it_is():
    assert not has_batch_last(
        lambda rows: fast_vmap(lambda x: x[0] * np.ones(99), SIZE, rows), ROWS
    )


def doubled_in_place(x):
    total = jax.new_ref(x * TABLE)
    total[...] *= 2
    return total[...]


@pytest.mark.parametrize(
    "fn",
    [
        doubled_in_place,
        lambda x: x * TABLE + jax.lax.axis_index("outer"),
        lambda x: jax.lax.bitcast_convert_type((9 + x * TABLE).astype("uint16")[:, :2], "uint32"),
    ],
)
def test_what_cannot_be_rearranged_is_left_to_vmap(fn):
    def nested(one):
        return jax.jit(jax.vmap(jax.vmap(one), axis_name="outer"))(np.stack([ROWS, ROWS]))

    assert_same(nested(lambda x: with_fast_vmap(fn, x, "")), nested(fn), 1e-5)


def test_a_derivative_of_one_chain_raises():
    with pytest.raises(ValueError, match="no gradient"):
        jax.grad(lambda a: with_fast_vmap(lambda x: (a * x).sum(), ROWS[0], "no gradient"))(1.0)
