"""Complex graphs against NumPy."""

import itertools
import math

import numpy as np
import pytest

import hal
from hal.base import dtypes
from hal.compiler.passes import fuse
from hal.graph import ops
from hal.graph.call import Argument, Call, call
from hal.graph.complex import lower_complex
from hal.graph.node import ELEMENTWISE, ordered
from hal.kir.builder import Builder
from tests.graph_runner import compiled, run

each_dtype = pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

UNARY = [name for name, (count, taken) in ELEMENTWISE.items() if count == 1 and dtypes.complex64 in taken]


def of_parts(re, im, dtype):
    z = np.empty(np.broadcast(re, im).shape, dtype)
    z.real, z.imag = re, im
    return z


def normal(rng, shape, dtype):
    return of_parts(rng.standard_normal(shape), rng.standard_normal(shape), dtype)


def whole_numbers(rng, shape, dtype):
    return of_parts(rng.integers(-3, 4, shape), rng.integers(-3, 4, shape), dtype)


def far_and_wide(rng, dtype):
    """Finite numbers of every size, and those near the axes, the branch points and the unit circle."""
    info = np.finfo(dtype)
    edge = np.log(info.max)
    sizes = [
        0,
        info.tiny,
        info.eps**2,
        info.eps,
        0.5,
        1 - info.eps,
        1,
        1 + info.eps,
        2,
        30,
        edge + 0.2,
        info.max,
    ]
    parts = np.array([*sizes, *(2 ** rng.uniform(info.minexp, info.maxexp, 20))], info.dtype)
    parts = np.concatenate([parts, -parts])
    circle = np.exp(1j * rng.uniform(-4, 4, 200))
    grid = of_parts(parts[:, None], parts, dtype).ravel()
    return np.concatenate([grid, circle, circle - 1, 3 * normal(rng, 500, dtype)]).astype(dtype)


def reference(name, z):
    """In extended precision. NumPy's own log1p and expm1 lose digits that hal keeps."""
    z = z.astype(np.clongdouble)
    x, y = z.real, z.imag
    if name == "log1p":
        near = np.log1p(x * (2 + x) + y * y) / 2
        return of_parts(np.where(abs(z) < 0.5, near, np.log(abs(1 + z))), np.arctan2(y, 1 + x), z.dtype)
    if name == "expm1":
        return of_parts(np.where(abs(x) < 1, np.expm1(z).real, np.exp(z).real - 1), np.exp(z).imag, z.dtype)
    return getattr(np, "negative" if name == "neg" else name)(z)


def assert_close(actual, exact, ulps, whole=False):
    """Each part is within `ulps` of its own size or, with `whole`, of the number's. Zeros keep their sign."""
    info, expected = np.finfo(actual.dtype), exact.astype(actual.dtype)
    assert actual.shape == expected.shape
    for ours, theirs in ((actual.real, expected.real), (actual.imag, expected.imag)):
        size = np.maximum(abs(exact if whole else theirs), info.tiny)
        close = np.isfinite(theirs) & (abs(ours - theirs) <= ulps * info.eps * size)
        close |= (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        if not whole:
            close &= (np.signbit(ours) == np.signbit(theirs)) | (ours != 0) | (theirs != 0)
        assert close.all(), (np.argwhere(~close)[:5].tolist(), actual[~close][:5], expected[~close][:5])


@each_dtype
@pytest.mark.parametrize("name", UNARY)
def test_functions(name, dtype):
    z = far_and_wide(np.random.default_rng(0), dtype)
    specials = [0.0, -0.0, 0.5, -2, 200, np.inf, -np.inf, np.nan]
    special = np.array([complex(*pair) for pair in itertools.product(specials, specials)], dtype)
    special = special[~np.isfinite(special)]
    (result,) = run(lambda z: [ops.elementwise(name, z)], np.concatenate([z, special]))
    assert result.dtype == (z.real.dtype if name in ("abs", "real", "imag") else dtype)
    assert_close(result[: z.size], reference(name, z), 6, whole=name in ("expm1", "log1p", "sign"))
    # C99 leaves a part's sign open where the other is NaN, or where the argument has no direction.
    ours, theirs = result[z.size :], reference(name, special)
    open_sign = np.isnan(special) | np.isnan(theirs) | (np.isinf(special.real) & np.isinf(special.imag))
    if np.iscomplexobj(ours):
        ours, theirs = (
            np.where(open_sign, of_parts(abs(x.real), abs(x.imag), dtype), x) for x in (ours, theirs)
        )
    assert_close(ours, theirs, 6)


@each_dtype
def test_atanh_of_nan_is_nan_however_large_the_finite_part(dtype):
    z = np.array([complex(np.nan, y) for y in (1, 1e30, -1e30)], dtype)
    (result,) = run(lambda z: [ops.elementwise("atanh", z)], z)
    assert np.isnan(result.imag).all()


@each_dtype
def test_small_arguments_keep_their_digits(dtype):
    z = np.array([1e-10 + 1e-10j, -3e-20 + 1e-12j, 1e-5j], dtype)
    log1p, expm1 = run(lambda z: [ops.elementwise(name, z) for name in ("log1p", "expm1")], z)
    z = z.astype(np.clongdouble)
    assert_close(log1p, z - z**2 / 2 + z**3 / 3 - z**4 / 4, 4)
    assert_close(expm1, z + z**2 / 2 + z**3 / 6 + z**4 / 24, 4)


@each_dtype
def test_arithmetic_broadcasts(dtype):
    rng = np.random.default_rng(1)
    a, b = whole_numbers(rng, (9, 37), dtype), whole_numbers(rng, 37, dtype)
    references = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "eq": np.equal, "ne": np.not_equal}
    for other in (b, a[::-1]):
        results = run(lambda a, b: [ops.elementwise(name, a, b) for name in references], a, other)
        for result, function in zip(results, references.values()):
            np.testing.assert_array_equal(result, function(a, other), strict=True)


@each_dtype
def test_division(dtype):
    rng = np.random.default_rng(2)
    a, b = rng.choice(far_and_wide(rng, dtype), (2, 20_000))
    exact = a.astype(np.clongdouble) / b
    kept = abs(exact) < np.finfo(dtype).max / 2
    divide = compiled(lambda a, b: [ops.elementwise("div", a, b)], a, b, symbolic=True)
    assert_close(divide(a[kept], b[kept])[0], exact[kept], 3, whole=True)
    edges = np.array([0, 1, -2j, 1 + 1j, np.inf, complex(1, -np.inf), np.nan], dtype)
    a, b = np.repeat(edges, edges.size), np.tile(edges, edges.size)
    assert_close(divide(a, b)[0], a / b, 0)


@each_dtype
def test_powers(dtype):
    rng = np.random.default_rng(3)
    base = np.concatenate([normal(rng, 200, dtype), np.array([0, 1j, 2, -1 + 1j], dtype)])[:, None]
    exponents = np.array([0, 1, 2, 3, -1, -4, 7, 0.5, -1.5, 1j, 2 - 1j], dtype)
    known = [2, 5, -2, 0.5]

    def function(base, exponents):
        return [ops.elementwise("pow", base, n) for n in (exponents, *known)]

    for result, n in zip(run(function, base, exponents), (exponents, *known)):
        expected = np.power(base.astype(np.clongdouble), np.asarray(n, np.clongdouble))
        assert_close(result, expected, 12, whole=True)
    assert run(function, np.array([[1j]], dtype), exponents)[0][0, :6].tolist() == [1, 1j, -1, -1j, -1j, 1]


@each_dtype
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_casts_and_constants(dtype):
    z, n = np.array([0, 2.5j, -3.75, 1 / 3 + 1j], dtype), np.array([1, -2, 0, 7], np.int16)
    targets = [np.bool_, np.int32, np.float16, np.float64, np.complex64, np.complex128]

    def function(z, n):
        made = ops.elementwise("complex", ops.cast(n, z.dtype.type(0).real.dtype), 2.0)
        chosen = ops.where(ops.elementwise("lt", n, 1), z, 4 - 1j)
        return [
            *(ops.cast(z, to) for to in targets),
            ops.cast(n, dtype),
            made,
            chosen,
            ops.const(1j, dtype, 3),
        ]

    expected = [*map(z.astype, targets), n.astype(dtype), (n + 2j).astype(dtype), np.where(n < 1, z, 4 - 1j)]
    for result, wanted in zip(run(function, z, n), [*expected, np.full(3, 1j, dtype)], strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def updated(z, key, value, ufunc=None):
    z = z.copy()
    ufunc.at(z, key, value) if ufunc else z.__setitem__(key, value)
    return z


def corner(i):
    return [ops.reshape(ops.slice(i, [j], 1), ()) for j in (0, 1)]


def rows(z, count):
    return ops.slice(z, (0, 0), (count, z.shape[1]))


INDEX = np.array([2, 1, -1, 2])
# For z of shape (6, 19), and i = INDEX.
STRUCTURES = [
    (lambda z, i: ops.reshape(ops.transpose(z, (1, 0)), -1), lambda z: z.T.ravel()),
    (lambda z, i: ops.broadcast(z, (2, *z.shape)), lambda z: np.stack([z, z])),
    (lambda z, i: ops.slice(z, (4, 1), (3, 5), (-2, 3)), lambda z: z[4::-2, 1:16:3]),
    (lambda z, i: ops.dynamic_slice(z, corner(i), (2, 3)), lambda z: z[2:4, 1:4]),
    (lambda z, i: ops.strided(z, (3, 2), (-1, 19), 5), lambda z: z[:2, 5:2:-1].T),
    (
        lambda z, i: ops.windows(z, [3], [2], [1]),
        lambda z: np.stack([z[:, j : 17 + j : 2] for j in range(3)], 2),
    ),
    (
        lambda z, i: ops.pad(z, [(1, 0), (0, 2)], 2j),
        lambda z: np.pad(z, [(1, 0), (0, 2)], constant_values=2j),
    ),
    (lambda z, i: ops.concat([z, ops.flip(z)], 1), lambda z: np.hstack([z, np.flip(z)])),
    (lambda z, i: ops.take(z, i, 1), lambda z: z[:, INDEX]),
    (
        lambda z, i: ops.scatter(z, [ops.reshape(i, (4, 1)), 1], rows(z, 4)),
        lambda z: updated(z, INDEX, z[:4]),
    ),
    (
        lambda z, i: ops.scatter(z, [ops.reshape(i, (4, 1)), 1], rows(z, 4), "add"),
        lambda z: updated(z, INDEX, z[:4], np.add),
    ),
    (lambda z, i: ops.update_slice(z, rows(z, 2), (3, 0)), lambda z: updated(z, np.s_[3:5], z[:2])),
    (lambda z, i: ops.update_slice(z, rows(z, 2), corner(i)), lambda z: updated(z, np.s_[2:4], z[:2])),
    (lambda z, i: ops.reduce("add", z), np.sum),
    (lambda z, i: ops.reduce("add", z, 0), lambda z: z.sum(0)),
    (lambda z, i: ops.reduce("mul", z, 0), lambda z: z.prod(0)),
    (lambda z, i: ops.reduce("mul", ops.slice(z, (0, 0), (2, 3))), lambda z: z[:2, :3].prod()),
    (lambda z, i: ops.reduce("mul", rows(z, 0), 0), lambda z: z[:0].prod(0)),
    (lambda z, i: ops.scan("add", z, 1), lambda z: z.cumsum(1)),
    (lambda z, i: ops.scan("mul", z, 0), lambda z: z.cumprod(0)),
    (lambda z, i: ops.scan("mul", ops.transpose(z, (1, 0)), 1), lambda z: z.T.cumprod(1)),
    (lambda z, i: ops.matmul(z, ops.transpose(z, (1, 0))), lambda z: z @ z.T),
]


@pytest.mark.parametrize(
    ("dtype", "computed", "symbolic"),
    [(np.complex64, False, False), (np.complex128, True, False), (np.complex64, True, True)],
)
def test_structural_operations(dtype, computed, symbolic):
    z = whole_numbers(np.random.default_rng(4), (6, 19), dtype)

    def function(z, i):
        z = ops.elementwise("mul", z, 1j) if computed else z
        return [build(z, ops.slice(i, [0], 4)) for build, _ in STRUCTURES]

    results = run(function, z, INDEX, symbolic=symbolic)
    for number, (result, (_, expected)) in enumerate(zip(results, STRUCTURES)):
        np.testing.assert_array_equal(
            result, expected(z * 1j if computed else z), f"case {number}", strict=True
        )


@pytest.mark.parametrize("scatters", [False, True])
def test_updates_stay_in_place(scatters):
    graph, device = hal.Graph(), hal.device()
    z, new, i = graph.input(100, np.complex64), graph.input(2, np.complex64), graph.input(2, np.int64)
    new = graph.mul(new, new)
    graph.output(
        graph.scatter(z, [i], new, mode="clip") if scatters else graph.assign(z, new, [7], 3), into=z
    )
    fused = fuse(graph.computation(), {}, device.info.target)
    large = {fused.home[t] for step in fused.steps for t in step.writes if t.size == 200}
    assert large == {fused.inputs[0]}
    assert not any(stage.copied == fused.inputs[0] for step in fused.steps for stage in step.stages)
    arrays = np.ones(100, np.complex64), np.array([1j, 1 + 1j], np.complex64), np.array([3, 10])
    buffers = [device.upload(array) for array in arrays]
    hal.compile(graph, device).run(*buffers)
    np.testing.assert_array_equal(buffers[0].numpy(), updated(arrays[0], [3, 10], [-1, 2j]))


class SwapParts(Call):
    writes = (0,)

    def code(self, target, shapes, sizes):
        k = Builder(target)
        memory = k.param(Argument(0), dtypes.float32, "global")
        for i in k.range(0, math.prod(shapes[0]), 2):
            re, im = k.load(memory, i), k.load(memory, i + 1)
            k.store(memory, i, im)
            k.store(memory, i + 1, re)
        return k.finish("swap")


def test_a_call_sees_interleaved_parts():
    z = whole_numbers(np.random.default_rng(5), (3, 5), np.complex64)
    (result,) = run(lambda z: call(SwapParts(), [ops.elementwise("mul", z, z)]), z)
    np.testing.assert_array_equal(result, 1j * (z * z).conj(), strict=True)


def test_a_real_graph_is_left_alone():
    outputs = [ops.elementwise("exp", hal.Graph().input(3, np.float32))]
    assert lower_complex(outputs)[0] is outputs[0]


def test_a_deep_graph_needs_no_recursion():
    z = first = hal.Graph().input(3, np.complex64)
    for _ in range(1500):
        z = ops.flip(ops.elementwise("mul", z, first))
    result, given = lower_complex([z, first])
    assert (given.op, given.shape, given.attr, result.shape) == ("input", (3, 2), 0, (3, 2))
    assert not any(node.dtype in dtypes.COMPLEX for node in ordered([result]))
