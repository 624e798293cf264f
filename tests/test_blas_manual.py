"""The manual of hal.blas."""

import re
from pathlib import Path

import numpy as np
import pytest

import hal
import hal.array_api as xp
from hal import blas

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("page", ["blas.md", "blas-porting.md"])
def test_the_examples_hold(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL))
    assert "assert" in code
    exec(code, {})


def test_every_routine_is_in_a_table():
    rows = re.findall(r"^\| (`.*?) \|", (DOCS / "blas.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert set(re.findall(r"`(\w+)", " ".join(rows))) == set(blas.__all__) - {"matrix", "vector"}


@pytest.mark.parametrize("seed", range(20))
def test_views_of_a_buffer_reach_exactly_their_elements(seed):
    rng = np.random.default_rng(seed)
    rows, columns, gap, offset = map(int, rng.integers(0, 4, 4))
    inc, step = map(int, rng.choice([-2, -1, 1, 3], 2))
    in_matrix = offset + np.arange(rows)[:, None] + (rows + gap) * np.arange(columns)
    in_vector = (offset + abs(inc) * np.arange(rows))[:: np.sign(inc)]
    for view, places in (
        (lambda x: blas.matrix(x, rows, columns, rows + gap, offset), in_matrix),
        (lambda x: blas.matrix(x, columns, rows, rows + gap, offset, row_major=True), in_matrix.T),
        (lambda x: blas.vector(x, rows, inc, offset), in_vector),
    ):
        values = np.arange(1.0, 1 + abs(step) * (places.max(initial=0) + 1))
        memory = xp.asarray(values)
        np.testing.assert_array_equal(view(memory[::step]), values[::step][places], strict=True)
        (hal.jit if seed % 2 else lambda f: f)(lambda x: blas.scal(view(x), -1.0))(memory[::step])  # noqa: B023
        values[::step][places] *= -1
        np.testing.assert_array_equal(memory, values)


def test_views_that_do_not_fit_are_refused():
    x = xp.zeros(10)
    for call, message in (
        (lambda: blas.matrix(x, 2, 3, 4, 1), "at least 11 elements"),
        (lambda: blas.matrix(x, 2, 3, 1), "ld must be"),
        (lambda: blas.vector(x, -1), "n can't be"),
        (lambda: blas.vector(x, 2, 0), "inc can't be"),
        (lambda: blas.scal(blas.vector(xp.broadcast_to(x[0], (4,)), 3), 2.0), "can't be written"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("dtype", [xp.float16, xp.bfloat16])
def test_swap_keeps_every_bit(dtype):
    bits = np.arange(1 << 16, dtype="u2")
    x, y = blas.swap(*(xp.asarray(values.view(dtype)) for values in (bits, bits[::-1].copy())))
    assert (y.numpy().view("u2") == bits).all() and (x.numpy().view("u2") == bits[::-1]).all()
