"""Compares hal with eager PyTorch on the samples of PyTorch's own operator database.

python -m tests.torch_operators [--compile [--dynamic]] [--gradients] [--dtype D] [--samples N] [name ...]

It runs on the lazy device, or through torch.compile, and fails if a result is wrong.
"""

import argparse
import importlib
import random
import sys
import warnings
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import hal.dynamo

# Their results are random, undefined or particular to a device, or lie outside the given tensor.
INCOMPARABLE = (
    "empty", "rand", "normal", "uniform", "bernoulli", "dropout", "multinomial", "cauchy", "exponential",
    "geometric", "rrelu", "fractional", "lowrank", "resize", "as_strided", "jiterator", "sparse",
    "max_unpool", "scaled_dot_product_attention", "multi_head_attention", "native_batch_norm",
)  # fmt: skip
TOLERANCES = {torch.float64: 1e-7, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def results(function, arguments, gradients):
    """The results, and the gradients of a weighted sum of them."""
    found = [x for x in tree_leaves(function(*arguments)) if isinstance(x, (torch.Tensor, int, float))]
    tracked = [x for x in found if isinstance(x, torch.Tensor) and x.requires_grad]
    if not gradients or not tracked:
        return found
    leaves = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.requires_grad]
    weights = [torch.arange(x.numel()).cos().view(x.shape).to(x.dtype).to(x.device) for x in tracked]
    return [*found, *torch.autograd.grad(tracked, leaves, weights, allow_unused=True, materialize_grads=True)]


def moved(arguments, device):
    copies = {}
    return tree_map_only(
        torch.Tensor,
        lambda x: copies.setdefault(id(x), x.detach().to(device, copy=True).requires_grad_(x.requires_grad)),
        arguments,
    )


def check(info, dtype, options):
    """Raises AssertionError for a wrong result. All samples on the lazy device run as one record."""
    gradients = (
        options.gradients and info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    )
    torch.manual_seed(0)
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=gradients))
    pairs = []
    for sample in random.Random(options.seed).sample(samples, min(options.samples, len(samples))):

        def function(first, args, kwargs):
            return info.op(first, *args, **kwargs)

        arguments = sample.input, sample.args, sample.kwargs
        expected = results(function, moved(arguments, "cpu"), gradients)
        if options.compile:
            torch._dynamo.reset()
            function = torch.compile(function, backend=hal.dynamo.backend, dynamic=options.dynamic)
        elif "device" in sample.kwargs:
            arguments = sample.input, sample.args, sample.kwargs | {"device": "hal"}
        device = "cpu" if options.compile else "hal"
        pairs.append((sample, results(function, moved(arguments, device), gradients), expected))
    tolerance = TOLERANCES.get(dtype, 2e-4)  # integers give float32 too
    for sample, found, expected in pairs:
        torch.testing.assert_close(
            tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), found),
            expected,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, sample=sample: f"{' '.join(text.split())} for {sample.summary()}",
        )


def main():
    from torch.testing._internal.common_methods_invocations import op_db

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    for flag in ("--compile", "--dynamic", "--gradients"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int, default=4, help="for each operator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part", type=int, nargs=2, default=(0, 1), metavar=("I", "N"), help="the Ith of N")
    options = parser.parse_args()
    if not options.compile:
        importlib.import_module("hal.torch")
    warnings.simplefilter("ignore")
    dtype, counts = getattr(torch, options.dtype), Counter()
    for info in op_db[options.part[0] :: options.part[1]]:
        skipped = (
            info.name not in options.names
            if options.names
            else any(x in info.full_name for x in INCOMPARABLE)
        )
        if skipped or dtype not in info.supported_dtypes("cpu"):
            continue
        hal.dynamo.fallbacks.clear()
        try:
            check(info, dtype, options)
            verdict, detail = (
                ("fell back", ", ".join(hal.dynamo.fallbacks)) if hal.dynamo.fallbacks else ("ran", "")
            )
        except Exception as error:
            wrong = isinstance(error, AssertionError) and " for SampleInput" in str(error)
            verdict, detail = "wrong" if wrong else "raised", f"{type(error).__name__}: {error}"
        counts[verdict] += 1
        print(f"{verdict}: {info.full_name} {' '.join(detail.split())[:450]}", flush=True)
    print(dict(counts))
    return bool(counts["wrong"])


if __name__ == "__main__":
    sys.exit(main())
