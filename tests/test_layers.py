"""The shared layers that `hal.nn` doesn't wrap, with symbolic sizes, against PyTorch and NumPy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import hal
from hal.layers import axes, padding, resampling, windows

rng = np.random.default_rng(0)


def run(build, *arrays):
    """The last axis of the first input is a symbol."""
    g = hal.Graph()
    shapes = [(*arrays[0].shape[:-1], g.symbol("n")), *(x.shape for x in arrays[1:])]
    for node in build(*(g.input(shape, x.dtype) for shape, x in zip(shapes, arrays))):
        g.output(node)
    return [y.numpy() for y in hal.compile(g).run(*map(hal.device().upload, arrays))]


@pytest.mark.parametrize("width", [7, 8])
def test_pooling_in_ceil_mode(width):
    x = rng.integers(0, 4, (1, 2, 6, width)).astype("float32")
    pooling = windows.Pooling((3, 2), (2, 2), [(1, 1), (1, 1)], (1, 1), ceil_mode=True)
    got = run(
        lambda x: [
            pooling.reduce("max", x),
            windows.max_pool_positions(x, pooling),
            *(windows.avg_pool(x, pooling, count) for count in (False, True)),
        ],
        x,
    )
    t = torch.from_numpy(x)
    expected = [
        *F.max_pool2d(t, (3, 2), 2, 1, ceil_mode=True, return_indices=True),
        *(F.avg_pool2d(t, (3, 2), 2, 1, True, count) for count in (False, True)),
    ]
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-6, strict=True)


@pytest.mark.parametrize("width", [1, 3])
def test_padding_wider_than_the_array(width):
    x, modes = rng.random((2, width)), ("edge", "wrap", "reflect", "symmetric")
    got = run(lambda x: [padding.pad_by_mode(x, [(1, 0), (7, 5)], mode) for mode in modes], x)
    for y, mode in zip(got, modes):
        np.testing.assert_array_equal(y, np.pad(x, [(1, 0), (7, 5)], mode))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(mode):
    x, grid = rng.random((2, 2, 4, 5), "float32"), rng.uniform(-3, 3, (2, 3, 6, 2)).astype("float32")
    options = [("zeros", False), ("border", True), ("reflection", False), ("reflection", True)]
    got = run(lambda x, grid: [resampling.grid_sample(x, grid, mode, *option) for option in options], x, grid)
    for y, option in zip(got, options):
        name = mode if mode == "nearest" else f"bi{mode}"
        expected = F.grid_sample(torch.from_numpy(x), torch.from_numpy(grid), name, *option)
        np.testing.assert_allclose(y, expected, atol=1e-5)


def test_top_k_keeps_ties_in_order():
    values, positions = run(lambda x: axes.top_k(x, 3), np.array([[1, 5, 2, 5, 2]], "int32"))
    assert values.tolist() == [[5, 5, 2]] and positions.tolist() == [[1, 3, 2]]


@pytest.mark.parametrize(("window", "steps", "gaps"), [((4, 6), (2, 3), (1, 1)), ((3, 2), (1, 2), (2, 1))])
def test_a_transposed_convolution_whose_steps_divide_its_window(window, steps, gaps):
    x, weight = rng.random((2, 4, 3, 5)), rng.random((4, 3, *window))
    (y,) = run(
        lambda x, w: [windows.conv_transpose(x, w, steps, [(1, 1), (0, 0)], gaps, 2, (0, 1))], x, weight
    )
    expected = F.conv_transpose2d(*map(torch.from_numpy, (x, weight)), None, steps, (1, 0), (0, 1), 2, gaps)
    np.testing.assert_allclose(y, expected, strict=True)
