"""Runs the node tests of the installed onnx package: `python -m tests.onnx_nodes [PATTERN...]`.

Each must pass by ONNX's own comparison, or be refused with the name of an operator or a type that it uses.
"""

import argparse
import fnmatch
import functools
import multiprocessing
import os
import re
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import hal.onnx

LEAST_PASSED = 1750


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def _arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def _is_used(missing, model):
    """Whether a refusal begins with the name of one of the model's operators or element types."""
    name = missing.split()[0].rpartition(".")[2]
    words = set(re.findall(r"\w+", onnx.printer.to_text(model).lower()))
    codes = {x.i for node in model.graph.node for x in node.attribute if x.name == "to"}
    words |= {onnx.TensorProto.DataType.Name(code).lower() for code in codes}
    return name.lower().replace("_", "") in words


def _compare(expected, results, case):
    """ONNX's comparison, of each tensor. On a whole sequence it skips the length, and fails on a scalar."""
    for wanted, result in zip(expected, results, strict=True):
        if isinstance(wanted, list):
            assert isinstance(result, list)
            _compare(wanted, result, case)
        else:
            Runner.assert_similar_outputs([wanted], [result], case.rtol, case.atol)


def _recast(model, inputs, form):
    """The model and its feeds, with every axis dynamic, or with all inputs but the first as weights."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    feeds = {info.name: x for info, x in zip(model.graph.input, inputs, strict=True)}
    for i, info in enumerate(model.graph.input):
        if form == "dynamic":
            for j, axis in enumerate(info.type.tensor_type.shape.dim):
                axis.dim_param = f"axis_{i}_{j}"
        elif form == "weights" and i and info.type.HasField("tensor_type"):
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(np.asarray(feeds.pop(info.name)), info.name)
            )
    return model, feeds


def outcome(name, form="given"):
    """("passed", "refused" or "failed"; the details)"""
    case = cases()[name]
    try:
        for inputs, expected in case.data_sets:
            model, feeds = _recast(case.model, _arrays(inputs), form)
            _compare(_arrays(expected), hal.onnx.backend.prepare(model).run(feeds), case)
    except hal.onnx.UnsupportedError as error:
        if error.missing and all(_is_used(missing, case.model) for missing in error.missing):
            return "refused", error.missing
        return "failed", f"refused without a name from the model: {error}"
    except Exception as error:
        return "failed", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    return "passed", ()


def _outcomes(form, names):
    return [(name, *outcome(name, form)) for name in names]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="such as 'test_conv*'; by default, all")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 8))
    parser.add_argument(
        "--form", choices=["given", "dynamic", "weights"], default="given", help=_recast.__doc__
    )
    arguments = parser.parse_args()
    start, patterns = time.monotonic(), arguments.patterns or ["*"]
    names = sorted(name for name in cases() if any(fnmatch.fnmatch(name, x) for x in patterns))
    counts, reasons = Counter(), Counter()
    # Neighbours often compile to the same code, which one process then finds in its cache.
    batches = [names[i : i + 16] for i in range(0, len(names), 16)]
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for results in pool.map(functools.partial(_outcomes, arguments.form), batches):
            for name, kind, details in results:
                counts[kind] += 1
                if kind == "failed":
                    print(f"FAILED {name}: {details}", flush=True)
                else:
                    reasons.update(details)
    print("Refused for:", ", ".join(f"{reason} ({n})" for reason, n in sorted(reasons.items())) or "nothing")
    totals = ", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "refused", "failed"))
    print(f"{totals}, of onnx {onnx.__version__} on {hal.device()} in {time.monotonic() - start:.0f} s")
    least = 1 if arguments.patterns else LEAST_PASSED
    if counts["passed"] < least:
        print(f"At least {least} must pass.")
    return int(counts["failed"] > 0 or counts["passed"] < least)


if __name__ == "__main__":
    sys.exit(main())
