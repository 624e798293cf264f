"""hal and its peers behind one interface, each with its own best built-ins."""

import functools
import importlib.util
import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hal
from hal.lazy import storage
from hal.runtime import dlpack

Host = NDArray[Any]
Function = Callable[..., Any]

EPSILON = 1e-5  # of layer norms

# The module that each peer needs.
PEERS = {
    "numpy": "numpy",
    **dict.fromkeys(("torch", "inductor", "inductor_graphs", "cudnn", "flash"), "torch"),
    "jax": "jax",
    "onnxruntime": "onnxruntime",
    "openblas": "scipy",
    "cublas": "torch",
    "clblast": "pyopencl",
    "hal_cuda": "hal",
    **dict.fromkeys(("hal_torch", "dynamo"), "torch"),
}


@dataclass(frozen=True)
class Library:
    ops: Any  # what a workload takes as `xp`
    compile: Callable[[Function], Function] = lambda function: function
    upload: Callable[[Host], Any] = np.asarray
    wait: Callable[[Any], Any] = lambda array: None
    download: Callable[[Any], Host] = np.asarray
    from_tensor: Callable[[Any], Any] | None = None  # if it exchanges PyTorch's tensors without the host
    stream: Callable[[], int] = lambda: 0  # the CUDA stream that it works on
    device: str | None = None  # elsewhere than on CUDA, it works on the queue of this device of hal's


def installed_peers() -> list[str]:
    return [name for name, module in PEERS.items() if importlib.util.find_spec(module) and _is_usable(name)]


def _is_usable(name: str) -> bool:
    if name not in ("clblast", "hal_cuda"):
        return True
    try:
        return hal.device().plugin_name == "opencl" and bool(library(name))
    except (OSError, hal.DeviceNotFoundError):
        return False


def outputs(returned: Any, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """A workload's results. One that returns nothing has updated its last argument."""
    return returned if type(returned) is tuple else (arguments[-1] if returned is None else returned,)


@functools.cache
def torch_device() -> str:
    """PyTorch's name for hal's default device; beside an OpenCL GPU, for any GPU that it can reach."""
    import torch

    device = hal.device()
    if device.plugin_name == "cuda":
        if not torch.cuda.is_available():
            raise RuntimeError("the benchmark needs a PyTorch with CUDA to time a CUDA device")
        torch.cuda.set_device(dlpack.dlpack_device(device)[1])
    on_gpu = device.info.kind != "cpu" and torch.cuda.is_available()
    return f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu"


@functools.cache
def library(name: str) -> Library:
    """Imports it only now, so that a caller can set its environment first."""
    makers: dict[str, Callable[[], Library]] = {
        "hal": lambda: _hal(hal.device()),
        "hal_cuda": lambda: _hal(hal.device("cuda")),
        "numpy": _numpy,
        "torch": _torch,
        "inductor": _inductor,
        "inductor_graphs": _inductor_graphs,
        "hal_torch": _hal_torch,
        "dynamo": _dynamo,
        "cudnn": lambda: _attention_backend("CUDNN_ATTENTION"),
        "flash": lambda: _attention_backend("FLASH_ATTENTION"),
        "jax": _jax,
        "clblast": _clblast,
    }
    return makers[name]()


def _namespace(module: Any, **own: Function) -> SimpleNamespace:
    """NumPy's names from `module`, unless `own` has them."""
    common = ("exp", "log", "sqrt", "tanh", "sum", "min")
    return SimpleNamespace(**{name: getattr(module, name) for name in common} | own)


def _axpy(factor: float, x: Any, y: Any) -> None:
    y += factor * x


def _hal(device: hal.Device) -> Library:
    import hal.array_api as xp
    from hal import nn

    def from_tensor(tensor: Any) -> hal.Array:
        """A copy, as work on shared memory waits. `asarray` would compile a kernel to make it."""
        shared, layout = dlpack.adopt(tensor, device)
        own = device.allocate(layout.shape, shared.dtype)
        device.queue.copy(own, shared)
        return hal.Array(storage.holding(own), (own.shape, own.dtype, device, own.shape, ()))

    ops = _namespace(
        xp,
        erf=nn.erf,
        rsqrt=nn.rsqrt,
        gelu=nn.gelu,
        silu=nn.silu,
        softmax=nn.softmax,
        layer_norm=lambda x, scale, shift: nn.layer_norm(x, scale, shift, EPSILON),
        mean_var=lambda x, axis: (xp.mean(x, axis=axis), xp.var(x, axis=axis)),
        attention=nn.attention,
        float8_linear=lambda x, w: xp.astype(x, xp.bfloat16) @ xp.astype(w, xp.bfloat16).mT,
        quantized_linear=nn.quantized_linear,
        axpy=_axpy,
    )
    return Library(
        ops,
        hal.jit,
        functools.partial(xp.asarray, device=device),
        hal.sync,
        from_tensor=from_tensor if device.info.dlpack else None,
        stream=lambda: device.queue.handle.address,
        device=device.name,
    )


def _numpy() -> Library:
    from scipy import special

    def layer_norm(x: Host, scale: Host, shift: Host) -> Any:
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + EPSILON) * scale + shift

    ops = _namespace(
        np,
        erf=special.erf,
        rsqrt=lambda x: 1 / np.sqrt(x),
        gelu=lambda x: x * special.ndtr(x),
        silu=lambda x: x * special.expit(x),
        softmax=lambda x: special.softmax(x, axis=-1),
        layer_norm=layer_norm,
        mean_var=lambda x, axis: (x.mean(axis), x.var(axis)),
        axpy=_axpy,
    )
    return Library(ops)


def _torch() -> Library:
    import torch
    from torch.nn import functional

    def upload(values: Host) -> Any:
        """As bytes, because PyTorch doesn't know NumPy's narrow floats."""
        return torch.tensor(values.view(np.uint8)).view(getattr(torch, values.dtype.name))

    def attention(q: Any, k: Any, v: Any, causal: bool) -> Any:
        grouped = q.shape[-3] != k.shape[-3]
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)

    one = functools.cache(lambda device: torch.ones((), device=device))

    def float8_linear(x: Any, w: Any) -> Any:
        if x.dtype == torch.float64:
            return x @ w.mT
        return torch._scaled_mm(x, w.mT, one(x.device), one(x.device), out_dtype=torch.bfloat16)

    def quantized_linear(x: Any, codes: Any, scales: Any, bits: int) -> Any:
        """Only a reference: it stores the weight."""
        if bits == 4:
            runs = codes.view(len(codes), -1, 16)
            codes = torch.cat([runs & 15, runs >> 4], -1).to(torch.int8) - 8
        return x @ (codes.view(*scales.shape, -1) * scales[..., None]).flatten(1).mT

    ops = _namespace(
        torch,
        min=torch.amin,
        erf=torch.erf,
        rsqrt=torch.rsqrt,
        gelu=functional.gelu,
        silu=functional.silu,
        softmax=lambda x: torch.softmax(x, -1),
        layer_norm=lambda x, scale, shift: functional.layer_norm(x, scale.shape, scale, shift, EPSILON),
        mean_var=lambda x, axis: torch.var_mean(x, axis, correction=0)[::-1],
        attention=attention,
        float8_linear=float8_linear,
        quantized_linear=quantized_linear,
        axpy=_axpy,
    )
    if hal.device().info.kind == "cpu":
        torch.set_num_threads(hal.device().info.target.cores)
        return Library(ops, upload=upload, download=lambda x: x.double().numpy())
    torch.set_float32_matmul_precision("highest")  # no TF32
    return Library(
        ops,
        upload=lambda values: torch.from_numpy(values).to(torch_device()),
        wait=lambda x: torch.cuda.synchronize(),
        download=lambda x: x.cpu().numpy(),
        from_tensor=torch.clone,
    )


def _attention_backend(backend: str) -> Library:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def compile(function: Function) -> Function:
        def run(*arguments: Any) -> Any:
            with sdpa_kernel(getattr(SDPBackend, backend)):
                return function(*arguments)

        return run

    return replace(library("torch"), compile=compile)


def _inductor() -> Library:
    import torch

    def compile(function: Function) -> Function:
        torch.compiler.reset()  # or earlier rows count towards Dynamo's limit on recompiles
        return torch.compile(function, fullgraph=True, dynamic=False)

    return replace(library("torch"), compile=compile)


def _inductor_graphs() -> Library:
    """Captured by hand, for fixed arguments. Inductor's own capture would copy them at each call."""
    import torch

    def compile(function: Function) -> Function:
        compiled, graph = library("inductor").compile(function), torch.cuda.CUDAGraph()
        captured: list[Any] = []

        def run(*arguments: Any) -> Any:
            if not captured:
                for _ in range(2):  # compiling and tuning can't be captured
                    compiled(*arguments)
                with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                    captured.append(compiled(*arguments))
            graph.replay()
            return captured[0]

        return run

    return replace(library("torch"), compile=compile)


def _through_dynamo(backend: Function) -> Library:
    import torch

    torch._dynamo.config.recompile_limit = 256  # all rows count as one function
    compile = functools.partial(torch.compile, backend=backend, fullgraph=True, dynamic=False)
    return replace(library("torch"), compile=compile)


def _hal_torch() -> Library:
    import hal.dynamo

    return _through_dynamo(hal.dynamo.backend)


def _dynamo() -> Library:
    """Its own cost for a call, which any backend pays: this one repeats its first results."""

    def backend(graph: Function, examples: Sequence[Any]) -> Function:
        results = graph(*examples)
        return lambda *_: results

    return _through_dynamo(backend)


def _clblast() -> Library:
    from benchmarks import clblast

    clblast.load()
    return Library(
        SimpleNamespace(axpy=clblast.axpy),
        upload=clblast.Array,
        wait=lambda x: hal.device().queue.synchronize(),
        download=clblast.Array.numpy,
    )


@functools.cache
def _jax_stream() -> int:
    """XLA tells only callbacks."""
    import jax
    from jax.experimental.buffer_callback import buffer_callback

    found, x = [], jax.numpy.zeros(4)
    note = buffer_callback(
        lambda context, *_: found.append(context.stream),
        jax.ShapeDtypeStruct(x.shape, x.dtype),  # type: ignore[no-untyped-call]
        has_side_effect=True,
    )
    jax.jit(note)(x).block_until_ready()
    return int(found[0])


def _jax() -> Library:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes most of a GPU's memory
    import jax
    import jax.numpy as jnp

    ops = _namespace(
        jnp,
        erf=jax.lax.erf,
        rsqrt=jax.lax.rsqrt,
        gelu=functools.partial(jax.nn.gelu, approximate=False),
        silu=jax.nn.silu,
        softmax=jax.nn.softmax,
        layer_norm=lambda x, scale, shift: jax.nn.standardize(x, epsilon=EPSILON) * scale + shift,
        mean_var=lambda x, axis: (x.mean(axis), x.var(axis)),
    )
    on_cpu = Library(ops, jax.jit, jnp.array, operator.methodcaller("block_until_ready"))
    if hal.device().info.kind == "cpu":
        return on_cpu

    def without_tf32(function: Function) -> Function:
        def traced(*arguments: Any) -> Any:
            with jax.default_matmul_precision("highest" if arguments[0].dtype == np.float32 else "default"):
                return function(*arguments)

        return jax.jit(traced)

    return replace(on_cpu, compile=without_tf32, from_tensor=jnp.from_dlpack, stream=_jax_stream)
