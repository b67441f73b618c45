"""The benchmark's plumbing. Nothing here asserts a speed."""

import inspect
import json

import jax
import numpy as np
import pytest

import jaxsamp as js
from benchmarks import ablation, checks, cost, gpu_check, hlo, report, suite
from benchmarks.harness import Case, measure
from jaxsamp._device import tricks
from tests.exact import ROOT, output_of, python

MAIN = "import runpy; runpy.run_module('benchmarks', run_name='__main__')"


def test_a_wrong_answer_is_flagged_and_a_missing_peer_is_left_out(capsys):
    contenders = {
        "jaxsamp": lambda: lambda: 1.0,
        "wrong": lambda: lambda: 2.0,
        "absent": lambda: __import__("no_such_peer"),
    }
    records = measure(Case("group", "size", 1, "draws", contenders, tolerance=0.5))
    assert [(r["contender"], r["agrees"]) for r in records] == [("jaxsamp", True), ("wrong", False)]
    assert "absent is left out" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_reports_and_merges(tmp_path):
    ours, other, both = (tmp_path / f"{name}.json" for name in ("ours", "other", "both"))
    assert "NumPy" in output_of(
        python(MAIN, "--only", "^importance 1,000(,000)?$", "--output", ours)
    )
    records = [r for r in json.loads(ours.read_text())["records"] if r["platform"] == "cpu"]
    # A made-up device that is slower on the small problem, and faster on the large one.
    made_up = [
        r | {"platform": "gpu", "device": "made up", "seconds": 1e6 / r["work"] ** 2}
        for r in records
    ]
    other.write_text(json.dumps({"records": made_up}))
    assert "made up is ahead" in output_of(python(MAIN, "--merge", ours, other, "--output", both))
    assert list(report.crossovers(records + made_up).values()) == [1_000_000]
    assert both.with_suffix(".png").exists()


@pytest.mark.slow
def test_a_run_without_a_trick_merges_beside_the_released_results(tmp_path):
    path, trick = tmp_path / "without.json", min(tricks.CPU)
    output_of(python(MAIN, "--only", "^importance 1,000$", "--without", trick, "--output", path))
    files = [json.loads(p.read_text()) for p in (ROOT / "benchmarks" / "results.json", path)]
    merged = report.merge(files)
    assert len(merged) == sum(len(file["records"]) for file in files)
    assert f", without {trick}" in report.table(merged)


def test_each_side_of_a_comparison_runs_with_its_own_tricks():
    trick = min(tricks.in_use())
    case = Case("group", "size", 1, "draws", {"jaxsamp": lambda: lambda: tricks.uses(trick)})
    assert [record["answer"] for record in ablation.compare(trick, case)] == [1, 0]


def test_every_trick_is_timed_on_cases_that_exist():
    assert ablation.CASES.keys() <= tricks.CPU | tricks.ACCELERATOR
    cases = {case.label: case for case in suite.cases(large=False)}
    for trick in tricks.CPU | tricks.ACCELERATOR:
        assert ablation.cases_for(trick, cases, large=False)
    [largest] = ablation.cases_for("not in the table", cases, large=True)
    assert largest.label == "filter, volatility 1,280 x 1,024"


HLO = """HloModule example, is_scheduled=true

%store_row (table: f32[10,100], row: f32[100], i: s32[]) -> f32[10,100] {
  %table = f32[10,100]{1,0} parameter(0)
  %row = f32[100]{0} parameter(1)
  %i = s32[] parameter(2)
  %wide = f32[1,100]{1,0} bitcast(%row)
  ROOT %stored = f32[10,100]{1,0} dynamic-update-slice(%table, %wide, %i, %i)
}

%two_results (table: f32[10,100]) -> (bf16[1,100], pred[1,100]) {
  %table = f32[10,100]{1,0} parameter(0)
  %first = f32[1,100]{1,0} slice(%table), slice={[0:1], [0:100]}
  %half = bf16[1,100]{1,0} convert(%first)
  %finite = pred[1,100]{1,0} is-finite(%first)
  ROOT %both = (bf16[1,100]{1,0}, /*index=1*/pred[1,100]{1,0}) tuple(%half, %finite)
}

%body (table: f32[10,100]) -> f32[10,100] {
  %table = f32[10,100]{1,0} parameter(0)
  %row = f32[100]{0} constant({...})
  %i = s32[] constant(0)
  ROOT %store = f32[10,100]{1,0} fusion(%table, %row, %i), kind=kLoop, calls=%store_row
}

%condition (table: f32[10,100]) -> pred[] {
  %table = f32[10,100]{1,0} parameter(0)
  ROOT %more = pred[] custom-call(%table), custom_call_target="any"
}

%idle (table: f32[10,100]) -> f32[10,100] {
  ROOT %table = f32[10,100]{1,0} parameter(0)
}

%busy (table: f32[10,100]) -> f32[10,100] {
  %table = f32[10,100]{1,0} parameter(0)
  ROOT %copy.1 = f32[10,100]{1,0} copy(%table), metadata={op_name="jit(f)/copy"}
}

ENTRY %main.1 (x: f32[10,100], flag: s32[]) -> f32[10,100] {
  %x = f32[10,100]{1,0} parameter(0)
  %flag = s32[] parameter(1)
  ROOT %result = INSTRUCTION
}
"""
LOOP = "f32[10,100]{1,0} while(%x), condition=%condition, body=%body"


@pytest.mark.parametrize(
    ("instruction", "kernels", "nbytes", "waits"),
    [
        ("f32[1000]{0} bitcast(%x)", 0, 0, 0),
        ("(bf16[1,100], pred[1,100]) fusion(%x), kind=kLoop, calls=%two_results", 1, 700, 0),
        ("f32[10,100] call(%x), to_apply=%body", 1, 804, 0),
        (LOOP + ', backend_config={"known_trip_count":{"n":"50"}}', 50, 50 * 804, 0),
        (LOOP, 3 + 4, 3 * 804 + 4 * 4001, 4),
        ("f32[10,100] conditional(%flag, %x, %x), branch_computations={%idle, %busy}", 1, 8000, 0),
    ],
)
def test_the_count_of_a_small_module(instruction, kernels, nbytes, waits):
    count = cost.count(hlo.parse(HLO.replace("INSTRUCTION", instruction)))
    assert (count.kernels, count.nbytes, count.waits) == (kernels, nbytes, waits)
    assert count.microseconds == pytest.approx(1.7 * kernels + nbytes / 2.85e6 + 15 * waits)


def test_the_parser_skips_no_instruction_in_silence():
    with pytest.raises(ValueError, match="Cannot read"):
        hlo.parse(HLO)


def test_every_public_sampler_has_a_check():
    functions = {name for name in js.__all__ if inspect.isfunction(getattr(js, name))}
    public = (functions | set(js.distributions.__all__)) - {
        "check",
        "interval",
        "load",
        "map_runs",
        "save",
        "Distribution",
    }
    assert public - {name.split(",")[0] for name in checks.CHECKS} == set()
    with pytest.raises(ValueError, match="choose from") as refusal:
        js.WeightedSample(np.zeros(2)).resample(jax.random.key(0), resampler="unknown")
    assert str(list(checks.RESAMPLERS)) in str(refusal.value)


def test_a_slightly_wrong_sampler_fails_and_the_other_checks_go_on(monkeypatch, capsys):
    draw = js.inverse_transform
    monkeypatch.setattr(js, "inverse_transform", lambda *args: 1.03 * draw(*args))
    monkeypatch.setattr(js, "find_log_bound", None)
    assert gpu_check.main(["--cpu", "--only", "inverse_transform|find_log_bound|^rejection"]) == 1
    lines = capsys.readouterr().out.splitlines()[1:]
    assert [line.split()[0] for line in lines] == ["FAILED", "FAILED", "ok", "1"]


def test_noise_does_not_pass_a_check():
    noise = np.random.default_rng(0).normal(size=100)
    checks.assert_estimates(noise / 100, 0, within=0.01)
    for estimates in noise, noise / 100 + 0.01, noise * np.nan:
        with pytest.raises(AssertionError):
            checks.assert_estimates(estimates, 0, within=0.01)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is an accelerator")
def test_the_checks_refuse_to_start_with_no_accelerator(capsys):
    with pytest.raises(SystemExit):
        gpu_check.main([])
    assert "no accelerator" in capsys.readouterr().err


@pytest.mark.slow
def test_every_check_passes_with_the_accelerators_tricks():
    assert gpu_check.main(["--cpu", "--budget", "0"]) == 0
