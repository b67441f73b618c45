"""Markov chains at equal settings: the same steps and widths, from the mode, with no warm-up."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsamp as js
from benchmarks.harness import Case, Run, jitted, keys
from jaxsamp.distributions import Normal

SIZE = 5
_RNG = np.random.default_rng(0)
_DESIGN, _RESPONSE = np.float32(_RNG.normal(size=(1000, SIZE))), np.float32(_RNG.random(1000) < 0.5)


def cheap(x: jax.Array) -> jax.Array:
    return -(x**2).sum() / 2


def regression(x: jax.Array) -> jax.Array:
    logits = _DESIGN @ x
    return (_RESPONSE * logits - jax.nn.softplus(logits)).sum() + cheap(x)


def groups(x: jax.Array) -> jax.Array:
    """A random effect for each of five groups of twelve."""
    logits = _DESIGN[:12].T + x[:, None]
    return (_RESPONSE[:60].reshape(SIZE, 12) * logits - jax.nn.softplus(logits)).sum() + cheap(x)


def effective_draws(samples: jax.Array, seconds: float) -> str:
    """Of the first coordinate, estimated from at most 64 chains."""
    if not importlib.util.find_spec("arviz_stats"):
        return ""
    from arviz_stats.base import array_stats

    some = np.asarray(samples[:64, :, 0], float)
    effective = array_stats.ess(some, method="mean") * len(samples) / len(some)
    return f"({effective / seconds:,.0f} effective a second)"


def scan_chains(init: Callable[..., Any], step: Callable[..., Any], chains: int, draws: int) -> Run:
    """The usual way to run a kernel: a scan over `step`, under `vmap` and `jit`."""

    def one(key: jax.Array) -> jax.Array:
        def advance(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
            return step(key, state)

        return jax.lax.scan(advance, init(), jax.random.split(key, draws))[1]

    return jitted(jax.vmap(one), keys(chains))


def chain_case(
    group: str,
    kernel: Any,
    start: Any,
    baselines: Any,
    chains: int,
    draws: int,
    sd: float,
    record: Any = None,
) -> Case:
    def ours(key: jax.Array) -> jax.Array:
        return js.run_chains(
            key, kernel, start, num_samples=draws, num_chains=chains, num_warmup=0, record=record
        ).samples

    key = keys(1)[0]
    return Case(
        group,
        f"{chains:,} chains x {draws:,}",
        chains * draws,
        "draws",
        {
            "jaxsamp plain": lambda: lambda: ours(key),
            "jaxsamp jit": lambda: jitted(ours, key),
            **baselines,
        },
        answer=lambda samples: float(np.std(samples)),
        tolerance=20 * sd / (chains * draws) ** 0.5,
        extra=effective_draws,
        quick=(group, chains) == ("Metropolis, cheap", 4),
    )


def versus_blackjax(
    method: str, name: str, target: Any, sd: float, chains: int, draws: int
) -> Case:
    def blackjax() -> Run:
        import blackjax
        from blackjax.mcmc import slice as slicing

        if method == "Metropolis":
            kernel = blackjax.normal_random_walk(target, jnp.full(SIZE, sd))
        else:
            options = {"interval": slicing.stepping_out, "coordinate_order": slicing.fixed_order}
            kernel = blackjax.coordinate_slice(
                target, initial_widths=2 * sd, max_expansions=100, **options
            )

        def step(key: jax.Array, state: Any) -> tuple[Any, jax.Array]:
            state = kernel.step(key, state)[0]
            return state, state.position

        return scan_chains(lambda: kernel.init(jnp.zeros(SIZE)), step, chains, draws)

    kernel = (
        js.metropolis(target, step_size=sd)
        if method == "Metropolis"
        else js.slice_sampler(target, width=2 * sd)
    )
    return chain_case(
        f"{method}, {name}", kernel, np.zeros(SIZE), {"BlackJAX": blackjax}, chains, draws, sd
    )


def gibbs_case(chains: int, draws: int) -> Case:
    def step(key: jax.Array, state: Any) -> tuple[Any, jax.Array]:
        first, second = jax.random.normal(key, (2,))
        x = 0.8 * state[1] + 0.6 * first
        state = jnp.stack([x, 0.8 * x + 0.6 * second])
        return state, state

    kernel = js.gibbs(
        {"x": lambda p: Normal(0.8 * p["y"], 0.6), "y": lambda p: Normal(0.8 * p["x"], 0.6)}
    )
    scan = {"hand-written scan": lambda: scan_chains(lambda: jnp.zeros(2), step, chains, draws)}
    record = jax.jit(lambda p: jnp.stack([p["x"], p["y"]]))
    return chain_case("Gibbs", kernel, {"x": 0.0, "y": 0.0}, scan, chains, draws, 1.0, record)


def hastings_case(chains: int, draws: int) -> Case:
    def blackjax() -> Run:
        import blackjax

        kernel = blackjax.rmh(
            cheap,
            lambda key, x: 0.5 * x + jax.random.normal(key, x.shape),
            lambda old, new: cheap(new.position - 0.5 * old.position),
        )

        def step(key: jax.Array, state: Any) -> tuple[Any, jax.Array]:
            state = kernel.step(key, state)[0]
            return state, state.position

        return scan_chains(lambda: kernel.init(jnp.zeros(SIZE)), step, chains, draws)

    kernel = js.metropolis_hastings(cheap, lambda x: Normal(0.5 * x, 1.0))
    return chain_case(
        "Metropolis-Hastings", kernel, np.zeros(SIZE), {"BlackJAX": blackjax}, chains, draws, 1.0
    )


def cases(large: bool) -> Iterator[Case]:
    for chains, draws in [(4, 20_000), (1024, 1000)] + [(16_384, 1000)] * large:
        yield versus_blackjax("Metropolis", "cheap", cheap, 1.0, chains, draws)
        yield versus_blackjax("slice", "cheap", cheap, 1.0, chains, draws // 10)
        yield versus_blackjax("Metropolis", "regression", regression, 0.063, chains, draws // 5)
        yield versus_blackjax("slice", "regression", regression, 0.063, chains, draws // 100)
        yield versus_blackjax("Metropolis", "small groups", groups, 0.55, chains, draws // 2)
        yield versus_blackjax("slice", "small groups", groups, 0.55, chains, draws // 20)
        yield hastings_case(chains, draws)
        yield gibbs_case(chains, draws)
