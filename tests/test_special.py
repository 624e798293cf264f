"""hal.layers.special against SciPy."""

import mpmath
import numpy as np
import pytest
import scipy.special

import hal
from hal.layers import special


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_functions_over_their_range(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    wide = 2 ** rng.uniform(info.minexp, info.maxexp - 8, 300)
    near_one = 1 - 2 ** rng.uniform(-info.nmant, 0, 300)
    x = np.concatenate([wide, near_one, -near_one, rng.uniform(-12, 12, 600), [1, 2, np.inf, np.nan]]).astype(
        dtype
    )
    g = hal.Graph()
    given = g.input(x.shape, dtype)
    for function in (special.cbrt, special.erfinv, special.lgamma, special.digamma):
        g.output(function(given))
    results = hal.compile(g).run(hal.device().upload(x))
    for result, name, floor in zip(results, ("cbrt", "erfinv", "gammaln", "digamma"), (0, 0, 1, 1)):
        want = getattr(scipy.special, name)(x.astype(float))
        if name == "digamma":  # SciPy loses digits next to the poles
            want[x < 0] = [np.nan if y == round(y) else mpmath.digamma(y) for y in x[x < 0].tolist()]
        np.testing.assert_allclose(result.numpy(), want, 8 * info.eps, 32 * info.eps * floor, err_msg=name)
