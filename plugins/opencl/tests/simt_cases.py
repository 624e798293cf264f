"""Small graphs that reach each SIMT schedule, and kernels with planted faults: a script for Oclgrind.

To check another schedule, add a row to `CASES`. Oclgrind interprets each lane, so keep the sizes small.
"""

import sys
import traceback

import numpy as np

import hal
import hal.array_api as xp
import hal.runtime.device
from hal import nn

MARK = "== case "


def attention(q, k, v):
    return nn.softmax(q @ k.mT / 8) @ v


def scatter(x, values):
    x = x + 0
    x[xp.astype(abs(values) * 3, xp.int64) % x.shape[0]] = values
    return x


# A function, the shapes of its arguments, and their dtype unless it is float32. cpu_llvm gives the answers.
CASES = {
    "map": (lambda x, y: x * y + 1, [(1030,), (1030,)]),
    "map_of_halves": (lambda x, y: x + y, [(9, 64), (64,)], "float16"),
    "transpose": (lambda x: x.mT + 1, [(37, 45)]),
    "stencil": (lambda x: x[:-2, 1:] + x[2:, :-1], [(19, 33)]),
    "map_in_strips": (lambda x: x[1:, 1:] + x[:-1, :-1], [(132, 132)]),
    "map_in_runs": (lambda x: x[::-1] + 1, [(17001,)]),
    "sum_of_rows": (lambda x: xp.sum(x, axis=1), [(5, 300)]),
    "sum_of_columns": (lambda x: xp.sum(x, axis=0), [(70, 37)]),
    "split_sum": (xp.sum, [(20001,)]),
    "argmax": (lambda x: xp.argmax(x, axis=1), [(3, 700)]),
    "softmax": (nn.softmax, [(5, 131)]),
    "softmax_of_columns": (lambda x: nn.softmax(x, axis=0), [(9, 260)]),
    "layer_norm": (nn.layer_norm, [(3, 520), (520,), (520,)]),
    "matmul": (lambda a, b: a @ b, [(35, 21), (21, 67)]),
    "matmul_of_halves": (lambda a, b: a @ b, [(32, 32), (32, 32)], "bfloat16"),
    "deep_matmul": (lambda a, b: a @ b, [(8, 600), (600, 8)]),
    "batched_matmul": (lambda a, b: a @ b, [(16, 16, 4), (16, 4, 16)]),
    "batched_matmul_with_padding": (lambda a, b: a @ b, [(6, 7, 5), (6, 5, 9)]),
    "matrix_times_vector": (lambda a, b: a @ b, [(33, 130), (130,)]),
    "bytes_times_vector": (
        lambda a, b: xp.sum(xp.astype(a, xp.int64) * b, axis=1),
        [(17, 64), (64,)],
        "int8",
    ),
    "chain_of_matmuls": (lambda x, a, b: abs(x @ a) @ b, [(70, 8), (8, 12), (12, 9)]),
    "attention": (attention, [(1, 17, 8)] * 3),
    "attention_with_split_keys": (attention, [(1, 3, 8), (1, 1000, 8), (1, 1000, 8)]),
    "scan_of_rows": (lambda x: xp.cumulative_sum(x, axis=1), [(3, 150)]),
    "scan_of_columns": (lambda x: xp.cumulative_sum(x, axis=0), [(20, 9)]),
    "long_scan": (xp.cumulative_sum, [(9001,)]),
    "sort": (xp.sort, [(2, 77)]),
    "argsort": (xp.argsort, [(300,)]),
    "gather": (lambda x, at: x[xp.astype(at, xp.int64)], [(9, 5), (40,)]),
    "scatter": (scatter, [(11,), (300,)]),
}

# These go without the check for uninitialised values, and have the others.
UNINITIALISED = {
    "scatter",  # Oclgrind doesn't see that an atomic on 64 bits writes
    "batched_matmul_with_padding",  # multiplies a tile's padding too, and drops those sums
}

# A kernel's body, and what Oclgrind must say of it.
FAULTS = {
    "race": ("s[i] = i; if (i < 31) x[i] = s[31 - i];", "data race"),
    "overrun": ("x[i] = 1;", "Invalid write"),
    "uninitialised": ("if (s[i] > 0) x[0] = 1;", "uninitialized value"),
}


def check(function, shapes, dtype="float32"):
    """The data are small integers, so that the order of a sum hardly matters."""
    rng = np.random.default_rng(0)
    data = [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]
    found, expected = (
        hal.jit(function)(*(xp.asarray(x, device=device) for x in data)).numpy().astype("float64")
        for device in ("opencl", "cpu_llvm")
    )
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def plant(body, _):
    source = f"__kernel void f(__global float* x, __local float* s) {{ int i = get_local_id(0); {body} }}"
    x = xp.asarray(np.ones(31, "float32"))
    hal.Kernel.from_source(source, "f", {"x": "float32"}, language="opencl", writes=["x"])(
        x, grid=1, lanes=32, shared_bytes=128
    )
    hal.sync(x)


if __name__ == "__main__":
    hal.runtime.device.block_size = lambda nbytes: max(nbytes, 1)  # so that a buffer ends with its array
    for run, table in ((check, CASES), (plant, FAULTS)):
        for name in (name for name in sys.argv[1:] if name in table):
            print(MARK + name, file=sys.stderr, flush=True)
            try:
                run(*table[name])
            except Exception:
                traceback.print_exc()
            # A block from the pool would count as initialised, and a freed one confuses Oclgrind.
            hal.device("opencl").pool.free.clear()
