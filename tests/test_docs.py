"""Everything that a reader is told to run."""

import os
import re
import runpy
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxsamp as js
from tests.exact import ROOT, keys, output_of, python
from tests.models import Y, linear

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    for page in PAGES
}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize("page", [name for name, blocks in BLOCKS.items() if blocks])
@pytest.mark.slow
def test_code_blocks_run(page, capsys):
    exec(compile("\n".join(BLOCKS[page]), page, "exec"), {"__name__": "__main__"})
    assert not re.search(r"\bnan\b|Warning", capsys.readouterr().out)


@pytest.mark.parametrize(
    "script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem
)
@pytest.mark.slow
def test_examples_save_their_pictures(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    assert plt.imread(f"{script.stem}.png").std() > 0
    assert not re.search(r"\bnan\b|Warning", capsys.readouterr().out)


def test_the_manual_covers_every_name_and_status():
    reference, failures = (
        (ROOT / "docs" / name).read_text("utf-8") for name in ("api.md", "failures.md")
    )
    assert [name for name in js.__all__ if f"::: jaxsamp.{name}\n" not in reference] == []
    assert [status.name for status in js.Status if status and status.name not in failures] == []


def test_plots_draw_on_the_axes_given(key):
    run, ax = js.particle_filter(key, linear, 0.8, Y, num_particles=50), plt.subplots()[1]
    assert js.plot.states(run, ax=ax) is js.plot.ess(run, ax=ax) is ax
    np.testing.assert_allclose(
        [line.get_ydata() for line in ax.lines], [run.mean, run.ess / 50], 1e-6
    )
    band = ax.collections[1].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx((run.mean + 2 * run.mean_error).max())
    assert f"± {run.log_likelihood_error:.2g}" in ax.get_title()
    assert f"log_likelihood_error: {run.log_likelihood_error:.6g}" in str(run)
    with pytest.raises(ValueError, match="batch"):
        js.plot.ess(jax.vmap(lambda _: run)(keys(2)))
    with pytest.raises(ValueError, match="component"):
        js.plot.weighted_sample(np.ones((5, 2)))


def test_a_forecasts_fan_follows_the_data():
    paths = np.linspace(0, 100, 1001)[:, None] + np.array([0, 10])
    future = js.Forecast(None, {"a": paths, "b": -paths}, np.array(0), np.array(-1))
    data, months = (
        {"a": [1, None, 3], "b": [0, 0, 0]},
        pd.period_range("2024-01", periods=3, freq="M"),
    )
    ax = js.plot.forecast(future, data, levels=[0.8], component=lambda y: y["a"], times=months)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [1, np.nan, 3])
    np.testing.assert_allclose(ax.lines[1].get_ydata(), [50, 60])
    assert list(pd.DatetimeIndex(ax.lines[1].get_xdata())) == list(
        pd.to_datetime(["2024-04", "2024-05"])
    )
    np.testing.assert_allclose(
        np.unique(ax.collections[0].get_paths()[0].vertices[:, 1]), [10, 20, 90, 100]
    )
    with pytest.raises(ValueError, match="uneven"):
        js.plot.forecast(future, data, component=lambda y: y["a"], times=[0, 1, 5])


def test_the_plots_that_check_a_fit():
    pit = np.append(np.tile([0.25, 0.75], 50), np.nan)
    ahead = js.Predictions(None, None, None, pit, np.array(0), np.array(-1), ())
    assert [bar.get_height() for bar in js.plot.pit(ahead, bins=2).containers[0]] == [1, 1]
    bars = js.plot.pit_autocorrelation(ahead, num_lags=2).containers[0]
    assert [bar.get_height() for bar in bars] == pytest.approx([-0.99, 0.98])
    runs = js.Simulation(None, None, np.arange(6.0).reshape(2, 3), np.zeros(2))
    lines = js.plot.simulations(runs, Y).lines
    np.testing.assert_allclose([line.get_ydata() for line in lines], [*runs.observations, Y])


@pytest.mark.slow
def test_compiled_code_is_kept_between_runs_as_the_recipe_says(tmp_path):
    settings = re.search(r"export (.*)", (ROOT / "docs" / "recipes.md").read_text("utf-8"))[1]
    settings = dict(x.split("=") for x in settings.replace("~/.cache/jax", "CACHE").split())
    env = os.environ | {name: str(tmp_path) if x == "CACHE" else x for name, x in settings.items()}
    code = """
        import sys, jax, jaxsamp as js
        from jaxsamp.distributions import Normal
        jax.monitoring.register_event_listener(lambda event, **_: print(event))
        step, a = lambda a, x, u: Normal(a * x), float(sys.argv[1])
        model = js.StateSpaceModel(lambda a: Normal(), step, step)
        js.particle_filter(jax.random.key(0), model, a, [a, a], num_particles=8)
    """
    first, second = (output_of(python(code, a, env=env)) for a in (0.5, 0.7))
    assert "cache_misses" in first and "cache_hits" in second and "cache_misses" not in second


def test_a_missing_extra_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    monkeypatch.setitem(sys.modules, "arviz_stats.base", None)
    sample = js.WeightedSample(np.arange(30.0))
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        js.plot.weighted_sample(sample)
    with pytest.raises(ImportError, match=r'pip install "\.\[diagnostics\]"'):
        sample.pareto_k()
