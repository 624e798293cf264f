"""BLAS, for every device. Each routine is a graph, so inside `hal.jit` it fuses with its neighbours.

Storage orders, transposes, offsets, leading dimensions and increments are views. Leading axes are a batch.
"""

from hal.blas.buffers import matrix, vector
from hal.blas.images import col2im, convgemm, im2col
from hal.blas.level1 import (
    asum,
    axpy,
    copy,
    dot,
    dotc,
    dotu,
    had,
    iamax,
    iamin,
    imax,
    imin,
    nrm2,
    scal,
    sum,
)
from hal.blas.level2 import gbmv, gemv, hbmv, hemv, hpmv, sbmv, spmv, symv, tbmv, tbsv, tpmv, tpsv, trmv, trsv
from hal.blas.level3 import gemm, hemm, her2k, herk, omatcopy, symm, syr2k, syrk, trmm, trsm
from hal.blas.rotations import rot, rotg, rotm, rotmg, swap
from hal.blas.updates import ger, gerc, geru, her, her2, hpr, hpr2, spr, spr2, syr, syr2

__all__ = [
    "asum", "axpy", "col2im", "convgemm", "copy", "dot", "dotc", "dotu", "gbmv", "gemm", "gemv", "ger",
    "gerc", "geru", "had", "hbmv", "hemm", "hemv", "her", "her2", "her2k", "herk", "hpmv", "hpr", "hpr2",
    "iamax", "iamin", "im2col", "imax", "imin", "matrix", "nrm2", "omatcopy", "rot", "rotg", "rotm", "rotmg",
    "sbmv", "scal", "spmv", "spr", "spr2", "sum", "swap", "symm", "symv", "syr", "syr2", "syr2k", "syrk",
    "tbmv", "tbsv", "tpmv", "tpsv", "trmm", "trmv", "trsm", "trsv", "vector",
]  # fmt: skip
