"""The core's SIMT schedules at their edges. With HAL_DEVICE set to a GPU, they run on it."""

import functools
import math
import random

import numpy as np
import pytest

import hal
import hal.array_api as xp
from hal import blas, nn
from hal.schedules import simt as schedules
from hal.schedules.collector import Collector
from hal.schedules.simt import attention, contractions, peeling, registers, skinny, small, transposes
from hal.schedules.simt.small import direct
from tests.gpu_cases import (
    BF16,
    assert_close,
    check_attention,
    check_exactly,
    integers,
    normal,
    run,
    softmax,
    wide,
)
from tests.schedule_cases import Case


@pytest.fixture
def reaches(monkeypatch):
    """Makes the test fail unless that method is called."""
    calls = {}

    def watch(owner, name):
        method, calls[name] = getattr(owner, name), 0

        def counted(*args):
            calls[name] += 1
            return method(*args)

        monkeypatch.setattr(owner, name, counted)

    yield watch
    assert all(calls.values())


@pytest.fixture
def five_parts(monkeypatch):
    """Splits the keys of any attention."""
    plain = Collector.choose_one
    monkeypatch.setattr(
        Collector,
        "choose_one",
        lambda out, name, *args: 5 if "attention" in name else plain(out, name, *args),
    )


@pytest.fixture
def core_only(monkeypatch):
    monkeypatch.setattr(
        schedules, "schedule", lambda *args, plain=schedules.schedule: plain(*args[:3], lambda *_: None)
    )


@pytest.mark.parametrize(
    ("dtype", "heads", "queries", "keys", "features", "outputs", "causal"),
    [
        ("f4", (2, 2), 64, 128, 64, 64, False),
        ("f4", (4, 2), 130, 131, 20, 128, True),
        ("f8", (1, 1), 70, 45, 33, 7, True),
        (BF16, (2, 1), 100, 203, 64, 80, False),
        ("f2", (1, 1), 129, 192, 128, 32, True),
    ],
)
def test_attention(simt, reaches, core_only, dtype, heads, queries, keys, features, outputs, causal):
    reaches(attention._Block, "run")
    assert check_attention(simt, dtype, heads, queries, keys, features, outputs, causal) == 1


def test_attention_survives_hidden_tiles(simt, reaches):
    reaches(attention._Block, "run")
    bias = normal("f4", 40, 300)
    bias[0], bias[1, :200], bias[2, 10:], bias[3, 7], bias[4, 290] = -np.inf, -np.inf, -np.inf, 3e10, np.nan
    check_attention(simt, "f4", (1, 1), 40, 300, 16, 16, mask=bias, dynamic={1: 2, 2: 2, 3: 1})


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "features", "causal", "dynamic"),
    [
        (BF16, 1, 1100, 128, False, {}),
        ("f2", 19, 701, 64, False, {}),
        (BF16, 3, 1030, 32, True, {1: 2, 2: 2}),
        ("f4", 1, 700, 20, False, {}),
    ],
)
def test_attention_with_split_keys(
    hopper, request, five_parts, own, dtype, queries, keys, features, causal, dynamic
):
    """Causal queries leave all but one part spare."""
    if not own:
        request.getfixturevalue("core_only")
    shape = queries, keys, features, features
    assert check_attention(hopper, dtype, (1, 1) if causal else (4, 1), *shape, causal, dynamic=dynamic) == 2


@pytest.mark.parametrize("dtype", [BF16, "f4"])
def test_split_keys_survive_hidden_parts(hopper, five_parts, dtype):
    bias = normal("f4", 6, 900)
    bias[0], bias[1, :700], bias[2, 10:], bias[3, 7], bias[4, 890] = -np.inf, -np.inf, -np.inf, 3e10, np.nan
    bias[5], bias[5, 400] = -3e38, -1e38
    assert check_attention(hopper, dtype, (1, 1), 6, 900, 32, 32, mask=bias.astype(dtype)) == 2


@pytest.mark.parametrize("dtype", [BF16, "f4"])
@pytest.mark.parametrize(("length", "dynamic"), [(199, {}), (262, {}), (203, {0: 1, 1: 0})])
def test_map_of_misaligned_rows(simt, reaches, dtype, length, dynamic):
    reaches(peeling.Peeled, "end")
    arrays = integers(dtype, 50 * simt.info.target.cores + 1, length), integers(dtype, length)
    assert check_exactly(simt, lambda _, x, b: x * 3 + b, *arrays, dynamic=dynamic) == 1


@pytest.mark.parametrize("dtype", [BF16, "f4", "f8", "i4"])
def test_small_products_whose_sizes_vary(simt, reaches, dtype):
    reaches(direct, "_tile")
    count, every = simt.info.target.cores + 1, dict.fromkeys(range(3), (1, 2))
    for m, n, k in [(33, 31, 29), (5, 64, 2)]:
        arrays = (integers(dtype, count, *shape) for shape in ((m, k), (k, n), (m, n)))
        assert check_exactly(simt, lambda _, a, b, c: a @ b + c, *arrays, dynamic=every) == 1


@pytest.mark.parametrize(("m", "n", "k"), [(12, 16, 20), (13, 15, 17)])
def test_small_complex_products_in_place(simt, reaches, m, n, k):
    reaches(direct, "_tile")
    count = simt.info.target.cores
    a, b, c = (integers("f4", count, x, 2 * y).view("c8") for x, y in ((m, k), (k, n), (m, n)))
    (result,), _ = run(simt, lambda a, b, c: blas.gemm(a, b, c, 2j, 3.0), a, b, c)
    np.testing.assert_array_equal(result, 2j * a @ b + 3 * c)


def test_attention_between_other_stages(simt, reaches):
    def block(x, w, k, v):
        return nn.layer_norm(nn.softmax(xp.tanh(x @ w) @ k.mT) @ v)

    reaches(attention._Block, "run")
    arrays = [normal("f4", *shape) / 2 for shape in [(2, 90, 24), (24, 16), (2, 70, 16), (2, 70, 32)]]
    x, w, k, v = wide(arrays)
    y = softmax(np.tanh(x @ w) @ k.mT) @ v
    truth = (y - y.mean(-1, keepdims=True)) / np.sqrt(y.var(-1, keepdims=True) + 1e-5)
    assert_close(run(simt, block, *arrays)[0][0], truth)


def test_weights_that_are_used_again_or_never_normalised(simt):
    def both(q, k, v):
        scores = q @ k.mT
        weights = xp.exp(scores - xp.max(scores, axis=-1, keepdims=True))
        return weights @ v, nn.softmax(0.5 * (q @ v.mT)) @ k, nn.softmax(0.5 * (q @ v.mT))

    arrays = [normal("f4", 2, 70, 16, seed=i) / 2 for i in range(3)]
    q, k, v = wide(arrays)
    scores, weights = q @ k.mT, softmax(0.5 * (q @ v.mT))
    truths = np.exp(scores - scores.max(-1, keepdims=True)) @ v, weights @ k, weights
    for result, truth in zip(run(simt, both, *arrays)[0], truths):
        assert_close(result, truth)


@pytest.mark.parametrize(
    ("dtype", "length"),
    [("f4", 5), ("f4", 259), ("f4", 8200), (BF16, 768), (BF16, 771), ("f2", 4104), ("f8", 1000)],
)
def test_rows_in_registers(simt, reaches, dtype, length):
    reaches(registers._HeldRows, "emit")
    x = normal(dtype, simt.info.target.cores + 3, length) * np.asarray(4, dtype)
    x[0], x[1, :-2], x[2, 3] = -np.inf, -np.inf, np.nan
    (weights, peaks), launches = run(simt, lambda x: (nn.softmax(x), xp.max(x, axis=1)), x)
    truth = softmax(x.astype("f8"))
    eps, tiny = {2: (2.0**-8, 2.0**-24), 4: (4e-6, 0), 8: (1e-14, 0)}[x.itemsize]
    np.testing.assert_allclose(weights.astype("f8"), truth, rtol=eps * 1.01, atol=tiny)
    np.testing.assert_array_equal(peaks.astype("f8"), x.astype("f8").max(1))
    assert launches == 1


def test_rows_in_registers_updated_in_place(simt, reaches):
    def centre(xp, x, y):
        x -= xp.max(y, axis=1, keepdims=True) + y
        return x

    reaches(registers._HeldRows, "emit")
    check_exactly(simt, centre, integers("f4", 301, 100), integers("f4", 301, 100)[::-1].copy())


@pytest.mark.parametrize(
    ("dtype", "m", "n", "k"),
    [
        ("f4", 16, 16, 16),
        ("f8", 33, 33, 33),
        (BF16, 5, 50, 9),
        ("i4", 21, 6, 70),
        (BF16, 64, 64, 40),
        ("f4", 33, 31, 29),
    ],
)
def test_batches_of_small_products(simt, reaches, dtype, m, n, k):
    reaches(small.Batch, "emit")
    batch = simt.info.target.cores + 3
    a, b, c = integers(dtype, batch, 2, m, k), integers(dtype, batch, 2, n, k), integers(dtype, n)
    assert check_exactly(simt, lambda _, a, b, c: a @ b.mT + c, a, b, c) == 1
    a, b = (x.mT.reshape(-1, k, count)[1:].copy() for x, count in ((a, m), (b, n)))
    if dtype != "i4":
        a[1], b[1] = np.nan, np.inf  # which its neighbours in shared memory must not see
    with np.errstate(invalid="ignore"):
        assert check_exactly(simt, lambda _, a, b: a.mT @ b, a, b) == 1


@pytest.mark.parametrize(("dtype", "n", "k"), [(BF16, 32, 32), ("f4", 23, 29), ("f8", 3, 64)])
@pytest.mark.parametrize("dynamic", [{}, {0: 0, 2: 0}])
def test_tall_products_go_as_batches(simt, reaches, dtype, n, k, dynamic):
    reaches(small.Batch, "emit")
    m = 32 * 8 * simt.info.target.cores + 5 * n
    arrays = integers(dtype, m, k), integers(dtype, k, n), integers(dtype, m, n)
    assert check_exactly(simt, lambda _, a, b, c: a @ b + c, *arrays, dynamic=dynamic) == 1


@pytest.mark.parametrize(
    ("dtype", "m", "n", "k"), [(BF16, 5, 70, 1024), ("i1", 37, 33, 656), ("f2", 17, 64, 264)]
)
def test_few_rows_load_their_fragments(simt, reaches, core_only, dtype, m, n, k):
    def layer(xp, x, w, bias):
        return x @ xp.astype(w, x.dtype).mT + bias

    reaches(skinny._Skinny, "emit")
    wide = BF16 if dtype == "i1" else dtype
    assert check_exactly(simt, layer, integers(wide, m, k), integers(dtype, n, k), integers(wide, n)) == 1


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("dtype", [BF16, "f4", "f8"])
def test_tiled_products_in_every_layout(simt, core_only, monkeypatch, dtype, turns):
    (height, width), (m, n, k) = (
        [(128, 64), (32, 128), (64, 32), (16, 64)][turns],
        (136 + turns // 3, 152, 296),
    )
    monkeypatch.setattr(
        contractions, "choose_tile", lambda *args: (contractions.multiplier_for(*args, height, width), 1)
    )
    a, b = (
        integers(dtype, *(m, k)[:: -1 if turns & 1 else 1]),
        integers(dtype, *(k, n)[:: -1 if turns & 2 else 1]),
    )
    check_exactly(simt, lambda _, a, b: (a.mT if turns & 1 else a) @ (b.mT if turns & 2 else b), a, b)


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("dtype", ["i1", "u1"])
def test_bytes_into_int32(simt, core_only, dtype, turned):
    def product(xp, a, b):
        return xp.astype(a, xp.int32) @ xp.astype(b.mT if turned else b, xp.int32)

    a, b = np.random.default_rng(0).integers(0, 256, (2, 150, 150)).astype(dtype)
    check_exactly(simt, product, a[:70], b)


@pytest.mark.parametrize("dynamic", [{}, {0: 1}])
@pytest.mark.parametrize("length", [1, 100, 1024, 1025, 4097, 17_000])
def test_sorts_are_stable(simt, length, dynamic):
    x = (normal("f4", 2, length) * 8).round()
    (values, positions), _ = run(
        simt, lambda x: (xp.sort(x), xp.argsort(x, descending=True)), x, dynamic=dynamic
    )
    np.testing.assert_array_equal(values, np.sort(x))
    np.testing.assert_array_equal(positions, np.argsort(-x, stable=True))


@pytest.mark.parametrize("n", [4, 32])
def test_exchanges_of_few_doubles(simt, n):
    a, x = (integers("f8", *shape).view("c16") for shape in ((n, 2 * n), (2 * n,)))
    whole = np.triu(a, 1) + np.triu(a, 1).conj().T + np.diag(a.diagonal().real)
    (result,), _ = run(simt, blas.hemv, a, x, 0 * x)
    np.testing.assert_array_equal(result, whole @ x)


def test_maps_in_strips(simt):
    x = integers("f4", 3, 67, 40 * simt.info.target.cores + 1)
    check_exactly(simt, lambda _, x: x[:, 2:, 1:-1] - x[:, :-2, 2:] + x[:, 1:-1, :-2], x)


@pytest.mark.parametrize("dtype", [BF16, "f8"])
def test_transposes_turn_in_shared_memory(simt, reaches, dtype):
    reaches(transposes.Turning, "emit")
    x = integers(dtype, 2, 67, 40 * simt.info.target.cores + 1)
    check_exactly(simt, lambda _, x, y: x.mT + y, x, x.reshape(x.mT.shape))


def test_a_variance_of_much_data_takes_one_pass(simt):
    target = simt.info.target
    if "float64" not in target.native:
        pytest.skip("float64 is slow on this device")
    x = normal("f4", target.cache_bytes[2] // 4 // 64 + 1, 64)
    x[:, 0] += 30_000
    x[0, 1], x[:, 2], x[5, 3], x[0, 4], x[7, 5] = 1e7, 0.1, np.inf, np.nan, 1e30
    (mean, variance), launches = run(simt, lambda x: (xp.mean(x, axis=0), xp.var(x, axis=0)), x)
    with np.errstate(all="ignore"):
        truth = np.square(x - mean.astype("f8")).mean(0).astype("f4")
    np.testing.assert_allclose(variance, truth, rtol=4 * 2.0**-24)
    assert launches == run(simt, lambda x: xp.mean(x, axis=0), x)[1]


def test_approximations_keep_their_bounds(simt):
    x = np.arange(1 << 16, dtype="u2").view(BF16)
    with np.errstate(all="ignore"):
        exact = x.astype("f8")
        truths = exact / (1 + np.exp(-exact)), 3 * np.tanh(exact), 1 / np.sqrt(exact)
        results, _ = run(simt, lambda x: (nn.silu(x), 3 * xp.tanh(x), nn.rsqrt(xp.astype(x, xp.float32))), x)
        for result, truth, error in zip(results, truths, (2.0**-8 + 2.0**-15, 3 * 2.0**-9, 1.5 * 2.0**-23)):
            np.testing.assert_allclose(result.astype("f8"), truth, rtol=error, atol=math.ldexp(1, -133))


@pytest.mark.parametrize("seed", range(12))
def test_random_attention_on_views(hopper, seed):
    """Heads come out of one projection and go back side by side, as in a model."""
    pick = random.Random(seed).choice
    dtype, heads, features = pick([BF16, BF16, "f2", "f4"]), pick([1, 2, 3]), pick([8, 20, 32, 64, 96])
    tokens, causal, batch = pick([32, 50, 128, 200, 257]), pick([False, True]), pick([1, 2])

    def block(module, attend, x):
        q, k, v = (module.permute_dims(x[:, :, i], (0, 2, 1, 3)) for i in range(3))
        return module.reshape(module.permute_dims(attend(q, k, v), (0, 2, 1, 3)), (batch, tokens, -1))

    def plainly(q, k, v):
        hidden = np.triu(np.full((tokens, tokens), -np.inf if causal else 0), 1)
        return softmax(q @ k.mT / math.sqrt(features) + hidden) @ v

    x = normal(dtype, batch, tokens, 3, heads, features)
    function = functools.partial(block, xp, functools.partial(nn.attention, causal=causal))
    (result,), launches = run(hopper, function, x, dynamic=pick([{}, {0: 1}]))
    assert_close(result, block(np, plainly, x.astype("f8")))
    assert launches == 1 or features % 8


@pytest.mark.parametrize("seed", range(18))
def test_random_case(hopper, seed):
    case = Case(seed)
    results = hal.compile(case, hopper).run(*map(hopper.upload, case.arrays), **case.named)
    for result, expected in zip(results, case.expected, strict=True):
        np.testing.assert_array_equal(result.numpy(), expected, strict=True)
