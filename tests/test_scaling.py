"""Long graphs compile without recursion, and with work in proportion to their length."""

import cProfile
import pstats

import numpy as np

import hal
import hal.array_api as xp


def chain(nodes):
    """A graph in which no two stretches are alike, and what it gives for 0 to 7."""
    rng, graph = np.random.default_rng(0), hal.Graph()
    y, expected = graph.input((8,), "u4"), np.arange(8, dtype="u4")
    for _ in range(nodes // 2):
        name, number = ("add", "mul", "xor")[rng.integers(3)], int(rng.integers(1 << 30)) | 1
        y = graph.elementwise(name, y, number)
        expected = {"add": np.add, "mul": np.multiply, "xor": np.bitwise_xor}[name](
            expected, np.uint32(number)
        )
    graph.output(y)
    return graph, expected


def calls_to_compile(nodes):
    graph, expected = chain(nodes)
    with cProfile.Profile() as profile:
        executable = hal.compile(graph)
    (result,) = executable.run(hal.device().upload(np.arange(8, dtype="u4")))
    np.testing.assert_array_equal(result.numpy(), expected)
    return pstats.Stats(profile).total_calls


def test_a_20000_node_chain_takes_linear_work():
    calls_to_compile(10)
    assert calls_to_compile(20_000) < 4.4 * calls_to_compile(5_000)


def test_long_chains_of_arrays():
    def steps(x):
        for i in range(5_000):
            x = (x + 1)[::-1] if i % 2 else xp.reshape(x * -1, (2, 3)).T.T.reshape(6)
        return x

    expected = np.arange(6)
    for i in range(5_000):
        expected = (expected + 1)[::-1] if i % 2 else -expected
    assert steps(xp.arange(6)).tolist() == hal.jit(steps)(xp.arange(6)).tolist() == expected.tolist()


def test_a_long_chain_of_writes():
    x = xp.zeros(3000, dtype=xp.int64)
    for i in range(1, 3000):
        x[i] = x[i - 1] + 2
    assert x.tolist() == list(range(0, 6000, 2))


def test_a_new_size_takes_work_in_proportion_to_the_launches():
    def calls_for_a_new_size(layers):
        g, device = hal.Graph(), hal.device()
        y = g.take(g.input((9,), "f4"), g.input((g.symbol("n"),), "i8"))
        for _ in range(layers):
            g.output(y := g.scan("max", g.add(y, 1), 0))
        executable, table = hal.compile(g), device.upload(np.arange(9, dtype="f4"))
        executable.run(table, device.upload(np.arange(5)))
        with cProfile.Profile() as profile:
            results = executable.run(table, device.upload(np.arange(6)))
        assert results[-1].numpy().tolist() == list(range(layers, layers + 6))
        return pstats.Stats(profile).total_calls

    assert calls_for_a_new_size(160) < 4.4 * calls_for_a_new_size(40)
