"""Tables and a picture, from the results of one machine or several."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import OURS

Record = dict[str, Any]


def merge(results: list[dict[str, Any]]) -> list[Record]:
    """All the records, each naming its device. A later file replaces an earlier one's cases."""
    cases: dict[tuple[str, str, str], list[Record]] = {}
    for result in results:
        for key, records in itertools.groupby(result["records"], _case_of):
            cases[key] = list(records)
    return [record for records in cases.values() for record in records]


def table(records: list[Record]) -> str:
    """The timings, and the size from which an accelerator is ahead."""
    return "\n".join([timings(records), *_crossover_lines(records)])


def timings(records: list[Record]) -> str:
    """A Markdown table for each device and group."""
    lines = []
    for (device, group), members in _grouped(records, "device", "group").items():
        lines += [
            f"### {group} on {device}\n",
            f"| size | contender | {members[0]['unit']} a second | against the best baseline "
            "| run, ms | compile, s | peak, MB | answer |",
            "|---|---|--:|--:|--:|--:|--:|---|",
        ]
        for case in _grouped(members, "size").values():
            best = min((r["seconds"] for r in case if not _is_ours(r)), default=None)
            for r in case:
                ratio = f"**{best / r['seconds']:.2f}x**" if best and _is_ours(r) else ""
                peak = "" if r["peak_bytes"] is None else f"{r['peak_bytes'] / 1e6:.0f}"
                answer = f"{r['answer']:.5g}" + ("" if r["agrees"] else " DISAGREES")
                cells = [r["size"], r["contender"], _short(r["work"] / r["seconds"]), ratio]
                cells += [f"{r['seconds'] * 1e3:.1f}", f"{r['compile_seconds']:.1f}", peak]
                lines.append(markdown_row(*cells, f"{answer} {r['extra']}".strip()))
        lines.append("")
    return "\n".join(lines)


def markdown_row(*cells: str) -> str:
    """One line of a Markdown table."""
    return "| " + " | ".join(cells) + " |"


def crossovers(records: list[Record]) -> dict[tuple[str, str, str], float | None]:
    """For each group and pair of devices, the size from which the accelerator stays ahead."""
    found = {}
    for (group,), members in _grouped(records, "group").items():
        ours = _grouped([r for r in members if _is_ours(r)], "platform", "device")
        fastest = {key: _fastest(rows) for key, rows in ours.items()}
        for cpu, other in itertools.product(fastest, fastest):
            if cpu[0] == "cpu" and other[0] != "cpu":
                sizes = sorted(fastest[cpu].keys() & fastest[other].keys(), reverse=True)
                ahead = itertools.takewhile(
                    lambda w, a=other, b=cpu, f=fastest: f[a][w] < f[b][w], sizes
                )
                found[group, cpu[1], other[1]] = min(ahead, default=None)
    return found


def draw(records: list[Record], path: Path) -> None:
    """Throughput against problem size, with a panel for each group that has several sizes."""
    import matplotlib.pyplot as plt

    groups = {
        g: rows for (g,), rows in _grouped(records, "group").items() if len(_fastest(rows)) > 1
    }
    # Groups that only compare our own interfaces are drawn if there is nothing else.
    groups = {g: rows for g, rows in groups.items() if not all(map(_is_ours, rows))} or groups
    groups = groups or {g: rows for (g,), rows in _grouped(records, "group").items()}
    columns = min(len(groups), 3)
    count = -(-len(groups) // columns)
    figure, axes = plt.subplots(
        count, columns, figsize=(5 * columns, 3.4 * count), squeeze=False, layout="constrained"
    )
    crossings = crossovers(records)
    numbers = {device: i for i, (device,) in enumerate(_grouped(records, "device"), 1)}
    figure.suptitle("     ".join(f"[{i}] {device}" for device, i in numbers.items()), fontsize=9)
    for ax, (group, members) in zip(axes.flat, groups.items(), strict=False):
        for (device, name), rows in _grouped(members, "device", "contender").items():
            work, seconds = np.array(sorted(_fastest(rows).items())).T
            style = "o-" if _is_ours(rows[0]) else "s--"
            ax.loglog(
                work, work / seconds, style, label=f"{name} [{numbers[device]}]", markersize=4
            )
        for (name, *_), work in crossings.items():
            if name == group and work:
                ax.axvline(work, color="grey", linestyle=":", label="crossover")
        ax.set(title=group, xlabel=members[0]["unit"], ylabel="a second")
        ax.tick_params("x", which="minor", labelbottom=False)
        ax.legend(fontsize=7)
    for ax in axes.flat[len(groups) :]:
        ax.set_axis_off()
    figure.savefig(path, dpi=80)


def _crossover_lines(records: list[Record]) -> list[str]:
    if all(r["platform"] == "cpu" for r in records):
        return ["No accelerator was measured, so there is no crossover."]
    return [
        f"- {group}: {other} is ahead of {cpu} "
        + (f"from a size of {_short(work)}." if work else "at no size measured.")
        for (group, cpu, other), work in crossovers(records).items()
    ]


def _fastest(rows: list[Record]) -> dict[float, float]:
    return {
        work: min(r["seconds"] for r in same) for (work,), same in _grouped(rows, "work").items()
    }


def _grouped(records: list[Record], *fields: str) -> dict[tuple[Any, ...], list[Record]]:
    groups: dict[tuple[Any, ...], list[Record]] = {}
    for record in records:
        groups.setdefault(tuple(record[field] for field in fields), []).append(record)
    return groups


def _case_of(record: Record) -> tuple[str, str, str]:
    return record["device"], record["group"], record["size"]


def _is_ours(record: Record) -> bool:
    return record["contender"].startswith(OURS)


def _short(number: float) -> str:
    power = min(max(int(np.log10(number) // 3), 0), 3)
    return f"{number / 1000**power:.3g}{' kMG'[power]}".strip()
