import json
import os
import signal
import socket
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsamp as js
from tests.exact import assert_same, keys, output_of, python
from tests.models import Y, linear


def one(key, p):
    run = js.particle_filter(key, linear, p["a"], Y, num_particles=20)
    return run, jax.random.key_data(key), p["n"] + 1


@pytest.mark.parametrize(("count", "chunk_size"), [(1, None), (7, None), (7, 2), (7, 100)])
def test_map_runs_is_vmap(count, chunk_size, capsys):
    args = keys(count), {"a": np.linspace(0, 1, count), "n": np.arange(count)}
    expected = jax.vmap(one)(*args)
    assert_same(js.map_runs(one, *args, chunk_size=chunk_size, progress=True), expected, 1e-4)
    assert f"{count}/{count}" in capsys.readouterr().err
    assert_same(
        jax.jit(lambda *a: js.map_runs(one, *a, chunk_size=chunk_size))(*args), expected, 1e-4
    )


def test_gradients_keys_and_no_runs():
    assert jax.grad(lambda a: js.map_runs(lambda x: a * x, [1, 2, 3], chunk_size=2).sum())(1.0) == 6
    assert js.map_runs(jax.random.split, keys(5), chunk_size=2).shape == (5, 2)
    assert js.map_runs(jnp.sin, np.zeros((0, 2))).shape == (0, 2)


def test_a_list_holds_runs_unless_it_could_as_well_hold_parts():
    parts = [np.arange(3.0), np.full(3, 10.0)]
    assert js.map_runs(jnp.sum, parts).tolist() == [3, 30]
    assert js.map_runs(sum, tuple(parts)).tolist() == [10, 11, 12]
    with pytest.raises(ValueError, match="either could count the runs"):
        js.map_runs(lambda p: sum(p["parts"]), {"parts": [x[:2] for x in parts]})


def test_mistakes():
    with pytest.raises(ValueError, match="leading axis"):
        js.map_runs(one, keys(3), {"a": 0.8, "n": np.arange(3)})
    with pytest.raises(ValueError, match="one length"):
        js.map_runs(jnp.add, np.zeros(2), np.zeros(3))
    with pytest.raises(ValueError, match=r"4,000\.0 GB.*Keep less"):
        js.map_runs(lambda x: x + jnp.zeros(10**6), np.zeros(10**6))


SETUP = """
    import json, os, sys, jax, numpy as np
    if hasattr(os, "sched_setaffinity"):  # undo the test worker's pinning
        os.sched_setaffinity(0, range(os.cpu_count()))
    devices, rank, hosts, port = map(int, sys.argv[1:])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    if hosts > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, hosts, rank, coordinator_bind_address=address)
    import jaxsamp as js
    from jaxsamp.distributions import Normal
    model = js.StateSpaceModel(
        lambda a: Normal(), lambda a, x, u: Normal(a * x), lambda a, x, u: Normal(x)
    )
"""
LAYOUT = """
    keys = jax.random.split(jax.random.key(0), 11)
    def one(key, a):
        return js.particle_filter(key, model, a, [1.0, 2.0], num_particles=10).log_likelihood
    found = [js.map_runs(one, keys, np.arange(11) / 10, chunk_size=size) for size in (None, 2)]
    for make, chains in ((js.metropolis, 6), (js.slice_sampler, 5)):
        kernel = make(lambda x: -(x**2).sum())
        sizes = {"num_samples": 9, "num_chains": chains, "num_warmup": 9}
        run = js.run_chains(keys[0], kernel, np.zeros(2), **sizes)
        found.append(js.check(run).samples)
    found.append(js.run_chains(keys[0], kernel, run.final, num_samples=9).samples)
    print("\\n" + json.dumps([jax.device_count(), *(np.asarray(x).tolist() for x in found)]))
"""


@pytest.mark.slow
def test_results_do_not_depend_on_devices_or_hosts():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    layouts = [(1, 0, 1), (3, 0, 1), (2, 0, 2), (2, 1, 2)]
    processes = [python(SETUP + LAYOUT, *layout, port) for layout in layouts]
    try:
        outputs = [output_of(process) for process in processes]
    finally:
        for process in processes:
            process.kill()
    results = [
        json.loads(next(x for x in text.splitlines() if x.endswith("]]"))) for text in outputs
    ]
    assert [result[0] for result in results] == [1, 3, 4, 4]
    for result in results[1:]:
        for found, expected in zip(result[1:], results[0][1:], strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's record of peak memory")
@pytest.mark.slow
def test_a_hundred_thousand_filters_fit_in_two_gigabytes():
    code = """
    keys = jax.random.split(jax.random.key(0), 100_000)
    def one(key):
        return js.particle_filter(key, model, 0.8, np.ones(5), num_particles=1024)
    js.check(js.map_runs(one, keys))
    print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
    """
    assert int(output_of(python(SETUP + code, 1, 0, 1, 0))) * 1024 < 2e9


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
@pytest.mark.parametrize(
    "call",
    [
        "js.map_runs(lambda k: js.particle_filter(k, model, 0.8, np.ones(2000), num_particles=999)"
        ".status, jax.random.split(key, 10**6))",
        "js.run_chains(key, js.metropolis(lambda x: -x**2), 0.0, num_samples=100, thin=10**7)",
        "js.particle_filter(key, model, 0.8, np.ones(10**6), num_particles=10**5)",
    ],
    ids=["map_runs", "run_chains", "particle_filter"],
)
@pytest.mark.slow
def test_ctrl_c_stops_a_long_run(call):
    code = f"""
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)
    key = jax.random.key(0)
    print("started", flush=True)
    try:
        jax.block_until_ready({call})
    except KeyboardInterrupt:
        print("interrupted")
    """
    process = python(SETUP + code, 1, 0, 1, 0)
    assert process.stdout.readline() == "started\n"
    time.sleep(5)
    process.send_signal(signal.SIGINT)
    assert "interrupted" in output_of(process, seconds=30)
