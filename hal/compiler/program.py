"""One compiled variant of a computation: its kernels, and launches whose sizes may still be symbolic."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from hal.base import sizes
from hal.base.errors import CompileError
from hal.base.lifetimes import share_blocks
from hal.base.locks import fork_safe_lock
from hal.base.sizes import Size, Symbol
from hal.compiler.launches import Launches, Step
from hal.compiler.passes import fuse
from hal.fusion.expr import Tensor
from hal.graph.call import NativeCode
from hal.graph.computation import Computation
from hal.graph.node import ordered
from hal.kir.ir import Function
from hal.records.lookup import Chooser
from hal.runtime.device import Device
from hal.runtime.interface import LoadedKernel
from hal.runtime.module import Module, load_module

_lock = fork_safe_lock()  # expressions are interned in one table


class Program:
    """`setup` makes the `prepared` tensors from frozen inputs, once. `steps` are one run, and keep the
    tensors in `blocks` in an arena."""

    def __init__(
        self, computation: Computation, values: Mapping[Symbol, Size], device: Device, chooser: Chooser
    ) -> None:
        self.computation, self.values, self.device, self.chooser = computation, values, device, chooser
        with _lock:
            self.fused = fused = fuse(computation, values, device.info.target)
            frozen = {tensor for i, tensor in fused.inputs.items() if i in computation.frozen}
            steps = Launches(
                fused, frozen, device.info.target, chooser, device.driver.compiler.schedule
            ).steps
        self._load(steps)
        # A tensor that several steps write is finished only after the last of them.
        writers = Counter([*fused.outputs, *(tensor for step in steps for tensor in step.writes)])
        carried = {tensor for step in steps for loop in step.loops for tensor in loop.carried}
        self.setup: list[Step] = []
        self.steps: list[Step] = []
        for step in steps:
            # A value that a loop carries may be read before it is written.
            once = (
                step.writes.isdisjoint(carried)
                and _is_constant(step, frozen)
                and all(writers[tensor] == 1 for tensor in step.writes)
            )
            (self.setup if once else self.steps).append(step._replace(loops=()) if once else step)
            frozen |= step.writes if once else set()
        fixed = {*fused.inputs.values(), *fused.outputs}
        made = frozen - fixed
        self.prepared = list(dict.fromkeys(t for step in self.steps for t in step.tensors if t in made))
        self.blocks, self.setup_blocks = (
            _blocks(s, {*fixed, *self.prepared}) for s in (self.steps, self.setup)
        )

    @functools.cached_property
    def inputs_needed(self) -> Sequence[Collection[int]]:
        """The positions of the inputs that each output depends on, and so inherits faults from."""
        return [{node.attr for node in ordered([x]) if node.op == "input"} for x in self.computation.outputs]

    def _load(self, steps: list[Step]) -> None:
        codes = dict.fromkeys(step.code for step in steps)
        functions = [code for code in codes if isinstance(code, Function)]
        self._modules: list[Module] = []
        self.kernels: dict[Function | NativeCode, LoadedKernel] = {}
        if functions:
            source = self.device.driver.compiler.emit(functions)
            params = {f.name: [param.type for param in f.params] for f in functions}
            self._modules.append(load_module(self.device, source, params))
            self.kernels = {f: self._modules[0].kernels[f.name] for f in functions}
        for code in codes:
            if isinstance(code, NativeCode):
                module, self.kernels[code] = load_native(self.device, code)
                self._modules.append(module)


def _is_constant(step: Step, frozen: set[Tensor]) -> bool:
    """Whether the launch does the same in every run."""
    reads = [tensor for tensor in step.tensors if tensor not in step.writes]
    static = all(isinstance(arg, Tensor) and isinstance(arg.size, int) for arg in step.args)
    static = static and all(isinstance(count, int) for count in step.code.grid)
    return static and bool(reads) and frozen.issuperset(reads)


def load_native(device: Device, code: NativeCode) -> tuple[Module, LoadedKernel]:
    compiler = device.driver.compiler
    if code.language != compiler.language:
        raise CompileError(f"{device.name} compiles {compiler.language} source, not {code.language}")
    source, entry = compiler.adapt(code.source, code.entry, code.params)
    module = load_module(device, source, {entry: code.params})
    return module, module.kernels[entry]


def nbytes_of(tensor: Tensor) -> Size:
    return tensor.size * tensor.dtype.itemsize


def _blocks(steps: list[Step], placed: set[Tensor]) -> list[list[Tensor]]:
    # All that a loop touches is alive throughout it.
    runs = itertools.groupby(enumerate(steps), lambda pair: pair[1].loops[:1] or pair[0])
    touched = [[tensor for _, step in run for tensor in step.tensors] for _, run in runs]
    nbytes = {t: sizes.estimate(nbytes_of(t)) for tensors in touched for t in tensors if t not in placed}
    return share_blocks(touched, nbytes)
