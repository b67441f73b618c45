"""Time every sampler on every back end present, or merge earlier results into one report."""

import argparse
import importlib.util
import json
import platform
import re
import sys
from pathlib import Path
from typing import Any

import jax

from benchmarks import report, suite
from benchmarks.harness import add_without_option, describe, measure
from jaxsamp._device import tricks


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="cases whose 'group size' match"
    )
    parser.add_argument("--quick", action="store_true", help="one small case of each kind")
    parser.add_argument(
        "--merge", nargs="+", type=Path, metavar="JSON", help="report these; time nothing"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("benchmark.json"),
        help="the JSON; the picture goes beside it",
    )
    parser.add_argument(
        "--machine", default=platform.machine(), help="this CPU's name in the report"
    )
    parser.add_argument(
        "--particles", metavar="PYTHON", help="an interpreter that has the particles package"
    )
    add_without_option(parser, tricks.CPU | tricks.ACCELERATOR)
    args = parser.parse_args()

    if args.merge:
        records = report.merge([json.loads(path.read_text()) for path in args.merge])
    else:
        records = _measure_all(args)
    if not records:
        parser.error("no case matches")
    _save(records, args.output)
    print(report.table(records))
    if importlib.util.find_spec("matplotlib"):
        report.draw(records, args.output.with_suffix(".png"))
    else:
        print("matplotlib is not installed, so there is no picture.", file=sys.stderr)
    return 0 if all(record["agrees"] for record in records) else 1


def _measure_all(args: argparse.Namespace) -> list[dict[str, Any]]:
    devices = {device.platform: device for device in (jax.devices("cpu")[0], jax.devices()[0])}
    if len(devices) == 1:
        print("No accelerator was found: timing the CPU alone.", file=sys.stderr)
    records = []
    for kind, device in devices.items():
        # A name of their own keeps these records from replacing the usual ones in a merge.
        where = describe(device, args.machine)
        where["device"] += "".join(f", without {name}" for name in args.without)
        with jax.default_device(device), tricks.only(tricks.in_use().difference(args.without)):
            for case in suite.cases(kind != "cpu", args.particles):
                if re.search(args.only, case.label) and (case.quick or not args.quick):
                    print(f"{kind}: {case.label}", file=sys.stderr)
                    records += [record | where for record in measure(case)]
                    _save(records, args.output)
    return records


def _save(records: list[dict[str, Any]], path: Path) -> None:
    path.write_text('{"records": [\n' + ",\n".join(map(json.dumps, records)) + "\n]}\n")


if __name__ == "__main__":
    sys.exit(main())
