"""Everything that a reader is told to run."""

import re
import runpy
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxsamp as js
from tests.exact import ROOT, keys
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


def test_a_missing_extra_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    monkeypatch.setitem(sys.modules, "arviz_stats.base", None)
    sample = js.WeightedSample(np.arange(30.0))
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        js.plot.weighted_sample(sample)
    with pytest.raises(ImportError, match=r'pip install "\.\[diagnostics\]"'):
        sample.pareto_k()
