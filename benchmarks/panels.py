"""Panel iterated filtering, from 10 series to 100."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxsamp as js
from benchmarks.harness import Case, Run, jitted, keys
from benchmarks.models import SIMULATOR

LENGTH, SIZE, PASSES, STEP_SIZE = 50, 500, 30, 0.0001


def panel_case(num_series: int) -> Case:
    """The same walk in both. Our time includes the unperturbed filters that judge the end."""
    model, params, key = SIMULATOR.model, SIMULATOR.params, keys(1)[0]
    ys = js.map_runs(lambda key: js.simulate(key, model, params, LENGTH), keys(num_series))
    ys = np.asarray(ys.observations)

    def ours() -> Run:
        panel = js.Panel(list(ys), specific=["mu"])
        start = params | {"mu": np.full(num_series, params["mu"])}
        options = {"num_steps": PASSES, "step_size": STEP_SIZE, "ess_threshold": 1}
        return lambda: (
            js.iterated_filtering(
                key, model, start, panel, num_particles=SIZE, **options
            ).trace.objective
        )

    def pomp() -> Run:
        import pandas as pd
        import pypomp

        def rinit(theta_: Any, key: jax.Array, covars: Any, t0: Any) -> Any:
            return {"x": SIMULATOR.first(theta_, key, 1)[0]}

        def rproc(X_: Any, theta_: Any, key: jax.Array, covars: Any, t: Any, dt: Any) -> Any:
            return {"x": SIMULATOR.move(theta_, key, X_["x"], None)}

        def dmeas(Y_: Any, X_: Any, theta_: Any, covars: Any, t: Any) -> jax.Array:
            return SIMULATOR.log_fit(theta_, X_["x"], Y_["y"])

        def unit(y: np.ndarray) -> Any:
            frame = pd.DataFrame({"y": y.astype(float)}, 1.0 + np.arange(LENGTH))
            theta = pypomp.PompParameters(params)
            return pypomp.Pomp(frame, theta, ["x"], 0.0, rinit, move, dmeas=dmeas, nstep=1)

        move, names = pypomp.vectorized(rproc), [f"series {i}" for i in range(num_series)]
        shared = pd.DataFrame({"shared": {name: params[name] for name in ("phi", "sigma")}})
        specific = pd.DataFrame(params["mu"], ["mu"], names)
        struct = pypomp.PanelPomp(
            dict(zip(names, map(unit, ys), strict=True)),
            pypomp.PanelParameters({"shared": shared, "unit_specific": specific}),
        ).to_struct()
        walk = pypomp.RWSigma(dict.fromkeys(params, STEP_SIZE)).geometric_cooling(0.04)
        starts = shared.loc[struct.shared_param_names].to_numpy().T, specific.to_numpy().T[None]

        def fit(keys: jax.Array, *starts: jax.Array) -> jax.Array:
            return pypomp.functional.panel_mif(struct, *starts, SIZE, PASSES, walk, keys)[0][
                0, 1:, 0
            ]

        return jitted(fit, keys(1), *starts)

    return Case(
        "panel iterated filtering",
        f"{num_series} x {SIZE:,}",
        num_series * SIZE * LENGTH * PASSES,
        "particle-steps",
        {"jaxsamp plain": ours, "pypomp": pomp},
        lambda values: abs(float(np.mean(values))) / num_series,
        0.3,
    )


def cases(large: bool) -> Iterator[Case]:
    return map(panel_case, (10, 100))
