"""If, Loop, Scan and SequenceMap. The host drives them, and their bodies run on the device."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hal.base import dtypes
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.shapes import as_axis
from hal.onnx.graphs import Declared, Graph, aliases
from hal.onnx.running import Runner
from hal.onnx.site import Inline, Site
from hal.onnx.table import lowers
from hal.onnx.values import Tensor, Traced, on_host, row, stacked
from hal.runtime.device import Device


@lowers("If")
def branch(site: Site, condition: Node) -> Inline:
    graph: Graph = site["then_branch" if site.size(condition) else "else_branch"]
    if graph.inputs or len(graph.outputs) != len(site.op.outputs):
        raise ValueError(f"a branch takes no inputs, and must give {len(site.op.outputs)} outputs")
    return Inline([*graph.ops, *aliases(site.op.outputs, graph.outputs)])


def _driven(
    site: Site, count: int, drive: Callable[..., Sequence[Any]], *arguments: Traced
) -> tuple[Any, ...]:
    """`drive(body, *arguments)` on the host, for a body of `count` inputs. Outer constants stay constants."""
    graph: Graph = site["body"]
    if len(graph.inputs) != count:
        raise ValueError(f"its body must take {count} inputs, not {len(graph.inputs)}")
    outer = {name: site.lookup(name) for name in graph.captured}
    constants = {name: x for name, x in outer.items() if isinstance(x, Node) and site.facts.is_constant(x)}
    passed = [name for name in outer if name not in constants]
    runner, own = Runner(graph, site.session, [*graph.inputs, *passed], constants, {}), len(arguments)

    def run(*values: Any) -> Sequence[Any]:
        return drive(lambda *inputs: runner(*inputs, *values[own:]), *values[:own])

    return tuple(site.on_host(run, *arguments, *(outer[name] for name in passed)))


def _histories(steps: list[list[Tensor]], kinds: Sequence[Declared], device: Device) -> list[Tensor]:
    """The outputs of all steps, stacked. With no step, their shapes are the declared ones."""
    if steps:
        return [stacked(list(tensors), device) for tensors in zip(*steps)]
    shapes = ([n if isinstance(n, int) else 0 for n in kind.shape or ()] for kind in kinds)
    return [
        np.empty((0, *shape), dtypes.float32 if kind.dtype is None else kind.dtype)
        for shape, kind in zip(shapes, kinds)
    ]


@lowers("Loop")
def loop(site: Site, *operands: Traced) -> tuple[Any, ...]:
    carried, kinds, device = len(operands) - 2, site["body"].output_types, site.session.device
    if len(kinds) <= carried:
        raise ValueError(f"its body must give a condition and {carried} carried values")

    def drive(
        body: Callable[..., list[Any]], limit: Tensor | None, condition: Tensor | None, *state: Any
    ) -> list[Any]:
        going, steps = np.array(True) if condition is None else condition, []
        for i in itertools.count() if limit is None else range(on_host(limit).item()):
            # As in other runtimes, the body may end a loop that was given no condition.
            if not (going := on_host(going)).item():
                break
            going, *results = body(np.array(i, np.int64), going, *state)
            state = tuple(results[:carried])
            steps.append(results[carried:])
        return [*state, *_histories(steps, kinds[1 + carried :], device)]

    return _driven(site, len(operands), drive, *operands)


def _moved(x: Node, source: int, target: int) -> Node:
    order = [i for i in range(x.ndim) if i != as_axis(source, x.ndim)]
    order.insert(as_axis(target, x.ndim), source)
    return x if order == sorted(order) else ops.transpose(x, order)


@lowers("Scan")
def scan(site: Site, *operands: Node) -> tuple[Any, ...]:
    carried, kinds, device = (
        len(operands) - site["num_scan_inputs"],
        site["body"].output_types,
        site.session.device,
    )
    if not 0 <= carried < len(operands):
        raise ValueError(f"it can't scan {site['num_scan_inputs']} of {len(operands)} inputs")

    def options(side: str, nodes: Sequence[Node]) -> Any:
        given = (site[f"scan_{side}_{what}"] or [0] * len(nodes) for what in ("axes", "directions"))
        return zip(nodes, *given, strict=True)

    def drive(body: Callable[..., list[Any]], *values: Any) -> list[Any]:
        state, scanned, steps = values[:carried], values[carried:], []
        if len(lengths := {x.shape[0] for x in scanned}) > 1:
            raise ValueError(f"the inputs of a Scan must have one length, not {sorted(lengths)}")
        for i in range(lengths.pop()):
            results = body(*state, *(row(x, i, device) for x in scanned))
            state = tuple(results[:carried])
            steps.append(results[carried:])
        return [*state, *_histories(steps, kinds[carried:], device)]

    inputs = [
        _moved(ops.flip(x, axis) if back else x, axis, 0)
        for x, axis, back in options("input", operands[carried:])
    ]
    results = _driven(site, len(operands), drive, *operands[:carried], *inputs)
    outputs = [
        _moved(ops.flip(y, 0) if back else y, 0, axis)
        for y, axis, back in options("output", results[carried:])
    ]
    return *results[:carried], *outputs


@lowers("SequenceMap")
def sequence_map(site: Site, *operands: Traced) -> tuple[Any, ...]:
    count = len(site["body"].outputs)

    def drive(body: Callable[..., list[Any]], *values: Any) -> list[Any]:
        columns = [x if isinstance(x, list) else [x] * len(values[0]) for x in values]
        if len({len(column) for column in columns}) > 1:
            raise ValueError("the sequences of a SequenceMap must have one length")
        results = [body(*items) for items in zip(*columns)]
        return [[result[i] for result in results] for i in range(count)]

    return _driven(site, len(operands), drive, *operands)
