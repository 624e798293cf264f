"""Generates, for one signature of a jitted function, the few lines of Python that a call has to run."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hal.base.counters import counters
from hal.base.dtypes import uint8
from hal.base.interrupts import uninterrupted
from hal.compiler.passes import Fused
from hal.lazy import trees
from hal.lazy.array import Array
from hal.lazy.storage import Storage, holding, lock, tracer
from hal.lazy.trace import Compiled
from hal.lazy.trees import static_key
from hal.runtime.buffer import Buffer, Fault
from hal.runtime.pool import block_size

Dispatch = Callable[[tuple[Any, ...], dict[str, Any]], Any]

MISS = object()


def has_fast_path(compiled: Compiled) -> bool:
    """Donations, and writes that meet index checks or shared memory, need the care of `Compiled.run`."""
    plan, count = compiled.plan, len(compiled.plan.outputs) - len(compiled.written)
    donates = any(isinstance(output, int) for output in plan.outputs[:count])
    return not (donates or (compiled.written and (compiled.shared or plan.program.fused.messages)))


class _Source:
    """Values reach the generated text only as names, so nothing of a user's is ever code."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {"MISS": MISS}
        self._fresh = (f"v{i}" for i in itertools.count())

    def variable(self) -> str:
        return next(self._fresh)

    def name(self, value: Any) -> str:
        name = self.variable()
        self.values[name] = value
        return name


def fast_path(compiled: Compiled, tree: trees.Tree, leaves: Sequence[Any], varying: set[int]) -> Dispatch:
    """A function that runs `compiled` on arguments like `leaves`, and gives MISS for any others."""
    source = _Source()
    name, names = source.name, list[str]()
    assert tree is not None
    positional, keywords = tree[2]
    guards = [f"if not {name(compiled)}.valid: return MISS"] if compiled.frozen else []
    guards.append(f"if {name(tracer.get)}() is not None: return MISS")
    guards += _unpack(source, "args", positional, names, typed=False)
    guards += _unpack(source, "kwargs", keywords, names, typed=False)
    first: dict[Storage, int] = {}
    for i, (leaf, given) in enumerate(zip(leaves, names)):
        if isinstance(leaf, Array):
            differs = f"{given}._signature != {name(leaf._signature)}"
            if (same := first.setdefault(leaf._storage, i)) != i:
                differs += f" or {given}._storage is not {names[same]}._storage"
        elif i in varying:
            differs = f"type({given}) is not {name(type(leaf))}"
        else:
            differs = (
                f"{given} is not {name(leaf)} and {name(static_key)}({given}) != {name(static_key(leaf))}"
            )
        guards.append(f"if {differs}: return MISS")
    everything = f"({''.join(f'{given}, ' for given in names)})"
    if compiled.guards:
        guards.append(f"if not {name(compiled.applies)}({everything}): return MISS")
    owners = {
        origin: f"{names[origin]}._storage" if isinstance(origin, int) else name(origin)
        for origin in compiled.touched
    }
    written = [owners[origin] for origin in compiled.written]
    for owner in written:  # it has no pending readers, nothing relies on its value, and it is given once
        others = "".join(f" or {owner} is {other}" for other in owners.values() if other != owner)
        busy = f"not {owner}.ready or {owner}.node is not None or {owner}.watchers"
        guards.append(f"if {busy}{others}: return MISS")
    block = []
    for origin in compiled.sources:
        if isinstance(origin, Storage) and origin in compiled.frozen:
            block.append(str(compiled.frozen[origin].allocation))
        else:
            buffer, allocation = source.variable(), source.variable()
            guards.append(f"{buffer} = {owners[origin]}.ready; {allocation} = {buffer}.allocation")
            block.append(allocation)
    body = ["try:", *(f"  {guard}" for guard in guards)]
    body += ["except (AttributeError, ValueError, TypeError):", "  return MISS"]
    body += _run(source, compiled, block, everything, written)
    if written:  # another thread may be writing other elements of the same storage
        body = [f"with {name(lock)}:", *(f"  {line}" for line in body)]
    lines = ["def call(args, kwargs):", *(f"  {line}" for line in body)]
    exec("\n".join(lines), source.values)
    return source.values.pop("call")  # type: ignore[no-any-return]


def _unpack(
    source: _Source, variable: str, tree: trees.Tree, names: list[str], typed: bool = True
) -> list[str]:
    if tree is None:
        names.append(variable)
        return []
    kind, keys, children = tree
    lines = [f"if type({variable}) is not {source.name(kind)}: return MISS"] if typed else []
    parts = [source.variable() for _ in children]
    if keys is None or issubclass(kind, dict):
        if keys:
            lines.append(f"if tuple({variable}) != {source.name(keys)}: return MISS")
        items = variable if keys is None else f"{variable}.values()"
        lines.append(f"{', '.join(parts)}, = {items}" if parts else f"if {variable}: return MISS")
    else:
        lines += [f"{part} = getattr({variable}, {source.name(key)})" for part, key in zip(parts, keys)]
    return lines + [
        line for part, child in zip(parts, children) for line in _unpack(source, part, child, names)
    ]


def _run(
    source: _Source, compiled: Compiled, block: list[str], everything: str, written: list[str]
) -> list[str]:
    name, plan, device = source.name, compiled.plan, compiled.device
    lines = []

    def allocate(shape: tuple[int, ...], dtype: Any) -> tuple[str, str]:
        size = block_size(math.prod(shape) * dtype.itemsize)
        free, buffer, allocation = device.pool.free[size], source.variable(), source.variable()
        fields = f"{name(device)}, {name(shape)}, {name(dtype)}, {allocation}, {name(free.append)}"
        lines.append(f"try: {allocation} = {name(free.pop)}()")
        lines.append(f"except IndexError: {allocation} = {name(device.pool.take)}({size})")
        lines.append(f"{buffer} = {name(Buffer)}({fields})")
        return buffer, allocation

    arena = allocate((plan.arena_bytes,), uint8)[1] if plan.arena_bytes else "0"
    outputs = [allocate(*spec) for spec in plan.outputs if not isinstance(spec, int)]
    block = [arena, *block, *(str(buffer.allocation) for buffer in compiled.prepared or ())]
    block += [allocation for _, allocation in outputs]
    block += [f"*{name(compiled.scalar_bits)}({everything})"] * bool(compiled.scalars)
    block += map(str, compiled.constants)
    launch = [
        f"{name(plan.replay)}({name(device.queue.handle)}, {name(plan.block.pack)}({', '.join(block)}))"
    ]
    for owner, output in reversed(list(zip(written, plan.outputs[len(plan.outputs) - len(written) :]))):
        replaces = "" if isinstance(output, int) else f"; {owner}.buffer = {owner}.ready = {outputs.pop()[0]}"
        launch.append(f"{owner}.written = True{replaces}")
    if len(written) > 1 or (plan.overwritten and plan.launches > 1):  # else there is no halfway
        launch = ["def launch():", *(f"  {line}" for line in launch), f"{name(uninterrupted)}(launch)"]
    lines += launch
    lines.append(f"{name(counters)}.launches += {plan.launches}")
    name(compiled)  # keeps the buffers whose allocations stand in the text
    fused, buffers = plan.program.fused, iter(outputs)
    if fused.messages:
        lines += _attach_faults(source, fused, [buffer for buffer, _ in outputs])
    array = f"{name(Array)}({name(holding if fused.messages else Storage)}({{}}), {{}})"
    results = [
        f"{name(x)}({everything})" if callable(x) else array.format(next(buffers)[0], name(x))
        for x in compiled.results
    ]
    return [*lines, f"return {_pack(source, compiled.tree, iter(results))}"]


def _attach_faults(source: _Source, fused: Fused, outputs: list[str]) -> Iterator[str]:
    """The results come first among the outputs, and then the error words."""
    faults = [source.variable() for _ in fused.messages]
    for fault, word, message in zip(faults, outputs[len(fused.checks) :], fused.messages):
        yield f"{fault} = {source.name(Fault)}({word}, {source.name(message)})"
    for buffer, checks in zip(outputs, fused.checks):
        yield f"{buffer}.faults = ({''.join(f'{faults[i]}, ' for i in sorted(checks))})"


def _pack(source: _Source, tree: trees.Tree, results: Iterator[str]) -> str:
    if tree is None:
        return next(results)
    kind, keys, children = tree
    items = f"({''.join(_pack(source, child, results) + ', ' for child in children)})"
    shallow = (kind, keys, (None,) * len(children))
    return (
        items if kind is tuple else f"{source.name(trees.unflatten)}({source.name(shallow)}, iter({items}))"
    )
