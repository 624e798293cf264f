"""What is only for GPUs, as far as Clang can check it without one."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import hal
import hal.array_api as xp
from hal import nn
from hal.plugin import dtypes
from plugins.cuda.tests import kernels
from tests.test_c_printer import missing

NVIDIA = ("NVIDIA CUDA", "cl_nv_device_attribute_query")
NVPTX = ("-cl-std=CL1.2", "--target=nvptx64-nvidia-nvcl")


@pytest.fixture(autouse=True)
def default_settings(pocl, monkeypatch):
    monkeypatch.delenv("HAL_OPENCL_FAMILY", raising=False)
    monkeypatch.delenv("HAL_OPENCL_PLAIN", raising=False)


def gpu(platform, extensions, capability=90):
    """The plugin's description of a made-up device."""
    import pyopencl as cl
    from hal_opencl.hardware import describe

    return describe(
        SimpleNamespace(
            name="GPU",
            vendor=platform,
            platform=SimpleNamespace(name=platform),
            extensions=f"cl_khr_fp64 cl_khr_int64_base_atomics {extensions}",
            type=cl.device_type.GPU,
            single_fp_config=-1,
            half_fp_config=-1,
            max_compute_units=4,
            max_work_group_size=1024,
            max_work_item_sizes=[1024, 1024, 64],
            local_mem_size=48 << 10,
            global_mem_size=1 << 30,
            compute_capability_major_nv=capability // 10,
            compute_capability_minor_nv=capability % 10,
            wavefront_width_amd=64,
        )
    )


def compiled(functions, features, *options):
    """PoCL's package brings Clang, under its version's name."""
    from hal_opencl.compiler import source_of
    from hal_opencl.dialect import dialect_for

    found = [path for folder in os.get_exec_path() for path in Path(folder).glob("clang-[0-9][0-9]")]
    if not found:
        missing("needs Clang (apt install clang)")
    source = source_of(functions, dialect_for("simt", features))
    command = [max(found), "-xcl", "-fasm", "-O1", "-S", "-o-", *options, "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:3000]
    return done.stdout


def exchanges():
    return [kernels.exchange(dtype, 64) for dtype in kernels.REAL]


def scheduled(pocl, hardware, monkeypatch, function, *shapes, dtype):
    """The kernels that `hardware` would get for `function`."""
    from hal_opencl.driver import OpenClDriver
    from hal_opencl.hardware import find

    def emit(functions):
        raise InterruptedError(functions)

    (host,) = (x for x in find() if x.info == pocl.info)
    driver = OpenClDriver(hardware._replace(device=host.device))
    monkeypatch.setattr(driver.compiler, "emit", emit)
    device = hal.Device(
        "gpu", 0, SimpleNamespace(open=lambda index: driver, tuning_records=None), hardware.info
    )
    with pytest.raises(InterruptedError) as caught:
        hal.jit(function)(*(xp.asarray(np.zeros(shape, dtype), device=device) for shape in shapes))
    return caught.value.args[0]


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        (NVIDIA, ("nvidia", 32)),
        ((*NVIDIA, 61), (None, 1)),
        (("Intel", "cl_intel_subgroups cl_intel_required_subgroup_size"), ("intel", 16)),
        (("AMD", "cl_khr_subgroup_shuffle cl_amd_device_attribute_query"), ("khr", 64)),
        (("Unknown size", "cl_khr_subgroup_shuffle"), (None, 1)),
    ],
)
def test_subgroups_are_used_where_their_size_is_known(device, expected, monkeypatch):
    features = gpu(*device).features
    assert (features.subgroups, features.subgroup_lanes) == expected
    monkeypatch.setenv("HAL_OPENCL_PLAIN", "1")
    assert gpu(*device).features.subgroups is None


@pytest.mark.parametrize("capability", [70, 90])
def test_exchanges_and_halves_in_ptx(capability):
    narrowings = [kernels.narrow(dtype, 32, width) for dtype in dtypes.HALVES for width in (1, 4)]
    text = compiled([*exchanges(), *narrowings], gpu(*NVIDIA, capability).features, *NVPTX)
    assert "shfl.sync.idx.b32" in text and "cvt.rn.f16.f32" in text
    assert ("cvt.rn.bf16x2.f32" in text) == (capability >= 80)


@pytest.mark.parametrize(
    ("function", "shapes", "dtype", "instruction"),
    [
        (xp.matmul, [(256, 256)] * 2, "float16", "mma.sync.aligned.m16n8k16.row.col.f32.f16"),
        (xp.matmul, [(256, 256)] * 2, "float64", "mma.sync.aligned.m16n8k8.row.col.f64"),
        (nn.attention, [(1, 4, 256, 64)] * 3, "bfloat16", "mma.sync.aligned.m16n8k16.row.col.f32.bf16"),
        (nn.softmax, [(64, 1024)], "bfloat16", "ex2.approx.f32"),
    ],
)
def test_schedules_in_ptx(pocl, monkeypatch, function, shapes, dtype, instruction):
    hardware = gpu(*NVIDIA)
    functions = scheduled(pocl, hardware, monkeypatch, function, *shapes, dtype=dtype)
    assert all(x.shared_bytes <= hardware.info.target.max_shared_bytes for x in functions)
    assert instruction in compiled(functions, hardware.features, *NVPTX)


@pytest.mark.parametrize(
    ("extensions", "standard", "function"),
    [
        ("cl_intel_subgroups cl_intel_required_subgroup_size", "CL1.2", "intel_sub_group_shuffle"),
        ("cl_khr_subgroup_shuffle cl_amd_device_attribute_query", "CL2.0", "sub_group_shuffle"),
    ],
)
def test_standard_shuffles(extensions, standard, function):
    options = [f"-cl-std={standard}", "--target=spir64", "-emit-llvm", "-cl-no-stdinc", "-includeopencl-c.h"]
    assert f"{len(function)}{function}jj" in compiled(exchanges(), gpu("", extensions).features, *options)


def test_half_arithmetic_where_it_is_offered(pocl, monkeypatch):
    hardware = gpu("", "cl_khr_fp16")
    functions = scheduled(pocl, hardware, monkeypatch, xp.add, (4096,), (4096,), dtype="float16")
    options = "-cl-std=CL1.2", "--target=amdgcn-amd-amdhsa", "-nogpulib", "-emit-llvm"
    assert "fadd half" in compiled(functions, hardware.features, *options)
