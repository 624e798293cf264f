"""The BLAS benchmark's calls, checks and summary. Nothing is timed."""

import ctypes
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

import hal
from benchmarks import cli, gpu, gpu_timing, limits, timing
from benchmarks.blas import cublas, operands, reference, suite
from benchmarks.blas.binding import LacksError
from benchmarks.blas.routines import ROUTINES
from benchmarks.blas.rows import BlasRow, table_for
from benchmarks.measure import Options, Result, WrongResultError
from hal import blas

SMALL = [row for row in table_for(hal.device()).rows if row.matches("small")]
SINGLE = [row for row in SMALL if row.dtype in ("float32", "complex64")]


def uneven(row):
    return replace(row, sizes=(11, 7, 5, 9)[: len(row.sizes)])


def test_every_routine_is_described():
    assert {routine.stem for routine in ROUTINES.values()} == set(blas.__all__) - {"matrix", "vector"}


@pytest.mark.parametrize("row", {row.name: uneven(row) for row in SINGLE}.values(), ids=str)
def test_hal_and_openblas_agree(row):
    result = Result()
    assert "hal" in suite.checked_rivals(row, ["hal", "openblas"], result)
    assert result.failures == []


@pytest.mark.parametrize("row", SINGLE, ids=str)
def test_repeated_calls_dont_drift(row):
    call = operands.timed_call(operands.checked_call(uneven(row)))
    try:
        bound = suite.bind("openblas", call)
    except LacksError:
        bound = suite.bind("hal", call)
    for _ in range(1000):
        bound.run()
    for x in bound.results():
        assert np.all((x == 0) | ((abs(x) > 1e-20) & (abs(x) < 1e5)))


@pytest.mark.parametrize("name", ["axpy", "iamax"])
def test_a_wrong_result_fails_the_row(monkeypatch, name):
    expected = reference.expected
    monkeypatch.setattr(reference, "expected", lambda call: [x + 1 for x in expected(call)])
    with pytest.raises(WrongResultError, match="hal"):
        suite.checked_rivals(BlasRow(name, (10,)), ["hal"], Result())


def test_only_selects_whole_words_and_the_summary_lists_slow_rows(monkeypatch):
    peers = iter([0.1, 0.5, 0.25, 9, 9, 9])
    monkeypatch.setattr(timing, "race", lambda *_: {"hal": 1.0, "openblas": next(peers)})
    monkeypatch.setattr(suite, "checked_rivals", lambda *_: {})
    monkeypatch.setattr(limits, "peak_flops", lambda dtype: 1)
    monkeypatch.setattr(limits, "dram_bandwidth", lambda: 1)
    run = CliRunner().invoke(cli.main, ["blas", "--only", "her,complex64", "--seed", "1"])
    assert run.exit_code == 0, run.output
    slow = "  0.25  her complex64 large 2048\n  0.50  her complex64 odd 1023\n"
    assert f"Geometric mean 0.35, minimum 0.25\nRows under 0.6: 2\n{slow}" in run.output
    assert run.output.endswith("Geometric mean 9.00, minimum 9.00\nRows under 0.6: 0\n")


def at(pointer, rows=1, columns=1, step=None, dtype=np.float32):
    """A column-major matrix."""
    step = step or rows
    memory = (ctypes.c_char * (step * columns * np.dtype(dtype).itemsize)).from_address(pointer.value)
    return np.frombuffer(memory, dtype).reshape(columns, step).T[:rows]


class MockCublas:
    """Some of cuBLAS's prototypes, on the host's memory."""

    def cublasCreate_v2(self, handle):
        handle.contents.value = 1

    def cublasSetStream_v2(self, handle, stream):
        assert stream.value == 7

    def cublasSetPointerMode_v2(self, handle, mode):
        handle.on_device = mode == 1

    def cublasIsamax_v2(self, handle, n, x, incx, result):
        assert handle.on_device
        at(result, dtype=np.int32)[:] = abs(at(x, 1, n, incx)).argmax() + 1

    def cublasStrmm_v2(self, handle, side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb, c, ldc):
        assert (handle.on_device, side, uplo, trans, diag) == (False, 0, 1, 0, 0)
        at(c, m, n, ldc)[:] = at(alpha) * np.triu(at(a, m, m, lda)) @ at(b, m, n, ldb)

    def cublasSgeam(self, handle, transa, transb, m, n, alpha, a, lda, beta, b, ldb, c, ldc):
        assert (transa, transb) == (1, 0)
        at(c, m, n, ldc)[:] = at(alpha) * at(a, n, m, lda).T + at(beta) * at(b, m, n, ldb)

    def cublasGemmEx(self, handle, transa, transb, m, n, k, alpha, *rest):
        a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, compute, algorithm = rest
        assert (transa, transb, a_type, b_type, c_type, compute, algorithm) == (0, 0, 14, 14, 14, 68, -1)
        a, b, c = (at(*x, ml_dtypes.bfloat16) for x in ((a, m, k, lda), (b, k, n, ldb), (c, m, n, ldc)))
        c[:] = at(alpha) * (a.astype(np.float32) @ b.astype(np.float32)) + at(beta) * c


@pytest.mark.parametrize(
    ("row", "names"),
    [
        (BlasRow("iamax", (10,)), ["hal", "cublas"]),
        (BlasRow("trmm", (7, 5)), ["hal", "cublas"]),
        (BlasRow("omatcopy_t", (7, 5)), ["hal", "cublas"]),
        (BlasRow("gemm", (7, 5, 3), "bfloat16"), ["hal", "cublas"]),
        (BlasRow("had", (10,)), ["hal"]),
    ],
    ids=str,
)
def test_cublas_is_called_as_its_header_says(monkeypatch, row, names):
    monkeypatch.setattr(cublas, "_load", MockCublas)
    monkeypatch.setattr(cublas, "_handle", cublas._handle.__wrapped__)
    monkeypatch.setattr(cublas, "library", lambda name: SimpleNamespace(stream=lambda: 7))
    monkeypatch.setattr(gpu_timing, "turn", lambda run, rival: (1.0, True))
    result = gpu.blas(row, ["hal", "cublas"], Options(1, 0))
    assert (result.failures, list(result.seconds)) == ([], names)
