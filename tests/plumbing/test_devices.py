import json
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsamp as js
from jaxsamp._device import tricks
from jaxsamp._jax import batching, limits, memory
from jaxsamp._jax.programs import Program
from jaxsamp.distributions import Normal
from tests.exact import assert_same, keys, output_of, python


def model(transition):
    return js.StateSpaceModel(
        lambda a: Normal(jnp.zeros(2)), transition, lambda a, x, u: Normal(x.sum())
    )


def likelihood(key, model, length=3, a=0.5):
    return js.particle_filter(key, model, a, np.ones(length), num_particles=10).log_likelihood


def chains(key, density):
    return js.run_chains(key, js.metropolis(density), np.zeros(2), num_samples=9, num_warmup=9)


def equations(call, name):
    return [x for x, _ in Program(call).equations() if x.primitive.name == name]


@pytest.mark.parametrize(("chosen", "used"), [(None, "HIGHEST"), ("tensorfloat32", "HIGH")])
def test_products_have_full_precision_unless_the_user_chooses(chosen, used, key):
    def transition(a, x, u):
        return Normal((np.ones((7, 2)) @ x)[:2])

    calls = (
        lambda: likelihood(key, model(transition)),
        lambda: js.metropolis(lambda x: (np.ones((7, 2)) @ x).sum()).init(np.zeros(2)),
        lambda: js.map_runs(lambda x: np.ones((7, 2)) @ x, np.ones((3, 2))),
    )
    for call in calls:
        with jax.default_matmul_precision(chosen):
            products = equations(call, "dot_general")
        users = [x for x in products if any(y.aval.shape[:2] == (7, 2) for y in x.invars)]
        assert {x.params["precision"][0].name for x in users} == {used}


def test_rank_promotion_is_refused_only_in_the_users_code(key):
    slope = jax.grad(lambda a: likelihood(key, model(lambda a, x, u: Normal(a * x)), a=a))
    with jax.numpy_rank_promotion("raise"):
        jax.eval_shape(lambda: (slope(0.5), chains(key, lambda x: -(x**2).sum())))
        with pytest.raises(ValueError, match="rank_promotion"):
            chains(key, lambda x: -((x - jnp.ones((3, 2))) ** 2).sum())


def test_shard_map_is_told_not_to_check():
    mesh, rows = jax.sharding.Mesh(np.array(jax.devices()[:1]), "i"), jax.P("i")
    run = jax.vmap(lambda key: chains(key, lambda x: -(x**2).sum()).samples)
    with pytest.raises(TypeError, match="To call jaxsamp inside"):
        jax.eval_shape(jax.shard_map(run, mesh=mesh, in_specs=rows, out_specs=rows), keys(2))


def test_an_accelerators_chunk_is_what_the_compiler_says_will_fit(monkeypatch):
    def one(key):  # eighty arrays of one size, which are all held at once
        parts = [jnp.sort(jax.random.uniform(key, (1000,)) + i) for i in range(2)]
        return jax.lax.fori_loop(0, 3, lambda _, xs: [*xs[1:], xs[0] * xs[1] / 2], parts * 40)[-1][
            0
        ]

    needs, needed_by, expected = [], memory.needed_by, jax.vmap(one)(keys(16))
    monkeypatch.setattr(tricks, "on_cpu", lambda: False)
    monkeypatch.setattr(memory, "capacity", lambda: 2_500_000)
    monkeypatch.setattr(memory, "needed_by", lambda run: needs.append(needed_by(run)) or needs[-1])
    assert_same(js.map_runs(one, keys(16)), expected, 1e-5)
    assert needs[0] > 2_500_000 > needs[-1] > 1_000_000


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": "5000",
                "job/step/memory.max": "max",
                "job/cpu.max": "max 100000",
                "job/step/cpu.max": "50000 100000",
            },
        ),
        (
            "3:cpu,cpuacct:/outside\n2:memory:/outside",
            {
                "memory/memory.limit_in_bytes": "5000",
                "cpu/cpu.cfs_quota_us": "100000",
                "cpu/cpu.cfs_period_us": "100000",
                "cpu/outside/cpu.cfs_quota_us": "-1",
                "cpu/outside/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_a_containers_limits_count(membership, files, tmp_path, monkeypatch):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "_GROUPS", tmp_path)
    monkeypatch.setattr(limits, "_core_quotas", limits._core_quotas.__wrapped__)
    assert (limits.host_memory(), limits._core_quotas(), batching.cores()) == (5000, [1], 1)


def test_only_a_light_kernel_is_unrolled(key):
    def unrolling(kernel):
        with tricks.only({"unroll"}):
            scans = equations(lambda: kernel.steps(keys(9), None, kernel.init(0.0)), "scan")
        return max(x.params["unroll"] for x in scans)

    assert unrolling(js.metropolis(lambda x: -(x**2), step_size=1)) == 9
    assert unrolling(js.nuts(lambda x: -(x**2))) == 1


def test_more_pieces_of_a_filter_are_no_more_tracing(key, monkeypatch):
    calls = []
    counted = model(lambda a, x, u: calls.append(1) or Normal(a * x))

    def count(length):
        calls.clear()
        likelihood(key, counted, length)
        return len(calls)

    monkeypatch.setattr("jaxsamp.filtering.filter._PIECE", 20)
    count(10), count(40)  # the first call of each length traces the whole filter
    assert count(10) == count(40)


SETUP = """
    import json, sys, time, jax, jax.numpy as jnp, numpy as np
    from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
    rank, hosts, port = map(int, sys.argv[1:])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 // hosts)
    if hosts > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, hosts, rank, coordinator_bind_address=address)
    import jaxsamp as js
    key = jax.random.key(0)
    keys = jax.random.split(key, 4)
"""


@pytest.mark.slow
def test_two_devices_take_arrays_from_anywhere():
    code = """
    from jaxsamp.distributions import Normal
    def work(scale, keys):
        model = js.StateSpaceModel(
            lambda a: Normal(scale), lambda a, x, u: Normal(a * x), lambda a, x, u: Normal(x.sum())
        )
        def one(key):
            return js.particle_filter(key, model, 0.5, np.ones(3), num_particles=9).log_likelihood
        kernel = js.metropolis(lambda x: -(scale * x**2).sum(), step_size=scale[0])
        samples = js.run_chains(key, kernel, scale, num_samples=9, num_warmup=9).samples
        return one, js.map_runs(one, keys) + scale[0], samples + scale

    one, *expected = work(jnp.ones(2), keys)
    def check(_, *found):
        for x, y in zip(found, expected):
            np.testing.assert_allclose(x, y, atol=1e-3)

    check(*work(js.map_runs(jnp.exp, np.zeros(2)), keys))
    check(*work(jax.device_put(jnp.ones(2), jax.devices()[1]), keys))
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("i",), axis_types=(kind,))
        with jax.set_mesh(mesh):
            check(*work(jnp.ones(2), jax.device_put(keys, P("i"))))
    with jax.set_mesh(mesh):  # warm-up pools over chains whose types name that mesh
        scale = jnp.ones(2)
        tuned = js.metropolis(lambda x: -(scale * x**2).sum())
        js.run_chains(key, tuned, scale, num_samples=1, num_warmup=9)
        loose = jax.sharding.auto_axes(one, out_sharding=P())
        check(one, jax.jit(jax.vmap(loose))(jax.device_put(keys, P("i"))) + 1)
    layout = {"mesh": mesh, "in_specs": P("i"), "out_specs": P("i"), "check_vma": False}
    sharded = jax.device_put(keys, NamedSharding(mesh, P("i")))
    check(one, jax.jit(jax.shard_map(jax.vmap(one), **layout))(sharded) + 1)
    """
    output_of(python(SETUP + code, 0, 1, 0))


@pytest.mark.slow
def test_chains_need_no_traffic_after_warm_up(tmp_path, monkeypatch):
    code = """
    import pathlib, re
    def draws(count, warmup):
        kernel = js.slice_sampler(lambda x: -(x**2).sum())
        sizes = {"num_chains": count, "num_warmup": warmup, "num_samples": 50}
        return js.run_chains(key, kernel, np.zeros(2), **sizes).samples

    spread = [draws(4, 0)]
    programs = [x.read_text() for x in pathlib.Path(FOLDER).glob("*after_optimizations.txt")]
    assert any("f32[2,50,2]" in x and "while(" in x for x in programs)
    assert not any(re.search("all-(gather|reduce|to-all)|collective-permute", x) for x in programs)
    spread += [draws(3, 0), draws(1, 0), draws(4, 3)]
    with jax.default_device(jax.devices()[0]):
        for x, y in zip(spread, [draws(4, 0), draws(3, 0), draws(1, 0), draws(4, 3)]):
            np.testing.assert_allclose(x, y, atol=1e-3)
    """
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to={tmp_path}")
    output_of(python(SETUP + code.replace("FOLDER", repr(str(tmp_path))), 0, 1, 0))


@pytest.mark.slow
def test_a_slow_host_keeps_the_same_schedule():
    code = """
    from jaxsamp._jax import loops
    from jaxsamp.mcmc import chains as module
    pieces = []
    def iterate(advance, *args):
        def slowed(trace, state, start, stop):
            pieces.append(stop)
            result = jax.block_until_ready(advance(trace, state, start, stop))
            time.sleep(0.2 * rank)
            return result
        return loops.iterate(slowed, *args)
    module.iterate = iterate

    mesh = jax.make_mesh((2,), ("i",))
    halves = jax.make_array_from_process_local_data(NamedSharding(mesh, P("i")), np.ones(1) * rank)
    scale = js.map_runs(lambda x: x + 1, halves)
    kernel = js.metropolis(lambda x: -(scale * x**2).sum())
    run = js.run_chains(key, kernel, scale, num_samples=9, num_warmup=1000)
    print("\\n" + json.dumps([pieces, scale.tolist(), run.samples.tolist()]))
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = [python(SETUP + code, rank, 2, port) for rank in range(2)]
    try:
        outputs = [output_of(process, 120) for process in processes]
    finally:
        for process in processes:
            process.kill()
    fast, slow = (json.loads(next(x for x in y.splitlines() if x.endswith("]]"))) for y in outputs)
    assert fast == slow
    assert len(fast[0]) > 3 and fast[1] == [1, 2] and np.isfinite(fast[2]).all()
