"""What a device has beyond OpenCL 1.2, where it can be known without compiling."""

import os
from typing import Literal, NamedTuple

import pyopencl as cl

from hal.plugin import PluginError

_OLDEST_NVIDIA = 70  # from which lanes are scheduled one by one, and a shuffle names those that it waits for
_IEEE = cl.device_fp_config.DENORM | cl.device_fp_config.INF_NAN | cl.device_fp_config.ROUND_TO_NEAREST
_INTEL_LANES = 16  # the one size that all Intel's GPUs have


class Features(NamedTuple):
    doubles: bool = True
    wide_atomics: bool = True
    pocl: bool = False
    subgroups: Literal["nvidia", "intel", "khr"] | None = None
    subgroup_lanes: int = 1
    capability: int = 0  # of an NVIDIA GPU, such as 90
    pocl_cpu: bool = (
        False  # which takes all of Clang's extensions, since it compiles straight to machine code
    )
    avx512: bool = False
    halves: bool = False  # IEEE's, with subnormals and rounding to nearest


def features_of(device: cl.Device) -> Features:
    extensions = set(device.extensions.split())
    pocl = device.platform.name == "Portable Computing Language"
    plain = Features("cl_khr_fp64" in extensions, "cl_khr_int64_base_atomics" in extensions, pocl)
    if _only_standard():
        return plain
    if "cl_khr_fp16" in extensions:
        plain = plain._replace(halves=device.half_fp_config & _IEEE == _IEEE)
    if pocl:  # its subgroups are barriers in disguise, and its NVIDIA devices are not NVIDIA's
        on_cpu = bool(device.type & cl.device_type.CPU)
        return plain._replace(pocl_cpu=on_cpu, avx512=on_cpu and "avx512" in device.name)
    if device.platform.name == "NVIDIA CUDA" and "cl_nv_device_attribute_query" in extensions:
        capability = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
        if capability >= _OLDEST_NVIDIA:
            return plain._replace(subgroups="nvidia", subgroup_lanes=32, capability=capability)
    if not device.type & cl.device_type.GPU:
        return plain
    if {"cl_intel_subgroups", "cl_intel_required_subgroup_size"} <= extensions:
        return plain._replace(subgroups="intel", subgroup_lanes=_INTEL_LANES)
    # The standard leaves a subgroup's size to the compiler. AMD's takes the wavefront's.
    if {"cl_khr_subgroup_shuffle", "cl_amd_device_attribute_query"} <= extensions:
        return plain._replace(subgroups="khr", subgroup_lanes=device.wavefront_width_amd)
    return plain


def _only_standard() -> bool:
    setting = os.environ.get("HAL_OPENCL_PLAIN") or "0"
    if setting not in ("0", "1"):
        raise PluginError(f"HAL_OPENCL_PLAIN is {setting!r}, but must be 0 or 1")
    return setting == "1"
