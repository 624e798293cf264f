"""hal.jax.jit against jax.jit: calling conventions, memory, control flow and whole models."""

import functools
import gc

import numpy as np
import pytest

import hal

jax = pytest.importorskip("jax")
from jax import lax  # noqa: E402
from jax import numpy as jnp  # noqa: E402

import hal.jax  # noqa: E402
from tests.jax_cases import CASES, assert_same, check, normal, reference  # noqa: E402


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def block(p, x, heads=4):
    batch, tokens, width = x.shape
    q, k, v = jnp.unstack((layer_norm(x) * p["gain"] @ p["qkv"]).reshape(batch, tokens, 3, heads, -1), axis=2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(width / heads)
    weights = jax.nn.softmax(jnp.where(jnp.tri(tokens, dtype=bool), scores, -jnp.inf))
    x = x + jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ p["out"]
    return x + jax.nn.gelu(layer_norm(x) @ p["up"] + p["bias"]) @ p["down"]


def parameters(width):
    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    weights = {name: normal(m * width, n * width) / np.sqrt(m * width) for name, (m, n) in shapes.items()}
    return {**weights, "gain": normal(width), "bias": normal(4 * width)}


def test_a_transformer_block_and_its_gradient():
    def both(p, x):
        y, pullback = jax.vjp(block, p, x)
        return y, pullback(jnp.cos(y) / y.shape[1])

    check(both, parameters(64), normal(2, 24, 64), tolerance=2e-5)


def test_a_training_step_with_scanned_layers_dropout_and_an_embedding():
    def loss(p, tokens, key):
        def layer(x, inputs):
            weight, key = inputs
            return x + jnp.tanh(x @ weight) * jax.random.bernoulli(key, 0.9, x.shape), None

        x, _ = lax.scan(jax.checkpoint(layer), p["table"][tokens], (p["layers"], jax.random.split(key, 20)))
        return -jnp.take_along_axis(jax.nn.log_softmax(x @ p["table"].T), tokens[:, None], 1).mean()

    p = {"table": normal(11, 8) / 3, "layers": normal(20, 8, 8) / 20}
    check(jax.value_and_grad(loss), p, jnp.array([3, 1, 3, 10, 0]), jax.random.key(1))


def test_pytrees_static_arguments_and_the_cache():
    def f(tree, how, *, times):
        return {
            "y": getattr(jnp, how[0])(tree["x"]) * tree["scale"] * times,
            "none": None,
            "same": [tree["x"]] * 2,
        }

    ours = hal.jax.jit(static_argnums=1, static_argnames="times")(f)
    x = np.arange(3.0)  # float64, which JAX narrows
    for how, traces in (("sin", 1), ("sin", 0), ("cos", 1)):
        tree, before = {"x": x, "scale": 2.5 + traces}, hal.metrics().traces
        want = jax.jit(f, static_argnums=1, static_argnames="times")(tree, (how,), times=2)
        assert_same(ours(tree, (how,), times=2), want)
        assert hal.metrics().traces - before == traces


def test_settings_are_part_of_the_signature():
    f = hal.jax.jit(lambda x: x / 3)
    assert f(1).dtype == "float32"
    before = hal.metrics().traces
    with jax.disable_jit():
        assert (f(jnp.full(2, 6)).tolist(), hal.metrics().traces) == ([2, 2], before)
    with jax.enable_x64(True):
        assert f(1).item() == pytest.approx(1 / 3, abs=1e-16)


def test_new_shapes_stop_compiling():
    def f(x):
        return jax.nn.softmax(x @ x.T).sum(0)

    ours, counts = hal.jax.jit(f), []
    for n in range(5, 12):
        x = np.asarray(normal(n, 3))
        exponentials = np.exp(x @ x.T)
        np.testing.assert_allclose(ours(x), (exponentials / exponentials.sum(1, keepdims=True)).sum(0), 1e-5)
        counts.append(hal.metrics().compiles)
    assert counts[-1] == counts[2]


def test_arguments_of_any_layout_and_captured_arrays():
    captured, weight = np.arange(12, dtype="float32").reshape(4, 3), normal(3, 5)
    want = (captured[::-1] + captured) @ np.asarray(weight)
    f = hal.jax.jit(lambda x: (x + captured) @ weight)
    unaligned = np.frombuffer(b"?" + captured[::-1].tobytes(), "float32", offset=1).reshape(4, 3)
    given = [captured.copy()[::-1], np.asfortranarray(captured[::-1]), unaligned]
    assert_same(f(given[0]), want)
    captured[:] = 0  # as with jax.jit, the trace has a snapshot
    for x in given:
        assert_same(f(x), want)


def test_memory_is_shared_or_uploaded_once_and_then_freed():
    f, x = hal.jax.jit(lambda x: x + 1), normal(1000, 100)
    f(x)
    gc.collect()
    before = hal.metrics()
    y = f(f(x))
    copies = hal.metrics().transfers - before.transfers
    assert copies == (
        0 if hal.device().info.dlpack == x.__dlpack_device__() or hal.device().info.dlpack == (1, 0) else 2
    )
    f(-x)  # would take y's memory, had it gone back to the pool
    assert_same(y, x + 1 + 1)
    del y
    gc.collect()
    jax.device_put(0.0).block_until_ready()  # JAX lets go of host memory at its next call
    assert hal.metrics().bytes_in_use <= before.bytes_in_use


def test_constants_are_held_once_and_freed_with_the_function():
    gc.collect()
    key, before = jax.random.key(0), hal.metrics().bytes_in_use
    weight = np.ones((300, 300), "float32")
    with jax.checking_leaks():
        f = hal.jax.jit(lambda x: (x @ weight).sum() + jax.random.uniform(key))
        held = []
        for n in range(8, 14):
            assert_same(f(np.zeros((n, 300))), jax.random.uniform(key))
            held.append(hal.metrics().bytes_in_use - before)
    assert weight.nbytes <= held[-1] < held[1] + weight.nbytes
    del f
    gc.collect()
    assert hal.metrics().bytes_in_use < before + weight.nbytes


def test_sharing_through_dlpack_as_on_a_gpu(monkeypatch):
    if hal.device().info.dlpack != normal(1).__dlpack_device__():
        pytest.skip("JAX's arrays are not on hal's device")
    monkeypatch.setattr(hal.jax.arrays, "_HOST", None)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    arrays = [normal(3, 1, 4), normal(5, dtype="bfloat16"), normal(2) > 0, normal(), normal(0, 2)]
    before = hal.metrics().transfers
    check(lambda arrays: [jnp.flip(x) for x in arrays], arrays)
    assert hal.metrics().transfers == before


def test_a_deleted_argument_raises():
    f, x = hal.jax.jit(jnp.sin), normal(3)
    f(x)
    x.delete()
    with pytest.raises(RuntimeError, match="deleted"):
        f(x)


def test_transformations_from_outside():
    def f(x, n):
        return hal.jax.jit(jnp.sin)(x * n).sum()

    ours, x = hal.jax.jit(f), normal(3)
    before = hal.metrics().launches
    assert_same(jax.grad(ours)(x, 2), 2 * jnp.cos(2 * x))
    assert hal.metrics().launches >= before + 2
    assert_same(jax.grad(jax.grad(ours))(0.5, 2), -4 * jnp.sin(1.0))
    for outer in (jax.jit(ours), jax.vmap(ours, (0, None)), jax.vmap(jax.grad(ours), (0, None))):
        with pytest.raises(hal.TraceError, match="put other transformations inside"):
            outer(x, 2)
    with pytest.raises(hal.TraceError, match="pass it as an argument"):
        jax.grad(lambda y: hal.jax.jit(lambda: y * 2)())(1.0)


def test_all_that_is_missing_is_named():
    def f(x):
        jax.debug.print("{}", x)
        return lax.cond(x[0, 0] > 0, lambda: jnp.linalg.eigh(x)[1], lambda: x.at[x.argmax(0)].apply(jnp.sin))

    with pytest.raises(
        NotImplementedError, match=r"run f, which uses: debug_\w+, eigh, scatter \(a function"
    ):
        hal.jax.jit(f)(normal(2, 2))
    with pytest.raises(NotImplementedError, match="int4"):
        hal.jax.jit(lambda x: x.astype(jnp.int4))(1)
    with pytest.raises(NotImplementedError, match="rbg"):
        hal.jax.jit(jax.random.normal)(jax.random.key(0, impl="rbg"))
    with pytest.raises(hal.DeviceNotFoundError):
        hal.jax.jit(jnp.sin, device="nowhere")(1.0)


@pytest.mark.parametrize("length", [0, 3, 40, 4200])
def test_scan(length):
    def f(start, xs):
        def step(carry, x):
            return (carry[0] * 0.5 + x, carry[1] + 1), {"y": carry[0] - start, "count": carry[1]}

        return lax.scan(step, (start, 0), xs, reverse=length != 40)

    check(f, normal(2), normal(length, 2))


def collatz(n):
    return lax.while_loop(
        lambda s: s[0] > 1, lambda s: (jnp.where(s[0] % 2, 3 * s[0] + 1, s[0] // 2), s[1] + 1), (n, 0)
    )[1]


def test_branches_and_loops_inside_each_other():
    weight = normal(4, 4) / 4

    def f(n, x):
        y = jnp.tanh(x @ weight)  # needed before, in and after the loops
        a, b = lax.fori_loop(0, n, lambda i, pair: (pair[1] + y, pair[0] @ weight + collatz(i)), (x, y))
        return [
            a + y,
            b,
            jax.vmap(collatz)(jnp.arange(6) + n),
            lax.map(collatz, jnp.arange(3) * n),
            lax.cond(n > 2, collatz, lambda n: -n, n),
            lax.switch(n - 1, [jnp.sin, lambda x: x, lambda x: lax.cond(x[0] > 0, jnp.exp, jnp.cos, x)], x),
        ]

    ours, x = hal.jax.jit(f), normal(4)
    for n in (0, 2, 7):
        assert_same(ours(n, x), reference(f, n, x))
    assert_same(x, normal(4))


def test_custom_derivatives_and_integer_tangents():
    @functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
    def clipped(x, limit):
        return x

    clipped.defvjp(lambda x, limit: (x, None), lambda limit, _, g: (jnp.clip(g, -limit, limit),))
    gradient = jax.grad(lambda x, n: (jax.nn.relu(clipped(x, 0.5)) ** 3 * n).sum(), (0, 1), allow_int=True)
    check(lambda x, n: (gradient(x, n), clipped(x, 1), jax.hessian(lambda x: jnp.prod(x))(x)), normal(5), 3)


@pytest.mark.parametrize("case", CASES)
def test_primitives(case):
    case()
