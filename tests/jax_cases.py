"""Functions that between them use each rule of hal.jax, and the comparison with JAX."""

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

import hal.jax

SPECIAL = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 0.49999997, 1e-20, 7e10, np.inf, -np.inf, np.nan]


def normal(*shape, dtype="float32"):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape).astype(dtype))


def assert_same(got, want, tolerance=1e-5):
    """The same tree of JAX arrays. With a `tolerance` of 0, the signs of zeros count too."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want)):
        label = jax.tree_util.keystr(path)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), label
        if a.dtype == jax.dtypes.float0:
            continue
        assert isinstance(a, jax.Array), label
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = map(jax.random.key_data, (a, b))
        a, b = np.asarray(a), np.asarray(b)
        if not jnp.issubdtype(a.dtype, jnp.inexact):
            np.testing.assert_array_equal(a, b, label)
            continue
        bound = tolerance and max(tolerance, 2 * float(jnp.finfo(a.dtype).eps))
        a, b = (x if x.dtype.kind == "c" else x.astype(float) for x in (a, b))
        np.testing.assert_allclose(a, b, bound, bound, err_msg=label)
        assert tolerance or (np.signbit(a.real) == np.signbit(b.real))[a == 0].all(), label


def reference(function, *arguments):
    """On JAX's CPU, since its GPU has TF32 and other special values."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function)(*arguments)


def check(function, *arguments, tolerance=1e-5):
    assert_same(hal.jax.jit(function)(*arguments), reference(function, *arguments), tolerance)


def applied(names, *operands):
    return {name: getattr(lax, name)(*operands) for name in names.split()}


def functions():
    unary = (
        "acos acosh asin asinh atan atanh cbrt cos cosh erf erfc erf_inv exp exp2 expm1 lgamma log "
        "log1p logistic rsqrt sin sinh sqrt square tan tanh"
    )
    x = jnp.concat([normal(30), jnp.array([0, 1, -1, 2, 30.5, np.inf, np.nan])])

    def f(x):
        powers = [x**n for n in (0, 1, 5, -2)] + [lax.pow(x, jnp.int32(3)), jnp.log2(x), lax.digamma(x[:35])]
        return applied(unary, x), applied("atan2 pow rem div", x, x[::-1]), powers

    check(f, x)


def exact_floats():
    def f(x):
        a, b = jnp.meshgrid(x, x)
        return [
            applied("sign round floor ceil abs neg is_finite", x),
            applied("eq ne lt le gt ge", a, b),
            jnp.round(x),
            lax.nextafter(x[2:], x[:-2]),
            [x.astype(dtype) for dtype in ("int8", "uint32", "bool", "bfloat16", "float16")],
            [lax.reduce_precision(x * 1.001, *bits) for bits in ((5, 10), (8, 7), (3, 2), (8, 23))],
            lax.clamp(0.25, x, 2.0),
            lax.select_n(jnp.arange(x.size) % 3, x, -x, 2 * x),
            jnp.searchsorted(jnp.sort(x), x),
            jnp.argsort(x),
            lax.top_k(x, 9),
            jnp.argmax(x),
        ]

    check(f, jnp.array(SPECIAL), tolerance=0)


def integers():
    def f(x):
        a, b = jnp.meshgrid(x, x)
        names = "div rem shift_left shift_right_logical shift_right_arithmetic bitwise_xor max mul"
        return [
            applied(names, a, b),
            applied("clz population_count sign bitwise_not", x),
            [
                jnp.bitwise_and.reduce(a | b | 5, 0),
                jnp.bitwise_or.reduce(a & b, 1),
                jnp.bitwise_xor.reduce(x),
            ],
            [(a > b).any(0), (a >= b).all(1), jnp.logical_xor.reduce(a > b, 0)],
            lax.bitcast_convert_type(x, "uint8"),
            lax.bitcast_convert_type(a[:, :4].astype("int8"), "int32"),
        ]

    values = np.array([0, 1, -1, 7, -9, 31, 32, 200, -(2**31), 2**31 - 1])
    check(lambda *arrays: list(map(f, arrays)), values.astype("int32"), values.astype("uint8"))


def movement():
    def f(x, i):
        return [
            lax.reshape(x, (12, 5), (2, 0, 1)),
            lax.pad(x, 7.0, [(1, -1, 0), (-1, 2, 2), (0, 0, 1)]),
            lax.broadcast_in_dim(x[:, :1, 0], (2, 3, 4, 2), (1, 2)),
            [x[::-1, 1::2, None, -1], x[:0], jnp.concat([x, x[:0], x[:1]]), jnp.tile(x[0], (2, 1, 3))],
            [jnp.split(x, [1, 1, 3], 2), jnp.stack([x, -x], 2), jnp.unstack(x, axis=1), jnp.roll(x, i, 1)],
            lax.dynamic_slice(x, (i, -i, 1), (2, 2, 3)),
            lax.dynamic_update_slice(x, -x[:2, :1], (i, i - 6, i)),
            [
                jnp.eye(3, 4, 1),
                jnp.zeros((2, 2), "complex64"),
                lax.stop_gradient(x),
                jnp.diff(x),
                jnp.copy(x),
            ],
        ]

    check(f, normal(3, 4, 5), 7, tolerance=0)


def indexing():
    def f(x, i, j):
        windows = lax.GatherDimensionNumbers((0, 2), (1,), (2, 0))
        scattered = lax.ScatterDimensionNumbers((0, 2), (1,), (2, 0))
        corners = jnp.stack([i, j], 1)
        results = [
            [x[i], x[:, i, j], x[i[:, None], :, j], x[1:, i], jnp.take(x, i, 2), jnp.diagonal(x, 1, 0, 2)],
            jnp.take_along_axis(x, jnp.argsort(x, 1), 1),
            jax.vmap(lambda row, k: lax.dynamic_slice(row, (k, 1), (2, 3)))(x, i[:3]),
            jax.vmap(lambda row, k: row.at[k, 1:3].add(1))(x, i[:3]),
            [getattr(x.at[:, i, j], how)(x[:, 0]) for how in ("add", "subtract", "multiply", "min", "max")],
            [x.at[i[:3]].set(-x), x.at[1, ::2].set(0), x.at[0].apply(jnp.sin), x.at[i[:0]].set(1)],
            jax.grad(lambda x: (x[i, j] ** 2).sum())(x),
            [jnp.bincount(j, length=4), jnp.nonzero(x > 1, size=9), jnp.unique(j, size=4)],
        ]
        for mode in ("clip", "fill"):
            found = lax.gather(x, corners, windows, (2, 1, 3), mode=mode, fill_value=9)
            results += [found, lax.scatter_add(x, corners, found, scattered, mode=mode)]
        return results

    check(f, normal(3, 4, 5), jnp.array([2, -3, 9, 0, 1]), jnp.array([1, 1, 0, -7, 3]))


def reductions():
    def f(x):
        def later_maximum(a, b):
            return jnp.maximum(a[0], b[0]), jnp.where(a[0] > b[0], a[1], b[1])

        places = jnp.arange(x.size).reshape(x.shape)
        running = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
        return [
            [
                x.sum((0, 2)),
                x.prod(1),
                x.max(()),
                x.min(),
                x.argmin(2),
                x[:0].sum(0),
                x.astype("bfloat16").mean(2),
            ],
            [getattr(lax, name)(x, 2 - i % 2, reverse=i % 2 == 0) for i, name in enumerate(running)],
            lax.reduce((x, places), (-jnp.inf, 0), later_maximum, (0, 2)),
            lax.associative_scan(jnp.add, x, axis=2),
            lax.sort((jnp.round(x), places % 2, x), 1, num_keys=2),
            [jnp.sort(x, 0, descending=True), lax.approx_min_k(x, 2), jnp.median(x, 2)],
        ]

    check(f, normal(3, 4, 7))


def products():
    def f(a, b):
        codes, half = (a * 30).astype("int8"), a.astype("bfloat16")
        z = lax.complex(a[0], a[1])
        return [
            lax.dot_general(a, b, (((2,), (0,)), ((1,), (2,)))),
            lax.dot_general(a, b, (((1, 2), (2, 0)), ((), ()))),
            [jnp.outer(a[0, 0], b[0, 0]), a[..., :0] @ b[:0, 0]],
            jnp.matmul(codes, codes.mT, preferred_element_type="int32"),
            jnp.matmul(half, half.mT, preferred_element_type="float32"),
            [z @ z.conj().T, abs(z), jnp.exp(z) / z, jnp.sort(z), z.real.astype("complex64")],
        ]

    check(f, normal(3, 4, 5), normal(5, 2, 4))


def convolutions():
    def f(x, w):
        def with_gradients(x, w, strides=(1, 1), padding="SAME", **options):
            def conv(x, w):
                return lax.conv_general_dilated(
                    x, w, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options
                )

            y, pullback = jax.vjp(conv, x, w)
            return y, pullback(jnp.sin(y))

        return [
            with_gradients(x, w, (2, 1), rhs_dilation=(1, 2)),
            with_gradients(
                x, w[:, :, :2], padding=((2, -1), (0, 1)), lhs_dilation=(2, 1), feature_group_count=2
            ),
            jax.vmap(lambda x, w: lax.conv(x, w, (1,), "VALID"))(x.mT, w[:2].transpose(0, 3, 2, 1)),
            lax.conv(x[0, 0], w[0, 0].T, (), "VALID"),
        ]

    check(f, normal(2, 6, 7, 4), normal(3, 2, 4, 6) / 3)


def pooling():
    def f(x):
        window, steps = (1, 3, 2, 1), (1, 2, 1, 1)
        results = []
        for start, combine in ((-jnp.inf, lax.max), (jnp.inf, lax.min), (0.0, lax.add)):

            def pool(x, start=start, combine=combine, **dilations):
                return lax.reduce_window(
                    x, start, combine, window, steps, ((0, 0), (1, 1), (0, 1), (0, 0)), **dilations
                )

            y, pullback = jax.vjp(pool, jnp.round(x))  # with ties
            results += [y, pullback(jnp.sin(y)), jax.jvp(pool, (x,), (x * x,))[1]]
            results.append(pool(x, base_dilation=(1, 2, 1, 1), window_dilation=(1, 1, 2, 1)))
        return results, lax.reduce_window(x, 1.0, lax.mul, window, steps, "SAME")

    check(f, normal(2, 6, 5, 3))


def random():
    def f(key, old, seed):
        keys = jax.random.split(jax.random.fold_in(key, seed), (2, 2))
        with jax.threefry_partitionable(False):
            legacy = jax.random.bits(key, (5,), "uint8")
        return [
            [
                keys,
                keys[seed % 2].T,
                keys[jnp.array([1, 5])],
                jax.random.key(seed),
                keys == keys[0, 1],
                legacy,
            ],
            jax.vmap(lambda key: jax.random.normal(key, (3, 7)))(keys[1]),
            jax.random.uniform(old, (9,), "bfloat16"),
            jax.random.randint(keys[0, 0], (9,), -3, 100),
            jax.random.permutation(key, 9),
        ]

    check(f, jax.random.key(5), jax.random.PRNGKey(6), -3)


def factorisations():
    def f(x, b):
        definite = x @ x.mT + jnp.eye(5)
        return [
            [jnp.linalg.cholesky(definite), jnp.linalg.cholesky(-definite[0]), jnp.linalg.slogdet(x)],
            [jnp.linalg.solve(definite, b), lax.linalg.lu(b), lax.linalg.lu(b[0].T + 1j)],
            lax.linalg.triangular_solve(definite, b.mT, transpose_a=True),
            lax.linalg.triangular_solve(x, b, left_side=True, lower=True, unit_diagonal=True),
        ]

    check(f, normal(2, 5, 5), normal(2, 5, 3))


def transforms():
    def f(x, prime):
        spectrum = jnp.fft.rfftn(x, norm="ortho")
        return (
            spectrum,
            jnp.fft.irfft(spectrum),
            jnp.fft.irfft2(spectrum, (3, 7)),
            jnp.fft.ifft(prime, norm="ortho"),
        )

    check(f, normal(3, 80), normal(263))


def doubles():
    def f(x, key):
        return applied("lgamma digamma cbrt", x * 9), jax.random.normal(key, (9,))

    with jax.enable_x64(True):
        check(f, normal(50, dtype="float64"), jax.random.key(2**40), tolerance=1e-11)


CASES = [
    functions, exact_floats, integers, movement, indexing, reductions, products, convolutions, pooling,
    random, factorisations, transforms, doubles,
]  # fmt: skip
