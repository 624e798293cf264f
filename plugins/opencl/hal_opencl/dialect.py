"""OpenCL C as a dialect of the C printer."""

from dataclasses import replace

from hal.plugin import Dialect, dtypes
from hal_opencl import atomics
from hal_opencl.avx512 import Avx512Vectors
from hal_opencl.features import Features
from hal_opencl.numbers import NUMBERS, STORED
from hal_opencl.subgroups import with_subgroups
from hal_opencl.vectors import ClangVectors

# These two need no cl_khr_fp16.
_HALVES = """
static inline float hal_widen(hal_ushort x) { return vload_half(0, (const half*)&x); }
static inline ushort hal_narrow(float x) { hal_ushort y; vstore_half_rte(x, 0, (half*)&y); return y; }
"""
# A compiler may turn an operation between these casts into one on halves, as that has the same result.
_NATIVE_HALVES = """
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
static inline float hal_widen(ushort x) { return (float)as_half(x); }
static inline ushort hal_narrow(float x) { return as_ushort((half)x); }
"""

_TEMPLATES = {
    "lane": "get_local_id(0)",
    "barrier": "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)",
    "exchange": "{0}",  # a subgroup is one lane
    "table": "__constant",
    "clz": "clz(({u}){0})",
    "widen.float16": "hal_widen({0})",
    "narrow.float16": "hal_narrow({0})",
}

_SIMT = {
    **{f"group.{axis}": f"get_group_id({axis})" for axis in range(3)},
    "shared": "__local uchar* shared = (__local uchar*)hal_memory",
}

# A grid may run in waves, which only the global ids count across. Each group of a wave has its own scratch.
_SIMD = {
    **{f"group.{axis}": f"get_global_id({axis})" for axis in range(3)},
    "shared": "__global uchar* shared = hal_scratch + hal_pitch"
    " * (get_group_id(0) + get_num_groups(0) * (get_group_id(1) + get_num_groups(1) * get_group_id(2)))",
}
_PREFETCHES = {
    f"prefetch.{level}": f"__builtin_prefetch((const void*)(size_t){{0}}, 0, {4 - level})"
    for level in (1, 2, 3)
}


def dialect_for(family: str, features: Features) -> Dialect:
    numbers = {d: name for d, name in NUMBERS.items() if name != "double" or features.doubles}
    stored = {d.name: name for d, name in STORED.items() if name in numbers.values()}
    # OpenCL has no build option that turns off type-based alias analysis.
    aliases = "".join(f"typedef {name} __attribute__((may_alias)) hal_{name};\n" for name in numbers.values())
    templates = _TEMPLATES | _SIMT | atomics.templates(stored, features.wide_atomics)
    if features.pocl:  # which else sends all lanes the way of the first, after a barrier in a branch or loop
        templates["rejoin"] = _TEMPLATES["barrier"]
    simt = Dialect(
        name="OpenCL C",
        prelude=aliases + (_NATIVE_HALVES if features.halves else _HALVES),
        kernel="__kernel __attribute__((reqd_work_group_size({lanes}, 1, 1))) void {name}({params})",
        types={dtypes.bool_: "bool"} | {d: f"hal_{name}" for d, name in numbers.items()},
        bit_casts={dtypes.float32: ("as_uint", "as_float"), dtypes.float64: ("as_ulong", "as_double")},
        float32_suffix="",
        spaces={"global": "__global", "shared": "__local"},
        extra_params=("__local uint4* hal_memory",),
        words={8: "uint2", 16: "uint4"},
        templates=templates,
    )
    if family == "simt":
        return with_subgroups(simt, features)
    return replace(
        simt,
        spaces={"global": "__global", "shared": "__global"},
        extra_params=("__global uchar* hal_scratch", "ulong hal_pitch"),
        words={},
        vectors=Avx512Vectors() if features.avx512 else ClangVectors(features.pocl_cpu, features.halves),
        templates={**simt.templates, **_SIMD, **(_PREFETCHES if features.pocl_cpu else {})},
    )
