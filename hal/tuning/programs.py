"""What `hal tune` can watch: the standard shapes, a script, or a function in a module."""

import functools
import importlib
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import hal.array_api as xp
from hal import blas, nn
from hal.lazy.jit import jit
from hal.runtime.device import Device
from hal.tuning.session import Programs, run_through


class NoProgramError(LookupError):
    """A name that was given for a program names none."""


class _Standard(NamedTuple):
    title: str
    function: Callable[..., Any]
    shapes: Sequence[tuple[int, ...]]
    dtype: str = "float32"
    varying: bool = False  # compiled for any size of the bucket


def _standard_calls(gpu: bool) -> Iterator[_Standard]:
    """Sizes are larger on a GPU, where models run in bfloat16."""
    large, usual = (4096, "bfloat16") if gpu else (1024, "float32")
    square = (large, large)
    for n in (large // 8, large // 4, large // 2, large, large + 1, 2 * large):
        yield _Standard("gemm", xp.matmul, [(n, n), (n, n)], usual)
    for dtype in sorted({"float32", "float64", "float16", "bfloat16"} - {usual}):
        yield _Standard("gemm", xp.matmul, [square] * 2, dtype)
    for n in (large // 16, large // 4, large // 4 + 1, large + 1) if gpu else ():
        yield _Standard("gemm", xp.matmul, [(n, n), (n, n)])
    varied = [(70, 90, 120), (300, 256, 200), (900, 1000, 768), (1100, 1536, 1300)]
    for m, n, k in varied + [(4000, 4200, 3800)] * gpu:
        yield _Standard("gemm", xp.matmul, [(m, k), (k, n)], usual, varying=True)
    yield _Standard("batched gemm", xp.matmul, [(large // 16, 128, 128)] * 2, usual)
    yield _Standard("transposed gemm", lambda a, b: a.mT @ b, [square] * 2, usual)
    for dtype in dict.fromkeys((usual, "float32", "float64", "complex64")):
        yield _Standard("blas.gemm", lambda a, b, c: blas.gemm(a, b, c, 2.0, 0.5), [square] * 3, dtype)
    yield _Standard("blas.syrk", blas.syrk, [square] * 2)
    yield _Standard("blas.trmm", blas.trmm, [square] * 2)
    for rows in (16, 128, large):
        yield _Standard("linear", nn.linear, [(rows, large), square, (large,)], usual)
    layer = [(large // 2, large // 2), (2 * large, large // 2), (2 * large,)]
    yield _Standard("linear+gelu", lambda *given: nn.gelu(nn.linear(*given)), layer, usual)
    for n in (large, 2 * large + 1):
        yield _Standard("gemv", xp.matmul, [(n, n), (n,)])
        yield _Standard("transposed gemv", xp.matmul, [(n,), (n, n)])
    for n in (64 * large, 4096 * large):
        yield _Standard("axpy", lambda x, y: 2 * x + y, [(n,), (n,)])
        yield _Standard("dot", xp.vecdot, [(n,), (n,)])
    yield _Standard("bias+gelu", lambda x, b: nn.gelu(x + b), [square, (large,)], usual)
    yield _Standard("softmax", nn.softmax, [square], usual)
    yield _Standard("layer norm", nn.layer_norm, [square, (large,), (large,)], usual)
    for features in (64, 128):
        heads = [(large // 128, large // 2, features)] * 3
        yield _Standard("attention", nn.attention, heads, usual)
        yield _Standard("causal attention", functools.partial(nn.attention, causal=True), heads, usual)


def standard(device: Device) -> Programs:
    rng, jitted = np.random.default_rng(0), dict[object, Callable[..., Any]]()
    for title, function, shapes, dtype, varying in _standard_calls(device.info.kind != "cpu"):
        if dtype in device.info.dtypes:
            drawn = (rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes)
            arrays = [xp.asarray(values, device=device) for values in drawn]
            dynamic = {i: range(len(shape)) for i, shape in enumerate(shapes) if varying}
            compiled = jit(function, dynamic=dynamic)
            compiled = jitted.setdefault(function, compiled) if varying else compiled
            yield title, functools.partial(run_through, compiled, *arrays)


def named(name: str, arguments: Sequence[str]) -> Programs:
    """A script, or module:function. It finds `arguments` in sys.argv."""
    module, _, attribute = name.rpartition(":")
    is_script = Path(name).is_file()
    if not is_script and not all(part.isidentifier() for part in [*module.split("."), attribute]):
        raise NoProgramError(f"{name!r} is not a file, nor of the form module:function")

    def run() -> None:
        earlier = sys.argv, sys.path[:]
        sys.argv = [name, *arguments]
        sys.path.insert(0, str(Path(name).resolve().parent if is_script else Path.cwd()))
        try:
            runpy.run_path(name, run_name="__main__") if is_script else run_through(
                _function(module, attribute)
            )
        except SystemExit as end:
            if end.code:
                raise
        finally:
            sys.argv, sys.path[:] = earlier

    return [(Path(name).name if is_script else attribute, run)]


def _function(module: str, name: str) -> Callable[..., object]:
    try:
        function = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise NoProgramError(f"there is no module {module!r}") from None
    if not callable(function):
        raise NoProgramError(f"module {module!r} has no function {name!r}")
    return function  # type: ignore[no-any-return]
