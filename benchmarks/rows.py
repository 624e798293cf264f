"""The sizes at which each kind of device is timed, and against which peers."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

import hal
from benchmarks.libraries import Host
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Row:
    name: str
    sizes: tuple[int, ...]
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.name} {'x'.join(map(str, self.sizes))}"

    def matches(self, text: str) -> bool:
        return text in f"{self} {self.dtype}"

    def inputs(self) -> list[Host]:
        rng = np.random.default_rng(0)
        return [draw(rng).astype(self.dtype) for draw in WORKLOADS[self.name].inputs(*self.sizes)]

    def redrawn(self, seed: int) -> "Row":
        """Each size between half and 1.4 times as large. A 1 stays, so that a vector stays a vector."""
        rng = np.random.default_rng([seed, zlib.crc32(str(self).encode())])
        free = self._free_axes()
        sizes = [round(n * 2 ** rng.uniform(-1, 0.5)) if i in free else n for i, n in enumerate(self.sizes)]
        return replace(self, sizes=tuple(sizes))

    def neighbour(self, varying: int) -> "Row":
        """The row with the first few of its sizes above 1 changed, each by a different amount."""
        changed = self._free_axes()[:varying]
        sizes = [n + i + 1 if i in changed else n for i, n in enumerate(self.sizes)]
        return replace(self, sizes=tuple(sizes))

    def _free_axes(self) -> list[int]:
        fixed = WORKLOADS[self.name].fixed if self.name in WORKLOADS else 0
        return [i for i, n in enumerate(self.sizes[: len(self.sizes) - fixed]) if n > 1]


@dataclass(frozen=True)
class Table:
    suite: str
    title: str
    peers: tuple[str, ...]
    rows: tuple[Row, ...]
    is_streaming: bool = False  # memory bounds all of its rows


_CPU_GRAPHS = (
    Row("bias_gelu", (1024, 1024)),
    Row("softmax", (1024, 1024)),
    Row("add_layernorm", (1024, 1024)),
    Row("column_stats", (1024, 1024)),
    Row("adam", (2**22,)),
    Row("black_scholes", (2**22,)),
    Row("stencil", (2048, 2048)),
    Row("nbody", (2048,)),
    Row("nearest_centroid", (16384, 1024, 32)),
    Row("attention_spelled_out", (512, 8, 64)),
    Row("swiglu_mlp", (256, 512, 2048)),
    Row("small_mlp", (8, 64)),
)
_CPU_GEMMS = (
    Row("gemm", (2048, 2048, 2048)),
    Row("gemm", (1024, 1024, 1024)),
    Row("gemm", (1025, 1023, 1021)),
    Row("gemm", (128, 128, 128)),
    Row("gemm", (16, 4096, 4096)),
    Row("gemm", (1, 4096, 4096)),
    Row("gemm", (32, 32, 65536)),
    Row("gemm", (65536, 32, 32)),
    Row("batched_gemm", (4096, 16, 16, 16)),
    Row("batched_gemm", (1024, 33, 33, 33)),
)
_CPU_MODELS = (Row("minilm", (128, 1)), Row("minilm", (128, 8)))

_CPU = (
    Table("graphs", "Fused graphs", ("torch", "inductor", "jax", "hal_torch", "dynamo"), _CPU_GRAPHS),
    Table("gemm", "GEMM, float32, [batch x] M x N x K", ("numpy", "torch", "jax"), _CPU_GEMMS),
    Table("gemm", "GEMM, bfloat16", ("torch",), (Row("gemm", (2048, 2048, 2048), "bfloat16"),)),
    Table("latency", "A tiny call, with its wait", ("jax",), (Row("tiny_call", (16,)),)),
    Table("compile", "The first call, with empty caches", ("inductor",), _CPU_GRAPHS),
    Table("model", "MiniLM-L6, tokens x batch", ("onnxruntime",), _CPU_MODELS),
)

_GPU_STREAMING_GRAPHS = (
    Row("bias_gelu", (16384, 4096), "bfloat16"),
    Row("softmax", (16384, 4096), "bfloat16"),
    Row("add_layernorm", (16384, 4096), "bfloat16"),
    Row("column_stats", (16384, 4096)),
    Row("adam", (2**26,)),
    Row("black_scholes", (2**26,)),
    Row("stencil", (8192, 8192)),
)
_GPU_OTHER_GRAPHS = (
    Row("nbody", (8192,)),
    Row("nearest_centroid", (262144, 1024, 32), "bfloat16"),
    Row("attention_spelled_out", (2048, 64, 64), "bfloat16"),
    Row("swiglu_mlp", (4096, 2048, 8192), "bfloat16"),
    Row("small_mlp", (8, 64)),
)
_GPU_GEMMS = (
    Row("gemm", (4096, 4096, 4096)),
    Row("gemm", (1024, 1024, 1024)),
    Row("gemm", (4097, 4095, 4093)),
    Row("gemm", (1025, 1023, 1021)),
    Row("gemm", (16, 4096, 4096)),
    Row("gemm", (1, 8192, 8192)),
    Row("gemm", (64, 64, 262144)),
    Row("gemm", (262144, 32, 32)),
    Row("batched_gemm", (16384, 16, 16, 16)),
    Row("batched_gemm", (4096, 33, 33, 33)),
)
_GPU_ONE_TOKEN = tuple(Row(f"one_token{kind}", (28672, 8192), "bfloat16") for kind in ("", "_int8", "_int4"))
_GPU_ATTENTION = tuple(
    Row(name, (4096, 4, 16, size), "bfloat16")
    for size in (64, 128)
    for name in ("attention", "causal_attention")
)
_GPU_DECODING = (
    Row("decoding", (4096, 16, 32, 8, 128), "bfloat16"),
    Row("decoding", (32768, 1, 32, 8, 128), "bfloat16"),
)


def _gpu_graphs(*peers: str) -> list[Table]:
    return [
        Table("graphs", "Graphs that memory bounds", peers, _GPU_STREAMING_GRAPHS, is_streaming=True),
        Table("graphs", "Other graphs", peers, _GPU_OTHER_GRAPHS),
    ]


def _cuda() -> list[Table]:
    backends = "cudnn", "flash"
    gemms = {
        d: tuple(replace(row, dtype=d) for row in _GPU_GEMMS) for d in ("bfloat16", "float32", "float64")
    }
    decoding = "One-token attention, keys x batch x heads x key heads x head size"
    transfers = Row("upload", (2**26,)), Row("download", (2**26,))
    return [
        *_gpu_graphs("torch", "inductor", "inductor_graphs", "jax", "hal_torch"),
        *(Table("gemm", f"GEMM, {d}, [batch x] M x N x K", ("torch",), rows) for d, rows in gemms.items()),
        Table(
            "gemm",
            "GEMM, float8 into bfloat16",
            ("torch",),
            (Row("float8_gemm", (4096,) * 3, "float8_e4m3fn"),),
        ),
        Table("gemm", "One token, outputs x inputs", (), _GPU_ONE_TOKEN, is_streaming=True),
        Table("attention", "Attention, tokens x batch x heads x head size", backends, _GPU_ATTENTION),
        Table("attention", decoding, backends, _GPU_DECODING, is_streaming=True),
        Table("latency", "A tiny call, on the host", ("torch",), (Row("tiny_call", (16,)),)),
        Table("transfer", "Transfers of float32, on the host", ("torch",), transfers),
    ]


def _blas(gemms: Sequence[int], gemv: int, axpy: int) -> list[Table]:
    products = [Row("gemm", (n, n, n)) for n in gemms] + [Row("gemv", (n, n)) for n in (gemv, gemv + 1)]
    return [
        Table("gemm", "GEMM and GEMV, float32", ("clblast",), tuple(products)),
        Table("gemm", "AXPY, float32", ("clblast",), (Row("axpy", (axpy,)), Row("axpy", (axpy + 1,)))),
    ]


def tables_for(device: hal.Device) -> list[Table]:
    if device.info.kind == "cpu":
        if device.plugin_name != "opencl":
            return list(_CPU)
        return [*_blas((256, 1024, 1025), 4096, 2**24), *(table for table in _CPU if table.suite != "gemm")]
    if device.plugin_name == "cuda":
        return _cuda()
    return [*_gpu_graphs("hal_cuda"), *_blas((256, 1024, 1025, 4096, 4097), 8192, 2**26)]
