import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from tests.exact import ROOT

# Workers that each keep to one core finish a quarter sooner than workers that share them all.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % len(cores) :: count])
os.environ["MPLBACKEND"] = "Agg"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Keep the collector from walking every imported module, again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture
def key():
    return jax.random.key(20270102)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def reference():
    """The path of a public data set. Their licences keep them out of the repository."""
    folder = Path(os.environ.get("JAXSAMP_REFERENCE_DATA", ROOT.parent / "shared" / "data"))

    def find(name):
        if not (folder / name).exists():
            pytest.skip(f"{name} is not in JAXSAMP_REFERENCE_DATA")
        return folder / name

    return find


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_code():
    """Thousands of live executables would exhaust a process's memory maps."""
    yield
    jax.clear_caches()
    gc.collect()
