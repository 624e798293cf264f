"""From Dynamo's graph, through AOTAutograd, to graphs of operators."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import guard_bool

from hal.aten import DECOMPOSITIONS
from hal.aten.decompositions import COMPOSITES
from hal.aten.table import is_composite
from hal.dynamo.kept import versions
from hal.dynamo.program import Options, compile_graph
from hal.runtime import discovery

_MANY = 4  # inputs whose shapes are equal by more than chance


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The options are "device", a hal device or its name, and "freeze". Inductor's modes change nothing."""
    given = dict(options or {})
    device, freeze = given.pop("device", None), given.pop("freeze", False)
    if given:
        raise ValueError(
            f"the hal backend's options are 'device' and 'freeze', not {', '.join(map(repr, given))}"
        )
    if not isinstance(freeze, bool):
        raise TypeError(f"the option 'freeze' is True or False, not {freeze!r}")
    chosen = None if device is None else discovery.device(device)

    def compiler(graph: torch.fx.GraphModule, inputs: Sequence[Any], backward: bool, freeze: bool) -> Any:
        context = torch._guards.TracingContext.try_get()
        metadata = None if backward or context is None else context.fw_metadata
        weights = frozenset(metadata.static_input_indices if metadata else ())
        with unset_fake_temporarily():
            return compile_graph(graph, Options(chosen, weights, freeze, backward))

    _equate_sizes(module)
    _reshape_for_views(module)
    with _own_composites():
        return aot_autograd(
            fw_compiler=functools.partial(compiler, backward=False, freeze=False),
            bw_compiler=functools.partial(compiler, backward=True, freeze=False),
            inference_compiler=functools.partial(compiler, backward=False, freeze=freeze),
            partition_fn=min_cut_rematerialization_partition,
            decompositions=DECOMPOSITIONS,
            keep_inference_input_mutations=True,
        )(module, example_inputs)


def _equate_sizes(module: torch.fx.GraphModule) -> None:
    """Dynamo gives each layer's cache a length of its own. With one for all, the layers share their kernels.

    Comparing symbolic sizes makes Dynamo guard the answer, so a call where they differ is traced anew.
    """
    alike = defaultdict(list)
    for node in module.graph.find_nodes(op="placeholder"):
        if isinstance(example := node.meta.get("example_value"), torch.Tensor):
            shape: Any = example.shape
            extents = tuple(n if isinstance(n, int) else (n.node.hint,) for n in shape)
            if (None,) not in extents:
                alike[extents].append(example.shape)
    for first, *others in (shapes for shapes in alike.values() if len(shapes) >= _MANY):
        for shape in others:
            for a, b in zip(first, shape):
                guard_bool(a == b)


def _reshape_for_views(module: torch.fx.GraphModule) -> None:
    """A program may view attention's result in a way that only the strides of PyTorch's kernel allow."""
    if any(node.target is torch.nn.functional.scaled_dot_product_attention for node in module.graph.nodes):
        for node in module.graph.find_nodes(op="call_method", target="view"):
            is_written = versions([node.meta["example_value"]]) != [0]  # a copy would lose the write
            if not (is_written or node.kwargs or isinstance(node.args[-1], torch.dtype)):
                node.target = "reshape"
        module.recompile()


@contextlib.contextmanager
def _own_composites() -> Iterator[None]:
    """Only tracing, which holds Dynamo's lock, consults an operator's Python kernels."""
    keys = torch._C.DispatchKey
    before = {op: dict(op.py_kernels) for op in COMPOSITES}
    for op, kernel in COMPOSITES.items():
        op.py_kernels[keys.Autograd] = kernel
        if is_composite(op):
            op.py_kernels[keys.CompositeImplicitAutograd] = kernel
        op._dispatch_cache.clear()
    try:
        yield
    finally:
        for op, kernels in before.items():
            op.py_kernels.clear()
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()
