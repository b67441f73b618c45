"""Every case that is timed."""

from collections.abc import Iterator

from benchmarks import (
    accuracy,
    chains,
    direct,
    evidence,
    filters,
    interfaces,
    learning,
    panels,
    variates,
)
from benchmarks.harness import Case


def cases(large: bool, particles: str | None = None) -> Iterator[Case]:
    """`large` adds an accelerator's sizes. `particles` is an interpreter that has that package."""
    yield from accuracy.cases()
    for module in (filters, variates, direct, chains, panels):
        yield from module.cases(large)
    yield from learning.cases(large, particles)
    yield from evidence.cases(particles)
    yield from interfaces.cases()
