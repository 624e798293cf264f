"""`linalg`, `fft` and `random` of hal.array_api, and scikit-learn on hal arrays."""

import os
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import hal
import hal.array_api as xp
from tests.test_array_api import assert_same, check, sample


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int32"])
def test_products_and_norms_stay_on_the_device(dtype):
    def function(m, x):
        la = m.linalg
        return [
            la.cross(x[:, :3], x[0, 1:], axis=-2),
            la.outer(x[0, 0], x[1, 1, :3]),
            *(la.diagonal(x[:, :3], offset=k) for k in (-4, -1, 2)),
            la.trace(x, offset=1),
            *(la.matrix_power(x, n) for n in (0, 1, 3)),
            *(la.vector_norm(x, axis=(0, 2), ord=p) for p in (0, 1, 2, 3.5, np.inf, -np.inf)),
            *(la.matrix_norm(x, ord=p, keepdims=True) for p in ("fro", 1, -1, np.inf, -np.inf)),
            m.fft.fftshift(x[:, :3]),
            m.fft.ifftshift(x[:, :3], axes=1),
            m.fft.fftfreq(5, d=0.5),
            m.fft.rfftfreq(6),
        ]

    before = hal.metrics().fallbacks
    check(function, sample((2, 4, 4), dtype))
    assert hal.metrics().fallbacks == before


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_each_factorisation_and_transform_is_one_fallback(dtype):
    x = sample((2, 3, 3), dtype)
    x = x @ x.conj().mT + 3 * np.eye(3, dtype=dtype)
    names = [
        "cholesky",
        "det",
        "eigh",
        "eigvalsh",
        "inv",
        "matrix_rank",
        "pinv",
        "qr",
        "slogdet",
        "svd",
        "svdvals",
    ]
    functions = [lambda m, x, name=name: getattr(m.linalg, name)(x) for name in names] + [
        lambda m, x: m.linalg.solve(x, x[0, 0]),
        lambda m, x: m.linalg.matrix_power(x, -2),
        lambda m, x: m.linalg.matrix_norm(x, ord="nuc"),
        lambda m, x: m.linalg.pinv(x[:, :2], rtol=0.9),
        lambda m, x: m.fft.fft(x, n=4, axis=1, norm="ortho"),
        lambda m, x: m.fft.irfftn(x, s=(2, 5), axes=(0, 2)),
    ]
    before = hal.metrics().fallbacks
    for function in functions:
        assert_same(function(xp, xp.asarray(x)), function(np, x))
    assert hal.metrics().fallbacks == before + len(functions)


def test_dtypes_that_numpy_would_not_give():
    x = xp.asarray([[2, 0], [0, 4]], dtype=xp.bfloat16)
    assert (xp.linalg.inv(x).dtype, xp.linalg.inv(x).tolist()) == (xp.bfloat16, [[0.5, 0], [0, 0.25]])
    assert (xp.linalg.eigvals(x).dtype, xp.linalg.eigvals(x).tolist()) == (xp.complex64, [2, 4])
    assert xp.linalg.vector_norm(xp.asarray([300, 400], dtype=xp.float16)).item() == 500


def test_mistakes_in_linalg():
    with pytest.raises(xp.linalg.LinAlgError, match="Singular"):
        xp.linalg.inv(xp.zeros((2, 2)))
    with pytest.raises(xp.linalg.LinAlgError, match="square"):
        xp.linalg.matrix_power(xp.zeros((2, 3)), 2)
    with pytest.raises(ValueError, match="order of a matrix norm"):
        xp.linalg.matrix_norm(xp.eye(2), ord=3)
    with pytest.raises(hal.TraceError, match="svd runs on the host"):
        hal.jit(xp.linalg.svd)(xp.eye(2))


def draws(rng, n):
    return [
        rng.random(n, xp.float32),
        rng.random(n),
        rng.integers(-3, 4, n, xp.int8),
        rng.integers(0, 3 << 62, n, xp.uint64),
        rng.bernoulli(0.3, n),
        rng.uniform(-1, 3, n),
        rng.normal(1, 2, n, xp.float32),
        rng.standard_normal(n),
    ]


def test_draws_have_their_distributions_and_are_independent():
    found = draws(xp.random.default_rng(0), 20000)
    hal.sync(found)
    single, double, small, wide, coins, shifted, normal, standard = found = [x.numpy() for x in found]
    for x in (single, double, wide / (3 << 62), (shifted + 1) / 4):
        assert stats.kstest(x, "uniform").pvalue > 1e-3
    for x in ((normal - 1) / 2, standard):
        assert stats.kstest(x, "norm").pvalue > 1e-3
    for counts in (np.bincount(small + 3), np.bincount((wide % 3).astype(int))):
        assert stats.chisquare(counts).pvalue > 1e-3
    assert (small.min(), small.max()) == (-3, 3)
    assert stats.binomtest(int(coins.sum()), coins.size, 0.3).pvalue > 1e-3
    assert abs(np.corrcoef(np.array(found, float)) - np.eye(len(found))).max() < 0.03


def test_half_floats_stay_below_one():
    assert xp.max(xp.random.default_rng(1).random(5000, xp.bfloat16)).item() == 1 - 2**-8


def test_devices_agree(simt):
    ours, theirs = (draws(xp.random.default_rng(7, device=device), 99) for device in ("cpu_llvm", simt))
    hal.sync(ours, theirs)
    for i, (a, b) in enumerate(zip(ours, theirs)):
        assert a.tolist() == (b.tolist() if i < 5 else pytest.approx(b.tolist(), abs=1e-5))


def test_a_generator_advances_under_jit_and_stops_compiling():
    eager, captured, passed = (xp.random.default_rng(3) for _ in range(3))
    first, second = hal.jit(lambda: captured.random(4)), hal.jit(lambda rng: rng.random(4))
    seen, compiles = set(), []
    for _ in range(6):
        want = eager.random(4).tolist()
        assert first().tolist() == second(passed).tolist() == want
        seen.update(want)
        compiles.append(hal.metrics().compiles)
    assert (len(seen), compiles[-1]) == (24, compiles[2])
    seeded = hal.jit(lambda seed: xp.random.default_rng(seed).random(4))
    for seed in (1, 2, 2**64 - 1):
        assert seeded(seed).tolist() == xp.random.default_rng(seed).random(4).tolist()


def test_a_generator_takes_numpy_numbers_as_it_does_pythons():
    rng = xp.random.default_rng(0)
    assert sorted(rng.permutation(np.int64(5)).tolist()) == list(range(5))
    with pytest.raises(ValueError, match="scale must not be negative"):
        rng.normal(0, np.float32(-1))
    with pytest.raises(ValueError, match="a probability is from 0 to 1"):
        rng.bernoulli(np.float32(2))


def test_permutation():
    shuffled = xp.random.default_rng(0).permutation(xp.arange(40).reshape(2, 20), axis=1).numpy()
    assert sorted(shuffled[0]) == list(range(20)) != list(shuffled[0])
    assert (shuffled[1] == shuffled[0] + 20).all()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda rng: rng.integers(3, 3), ValueError, "less than high"),
        (lambda rng: rng.integers(257, dtype=xp.uint8), ValueError, "out of bounds for uint8"),
        (lambda rng: rng.random(2, xp.int32), TypeError, "floating dtype"),
        (lambda rng: rng.normal(xp.zeros(3), 1, 2), ValueError, "broadcast"),
        (lambda rng: rng.normal(0, -1), ValueError, "negative"),
        (lambda rng: rng.bernoulli(1.5), ValueError, "probability"),
        (lambda rng: xp.random.default_rng(-1), ValueError, "seed"),
        (lambda rng: xp.random.default_rng(0.5), TypeError, "seed"),
        (lambda rng: hal.jit(lambda: xp.random.default_rng().random())(), hal.TraceError, "same seed"),
    ],
)
def test_mistakes_in_random(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(xp.random.default_rng(0))


SCIKIT_LEARN = """
import numpy as np, sklearn, hal, hal.array_api as xp
from sklearn import decomposition, linear_model, preprocessing

rng = np.random.default_rng(0)
x = rng.normal(size=(200, 6)) * np.arange(1, 7)
y = x @ rng.normal(size=6) + rng.normal(size=200)
for model, target, method in [
    (preprocessing.StandardScaler(), y, "transform"),
    (decomposition.PCA(3), y, "transform"),
    (linear_model.Ridge(solver="svd"), y, "predict"),
    (linear_model.LogisticRegression(), np.digitize(y, [-3, 3]), "predict_proba"),
]:
    want = getattr(sklearn.clone(model).fit(x, target), method)(x)
    with sklearn.config_context(array_api_dispatch=True):
        got = getattr(model.fit(xp.asarray(x), xp.asarray(target)), method)(xp.asarray(x))
    assert isinstance(got, hal.Array), model
    np.testing.assert_allclose(got.numpy(), want, atol=1e-8, err_msg=str(model))
"""


def test_scikit_learn_fits_hal_arrays():
    """In a process of its own, as SciPy reads the switch when it is imported."""
    pytest.importorskip("sklearn")
    environment = {**os.environ, "SCIPY_ARRAY_API": "1"}
    result = subprocess.run(
        [sys.executable, "-c", SCIKIT_LEARN], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
