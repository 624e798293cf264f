"""What the suite knows of each routine of hal.blas."""

import inspect
from collections.abc import Callable
from typing import Any

from hal import blas
from hal.base import dtypes
from hal.base.dtypes import DType

REAL = [dtypes.float32, dtypes.float64, dtypes.float16, dtypes.bfloat16]
COMPLEX = [dtypes.complex64, dtypes.complex128]

_POSITIONS = ("iamax", "iamin", "imax", "imin")
_NORMS = ("asum", "nrm2")
_SUMS = ("dot", "dotu", "dotc", "sum")
_REAL_SCALARS = {
    "her": ["alpha"],
    "hpr": ["alpha"],
    "herk": ["alpha", "beta"],
    "her2k": ["beta"],
    "rot": ["c"],
}


class Routine:
    def __init__(self, name: str) -> None:
        self.name = name
        self.function: Callable[..., Any] = getattr(blas, name)
        parameters = inspect.signature(self.function).parameters.values()
        self.arrays = [x.name for x in parameters if x.kind == x.POSITIONAL_ONLY]
        self.flags = [x.name for x in parameters if x.default is False]
        self.scalars = [x.name for x in parameters if x.annotation == "Scalar"]
        self.real_scalars = _REAL_SCALARS.get(name, [])
        self.is_hermitian = name[0] == "h" and name != "had"
        self.is_solve = name.endswith(("sv", "sm"))
        self.is_position = name in _POSITIONS
        self.dtypes = REAL * (not self.is_hermitian) + COMPLEX * (name not in ("dot", "ger", "rotm"))
        self.written = self.arrays[-1:] * (name not in _POSITIONS + _NORMS + _SUMS)
        if name in ("swap", "rot", "rotm"):
            self.written = ["x", "y"]

    def __repr__(self) -> str:
        return self.name

    def result_dtype(self, dtype: DType) -> DType:
        return dtypes.int64 if self.is_position else dtypes.real_of(dtype) if self.name in _NORMS else dtype


# rotg and rotmg take no vectors, and have cases of their own.
ROUTINES = {name: Routine(name) for name in blas.__all__ if name not in ("rotg", "rotmg", "matrix", "vector")}
