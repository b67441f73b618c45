"""Runs tasks in the `particles` package: a line of JSON in, and a number out, until input ends."""

import json
import sys

import numpy as np
import particles
from particles import distributions, mcmc, smc_samplers, state_space_models


def smooth(ys: list[float], params: dict[str, float], size: int) -> float:
    model = state_space_models.StochVol(mu=params["mu"], rho=params["phi"], sigma=params["sigma"])
    run = particles.SMC(
        state_space_models.Bootstrap(model, np.array(ys)), size, ESSrmin=1, store_history=True
    )
    run.run()
    return np.mean(run.hist.backward_sampling_mcmc(size, nsteps=2))


def pmmh(
    ys: list[float], params: dict[str, float], size: int, steps: int, step_size: float
) -> float:
    start = np.array(
        [(params["mu"], params["phi"], params["sigma"])],
        [(n, float) for n in ("mu", "rho", "sigma")],
    )
    ranges = {"mu": (-10.0, 10.0), "rho": (-1.0, 1.0), "sigma": (0.0, 10.0)}
    chain = mcmc.PMMH(
        niter=steps,
        ssm_cls=state_space_models.StochVol,
        prior=distributions.StructDist({n: distributions.Uniform(*r) for n, r in ranges.items()}),
        data=np.array(ys),
        Nx=size,
        theta0=start,
        adaptive=False,
        rw_cov=step_size**2 * np.eye(3),
        smc_options={"ESSrmin": 1},
    )
    chain.run()
    return chain.chain.theta["mu"].mean()


def squared(ys: list[float], ranges: dict[str, list[float]], count: int, size: int) -> float:
    prior = {n.replace("phi", "rho"): distributions.Uniform(*r) for n, r in ranges.items()}
    # Waste-free, with chains of four states, as ours are.
    model = smc_samplers.SMC2(
        ssm_cls=state_space_models.StochVol,
        prior=distributions.StructDist(prior),
        data=np.array(ys),
        init_Nx=size,
        len_chain=4,
    )
    run = particles.SMC(model, count // 4)
    run.run()
    return run.logLt


if __name__ == "__main__":
    for line in sys.stdin:
        options = json.loads(line)
        tasks = {"smooth": smooth, "pmmh": pmmh, "squared": squared}
        print(tasks[options.pop("task")](**options), flush=True)
