"""Whatever a record may say, results are right.

Each case compiles a few draws of all its choices at once. HAL_TEST_DRAWS=N makes that N, and a draw never
repeats a candidate of a space before it has had them all.
"""

import os
import random

import numpy as np
import pytest
from hal_cuda.hopper import gemm, operands

import hal
import hal.array_api as xp
from hal import blas, nn
from hal.records.lookup import Chooser
from hal.tuning.candidates import candidates
from tests.gpu_cases import BF16, assert_close, check_attention, check_exactly, integers, normal, run, softmax
from tests.guarded_device import GuardedDevice

pytestmark = pytest.mark.filterwarnings("error")  # or a candidate that fails would give way to the default


@pytest.fixture
def draws(monkeypatch, request):
    """Runs a check with drawn candidates, until it has had enough or all of the named spaces."""
    rng, decks, dealt, finished = random.Random(request.node.name), {}, {}, set()

    def choose(self, choice):
        key = choice.name, choice.key
        if key not in dealt:
            if not decks.get(key):
                decks[key] = [*candidates(choice, {})]
                rng.shuffle(decks[key])
            dealt[key] = decks[key].pop() if decks[key] else {}
            finished.update([] if decks[key] else [key])
        self.answered[choice] = values = dealt[key] if choice.admits(dealt[key]) else {}
        return values

    def repeat(count, names, check):
        changed = set()
        for _ in range(int(os.environ.get("HAL_TEST_DRAWS", count))):
            dealt.clear()
            try:
                check()
            except Exception as error:
                error.add_note(f"with {dealt}")
                raise
            changed |= {name for (name, _), values in dealt.items() if values}
            if finished.issuperset(dealt):
                break
        assert changed.issuperset(names.split())

    monkeypatch.setattr(Chooser, "__call__", choose)
    return repeat


def exactly(function, dtype, *shapes, **options):
    arrays = [integers(dtype, *shape) for shape in shapes]
    return lambda device: check_exactly(device, function, *arrays, **options)


def matmul(_, a, b):
    return a @ b


def layer(xp, x, w, bias):
    return xp.maximum(x @ w.mT + bias, 0)


def constant_weights(device):
    x, w = integers("f4", 37, 150), integers("f4", 150, 131)
    weights = xp.asarray(w, device=device)
    np.testing.assert_array_equal(run(device, lambda x: x @ weights, x)[0][0], x @ w)


def bytes_product(device):
    a, b = integers("i1", 35, 270), integers("i1", 270, 99)
    (result,), _ = run(device, lambda a, b: xp.astype(a, xp.int32) @ xp.astype(b, xp.int32), a, b)
    np.testing.assert_array_equal(result, a.astype("i4") @ b.astype("i4"))


def convolution(device):
    x, w = integers("f4", 2, 9, 13, 21), integers("f4", 19, 9, 3, 3)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    np.testing.assert_array_equal(
        run(device, nn.conv, x, w)[0][0], np.einsum("bchwij,ocij->bohw", windows, w)
    )


def triangles(device):
    """Products that skip terms or tiles, and whose epilogue updates in place."""
    a, b, c = integers("f4", 150, 150), integers("f4", 150, 136), integers("f4", 150, 151)[:, 1:]
    results, _ = run(
        device, lambda a, b, c: (blas.syrk(b, c, 2.0, 3.0), blas.trmm(a, b, lower=True)), a, b, c
    )
    np.testing.assert_array_equal(results[0], np.triu(2 * b @ b.T + 3 * c) + np.tril(c, -1))
    np.testing.assert_array_equal(results[1], np.tril(a) @ b)


def triangles_and_vectors(device):
    a, x = integers("f4", 203, 203), integers("f4", 203)
    for function, truth in (
        (lambda a, x: blas.trmv(a, x), np.triu(a) @ x),
        (lambda a, x: blas.trmv(a.mT, x), np.triu(a.T) @ x),
        (lambda a, x: blas.syr(x, a), a + np.triu(np.outer(x, x))),
    ):
        np.testing.assert_array_equal(run(device, function, a, x)[0][0], truth)


def complex_product(device):
    a, b = (integers("f4", *shape).view("c8") for shape in ((45, 2 * 140), (140, 2 * 77)))
    np.testing.assert_array_equal(run(device, xp.matmul, a, b)[0][0], a @ b)


def row_softmax(*shape):
    x = normal("f4", *shape)
    return lambda device: assert_close(run(device, nn.softmax, x)[0][0], softmax(x.astype("f8")))


def stencil(_, x):
    return x[1:, :-1] + x[:-1, 1:]


def total(axis):
    return lambda xp, x: xp.sum(x, axis=axis)


PRODUCT, ANY_SIZE = "simd.tile simd.blocking", {"dynamic": {0: (0, 1), 1: (0, 1)}}
SIMD = {
    "product": (PRODUCT, exactly(matmul, "f4", (75, 301), (301, 203))),
    "product_of_any_size": (PRODUCT, exactly(matmul, "f4", (45, 77), (77, 101), **ANY_SIZE)),
    "few_rows": (PRODUCT, exactly(matmul, "f4", (5, 270), (270, 333))),
    "deep_product": (PRODUCT, exactly(matmul, "f8", (13, 5001), (5001, 21))),
    "batched_layer": (PRODUCT, exactly(layer, BF16, (3, 100, 134), (70, 134), (70,))),
    "constant_weights": (PRODUCT, constant_weights),
    "triangles": (PRODUCT, triangles),
    "bytes": (PRODUCT, bytes_product),
    "convolution": (PRODUCT, convolution),
    "complex": (PRODUCT, complex_product),
    "triangles_and_vectors": ("simd.map", triangles_and_vectors),
    "map": ("simd.map", exactly(stencil, "f4", (9, 301))),
    "row_sums": ("simd.reduction", exactly(total(1), "f4", (3, 200_003))),
    "column_sums": ("simd.reduction", exactly(total(0), "f4", (77, 4203))),
    "softmax": ("simd.block.rows", row_softmax(401, 37)),
    "attention": (
        "simd.block.tile simd.block.rows",
        lambda device: check_attention(device, "f4", (2, 1), 70, 83, 24, 40, causal=True),
    ),
}
SIMT = {
    "product": ("simt.tile simt.product.parts", exactly(matmul, "f4", (70, 301), (301, 67))),
    "matrix_instructions": (
        "simt.tile simt.product.parts",
        exactly(layer, BF16, (70, 264), (67, 264), (67,)),
    ),
    "triangles": ("simt.tile simt.product.parts", triangles),
    "strips": ("simt.strip.rows", exactly(stencil, "f4", (150, 131))),
    "runs": ("simt.run.points", exactly(lambda _, x: x[::3] * 2, "f4", (60_001,))),
    "row_sums": ("simt.reduction.team simt.reduction.parts", exactly(total(1), "f4", (3, 9001))),
    "column_sums": ("simt.reduction.team simt.reduction.parts", exactly(total(0), "f4", (1301, 20))),
    "softmax": ("simt.rows.team", row_softmax(19, 300)),
}
HOPPER = {
    "product": ("hopper.tiling hopper.parts", exactly(layer, BF16, (200, 520), (136, 520), (136,))),
    "triangles": ("hopper.tiling", triangles),
    "doubles": ("hopper.tiling", exactly(matmul, "f8", (70, 40), (40, 72))),
    "attention": (
        "hopper.attention",
        lambda device: check_attention(device, BF16, (1, 1), 130, 200, 32, 32, True),
    ),
    "wide_attention": (
        "hopper.attention",
        lambda device: check_attention(device, BF16, (1, 1), 70, 140, 128, 128),
    ),
}


@pytest.mark.parametrize("name", SIMD)
def test_simd(draws, name):
    """By default on a CPU where a stray access crashes."""
    names, check = SIMD[name]
    own = hal.device().info.target.family == "simd" and hal.device().plugin_name != "cpu_llvm"
    device = hal.device() if own else GuardedDevice()
    draws(3, names, lambda: check(device))


@pytest.mark.parametrize("name", SIMT)
def test_simt(draws, simt, monkeypatch, name):
    names, check = SIMT[name]
    if name in ("strips", "runs") and simt.info.target.cores > 4:
        pytest.skip("a real GPU takes these ways only for larger arrays")
    monkeypatch.setattr(gemm, "_LEAST_WORK", float("inf"))
    draws(2, names, lambda: check(simt))


@pytest.mark.parametrize("name", HOPPER)
def test_hopper(draws, hopper, monkeypatch, name):
    names, check = HOPPER[name]
    monkeypatch.setattr(gemm, "_LEAST_WORK", 0)
    monkeypatch.setattr(operands, "_REPAYS", 0)
    draws(1, names, lambda: check(hopper))
