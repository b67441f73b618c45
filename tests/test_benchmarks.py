"""The benchmark's plumbing. Nothing here asserts a speed."""

import json

from benchmarks import report
from benchmarks.harness import Case, measure
from tests.exact import output_of, python


def test_a_wrong_answer_is_flagged_and_a_missing_peer_is_left_out(capsys):
    contenders = {
        "jaxsamp": lambda: lambda: 1.0,
        "wrong": lambda: lambda: 2.0,
        "absent": lambda: __import__("no_such_peer"),
    }
    records = measure(Case("group", "size", 1, "draws", contenders, tolerance=0.5))
    assert [(r["contender"], r["agrees"]) for r in records] == [("jaxsamp", True), ("wrong", False)]
    assert "absent is left out" in capsys.readouterr().err


def test_the_command_reports_and_merges(tmp_path):
    main = "import runpy; runpy.run_module('benchmarks', run_name='__main__')"
    ours, other, both = (tmp_path / f"{name}.json" for name in ("ours", "other", "both"))
    assert "NumPy" in output_of(
        python(main, "--only", "^importance 1,000(,000)?$", "--output", ours)
    )
    records = [r for r in json.loads(ours.read_text())["records"] if r["platform"] == "cpu"]
    # A made-up device that is slower on the small problem, and faster on the large one.
    made_up = [
        r | {"platform": "gpu", "device": "made up", "seconds": 1e6 / r["work"] ** 2}
        for r in records
    ]
    other.write_text(json.dumps({"records": made_up}))
    assert "made up is ahead" in output_of(python(main, "--merge", ours, other, "--output", both))
    assert list(report.crossovers(records + made_up).values()) == [1_000_000]
    assert both.with_suffix(".png").exists()
