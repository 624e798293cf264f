"""What all routines share: their way to the device, and the checks of their arguments."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from hal.base import dtypes
from hal.base.errors import DeviceMismatchError
from hal.base.sizes import Shape
from hal.graph import ops
from hal.graph.node import Node
from hal.layers.floats import widen
from hal.lazy.array import Array, node_of
from hal.lazy.jit import jit

F = TypeVar("F", bound=Callable[..., Any])

_DTYPES = dtypes.INEXACT - dtypes.FLOAT8


def routine(*written: str) -> Callable[[F], F]:
    """Makes a jitted routine of a function whose positional-only parameters are arrays. It returns those that
    are named as `written`, if any."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        names = [name for name, x in signature.parameters.items() if x.kind == x.POSITIONAL_ONLY]
        flags = [name for name, x in signature.parameters.items() if x.default is False]
        count, places = len(names), [names.index(name) for name in written]

        def traced(*args: Any, **options: Any) -> Any:
            arrays = dict(zip(names, args))
            try:
                _check_arrays(arrays, written)
                options |= {name: _flag(name, options[name]) for name in flags if name in options}
                result = function(*args, **options)
            except (TypeError, ValueError) as error:  # of two sizes that differ, either may be the wrong one
                shapes = ", ".join(f"{name} {x.shape}" for name, x in arrays.items())
                error.args = (f"{function.__name__} of {shapes}: {error}",)
                raise
            return None if written else result

        jitted = jit(traced)

        @functools.wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            for name, x in zip(names, args):
                if type(x) is not Array:
                    kind = type(x).__name__
                    raise TypeError(
                        f"{function.__name__}: {name} must be a hal array, not {kind}; see asarray"
                    )
            if len(args) > count or options:  # a NumPy scalar would become an array
                args = tuple([x.item() if isinstance(x, np.generic) else x for x in args])
                options = {key: x.item() if isinstance(x, np.generic) else x for key, x in options.items()}
            try:
                result = jitted(*args, **options)
            except DeviceMismatchError:
                given = signature.bind(*args, **options).arguments.items()
                found = ", ".join(f"{name} on {x.device}" for name, x in given if isinstance(x, Array))
                raise DeviceMismatchError(f"{function.__name__} needs one device, but has {found}") from None
            if not places:
                return result
            return args[places[0]] if len(places) == 1 else tuple([args[i] for i in places])

        return call  # type: ignore[return-value]

    return decorate


def _check_arrays(arrays: dict[str, Array], written: tuple[str, ...]) -> None:
    for name, x in arrays.items():
        first, like = next(iter(arrays.items()))
        if x.dtype not in _DTYPES:
            raise TypeError(f"{name} must be a float of 16 bits or more, or complex, not {x.dtype}")
        if x.dtype != like.dtype:
            raise TypeError(f"{name} is {x.dtype}, but {first} is {like.dtype}")
        if name in written and (reason := x._why_readonly()):
            raise ValueError(f"{name} can't be written to: {reason}")


def _flag(name: str, given: Any) -> bool:
    """BLAS's letters are refused, since "U" would be true."""
    if not isinstance(given, int) or given not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {given!r}")
    return bool(given)


def require_kind(name: str, x: Array, is_complex: bool, otherwise: str) -> None:
    if (x.dtype.kind == "c") != is_complex:
        raise TypeError(
            f"{name} must be {'complex' if is_complex else 'real'}; for {x.dtype}, use {otherwise}"
        )


def integer(name: str, given: Any) -> int:
    try:
        return operator.index(given)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {given!r}") from None


def last(name: str, x: Array, rank: int) -> tuple[int, ...]:
    """The extents of a vector or a matrix. The axes before them are a batch."""
    if x.ndim < rank:
        raise ValueError(f"{name} must have at least {rank} dimensions, not shape {x.shape}")
    return x.shape[x.ndim - rank :]


def runs_down(x: Array) -> bool:
    """Whether a matrix's memory runs down its columns."""
    down, across = x._layout().strides[-2:]
    return abs(down) < abs(across) and min(x.shape[-2:]) > 1


def read(name: str, x: Array, batch: Shape, *extents: int) -> Node:
    """The array's widened value, which must have these last extents, broadcast to the batch."""
    own = x.shape[: max(x.ndim - len(extents), 0)]
    fits = len(own) <= len(batch) and all(n in (1, wanted) for n, wanted in zip(own[::-1], batch[::-1]))
    if not fits or x.shape[len(own) :] != extents:
        raise ValueError(f"{name} must have shape {(*batch, *extents)}, not {x.shape}")
    node = widen(node_of(x))
    return node if own == batch else ops.broadcast(node, (*batch, *extents))
