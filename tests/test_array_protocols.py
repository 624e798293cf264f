"""Python's and NumPy's own functions on arrays."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest

import hal
import hal.array_api as xp


def test_format():
    assert f"{xp.asarray(2.5):.2f} {xp.asarray(3):03d}" == "2.50 003"


def test_divmod():
    x = xp.asarray([-9, 9])
    assert [part.tolist() for part in (*divmod(x, 4), *divmod(20, x))] == [[-3, 2], [3, 1], [-3, 2], [-7, 2]]


def test_membership():
    x = xp.asarray([[1, 2], [3, 4]])
    assert (3 in x, 5 in x, None in x, 1 in x[:0]) == (True, False, False, False)


@pytest.mark.parametrize(
    "transpose",
    [np.transpose, lambda x: x.transpose(), lambda x: x.transpose(1, 0, 2), lambda x: x.transpose((0, 2, 1))],
)
def test_transpose(transpose):
    values = np.arange(24).reshape(2, 3, 4)
    assert transpose(xp.asarray(values)).tolist() == transpose(values).tolist()


def test_a_buffer_shares_its_memory():
    g, device = hal.Graph(), hal.device()
    x = g.input((2, 3), "float32")
    g.output(g.add(x, 1), into=x)
    buffer = device.upload(np.arange(6, dtype="float32").reshape(2, 3))
    if device.info.dlpack is None:
        with pytest.raises(BufferError, match="can't share"):
            buffer.__dlpack__()
        return
    shared = xp.from_dlpack(buffer)
    copied = xp.from_dlpack(
        SimpleNamespace(
            __dlpack__=functools.partial(buffer.__dlpack__, copy=True),
            __dlpack_device__=buffer.__dlpack_device__,
        )
    )
    hal.compile(g).run(buffer)
    with pytest.raises(BufferError, match="not on DLPack device"):
        buffer.__dlpack__(dl_device=(7, 0))
    del buffer
    device.upload(np.zeros((2, 3), "float32"))  # would take the memory, had it gone back to the pool
    assert (shared.tolist(), copied.tolist()) == ([[1, 2, 3], [4, 5, 6]], [[0, 1, 2], [3, 4, 5]])


def test_an_empty_axis_of_a_mask_fits_any_axis():
    x, mask = xp.ones((2, 3)), xp.zeros((0, 3), dtype=xp.bool)
    x[mask] = 2
    assert (x[mask].shape, x[mask[:, 0]].shape, x.tolist()) == ((0,), (0, 3), [[1] * 3] * 2)


def test_diagonals_far_outside():
    assert xp.eye(2, k=2**70).tolist() == xp.tril(xp.ones((2, 2)), k=-(2**63)).tolist() == [[0, 0]] * 2


def test_an_unknown_version_of_the_standard_is_refused():
    assert xp.ones(1).__array_namespace__(api_version="2023.12") is xp
    with pytest.raises(ValueError, match="not '1999"):
        xp.ones(1).__array_namespace__(api_version="1999.12")
