"""The few compiled variants that serve all sizes of a computation."""

import functools
import math
import warnings

from hal.base import sizes
from hal.base.sizes import Apply, Poly, Size, Symbol
from hal.compiler import forgetting
from hal.compiler.plan import Plan
from hal.compiler.program import Program
from hal.graph.computation import Computation
from hal.graph.control import with_bodies
from hal.graph.ops.movement import reaches
from hal.graph.shapes import within_limits
from hal.records.lookup import Chooser, stored
from hal.runtime.device import Device

# (the largest size in a bucket, the size that its schedules are chosen for)
_BUCKETS = ((32, 24), (1024, 256), (1 << 16, 4096), (float("inf"), 1 << 23))
_SMALL, _SMALL_HINT = 64, 48  # one more, on a GPU, where many small products need a schedule of their own
_ROUND = 32  # a GPU's wide accesses need rows that are evidently aligned, as multiples of this are
_GROWTH = 8  # how far past its hint a size that keeps growing stays with its variant
_PLANS = 256  # kept for the most recent sizes


class Variants:
    def __init__(self, computation: Computation, device: Device) -> None:
        self.computation, self.device = computation, device
        self._programs: dict[tuple[Size, ...], tuple[dict[Symbol, Size], Program]] = {}
        nodes = list(with_bodies(computation.outputs))
        for dtype in {node.dtype for node in nodes}:
            device.check_dtype(dtype)
        self._shapes = {
            (node.shape, node.dtype) for node in nodes if any(isinstance(n, Poly) for n in node.shape)
        }
        self._reaches = {reach for node in nodes if computation.symbols for reach in reaches(node)}
        self._demands = [node for node in nodes if node.op == "demand"]
        self._divisors = {
            atom.b
            for node in (nodes if computation.symbols else ())
            for size in node.shape + node.sizes
            for atom in sizes.atoms(size)
            if isinstance(atom, Apply) and atom.op == "div"
        }
        lasts = (node.shape[-1] for node in (*computation.inputs, *computation.outputs) if node.shape)
        pitches = {symbol for size in lasts for symbol in sizes.leaves(size)}
        pitches -= computation.growing
        self._pitches = [x for x in computation.symbols if x in pitches and device.info.target.alignment > 1]
        self._typical = dict.fromkeys(computation.growing, _BUCKETS[1][1])
        products = [node for node in nodes if node.op == "contract" and device.info.target.family == "simt"]
        self._batches = {node.shape for node in products if node.ndim > 2 and computation.symbols}
        self._plans: dict[tuple[int, ...], Plan] = {}
        forgetting.register(self)

    def forget(self) -> None:
        self._programs, self._plans = {}, {}

    def plan(self, values: tuple[int, ...]) -> Plan:
        """The plan for these values of the computation's symbols."""
        plan = self._plans.get(values)
        if plan is None:
            if len(self._plans) >= _PLANS:
                self._plans = dict(list(self._plans.items())[_PLANS // 2 :])
            plan = self._plans[values] = self._new_plan(dict(zip(self.computation.symbols, values)))
        return plan

    def _new_plan(self, values: dict[Symbol, int]) -> Plan:
        self._check_demands(values)
        value = functools.partial(sizes.evaluate, values=values)
        shapes = [within_limits(tuple(map(value, shape)), dtype) for shape, dtype in self._shapes]
        least = min((n for shape in shapes for n in map(value, shape)), default=1)
        if least < 0:
            raise ValueError(f"with {values}, an array would have a negative dimension")
        # Schedules assume that no symbolic extent is 0, so empty arrays get a variant with every size fixed.
        variant = {symbol: self._bucket(symbol, n) if least and n > 0 else n for symbol, n in values.items()}
        if least and any(self._are_many_and_small(tuple(map(value, shape))) for shape in self._batches):
            variant |= _small({x: n for x, n in values.items() if n <= _SMALL and x not in self._typical})
        elif least and all(values[x] > _ROUND and values[x] % _ROUND == 0 for x in self._pitches):
            variant |= {x: _in_rounds(x, values[x]) for x in self._pitches}
        reached = self._reaches if least else self._nonempty_reaches(values)
        for low, high, extent in reached:
            if value(low) < 0 or value(high) >= value(extent):
                span = f"from {value(low)} to {value(high)}"
                raise IndexError(
                    f"with {values}, a view reaches {span}, out of bounds for size {value(extent)}"
                )
        key = tuple(variant.values())
        variant, program = self._programs.get(key) or (variant, None)
        if program is None:
            extents = (sizes.substitute(n, variant) for shape, _ in self._shapes for n in shape)
            if least and any(sizes.estimate(n) < 1 for n in extents):  # such as n - 300, or n - m
                variant = {
                    symbol: Symbol(symbol.name, n).size if n > 0 else n for symbol, n in values.items()
                }
        known = dict(values)
        for symbol, size in variant.items():
            for leaf in sizes.leaves(size):
                assert isinstance(leaf, Symbol)
                known[leaf] = values[symbol] // sizes.evaluate(size, {leaf: 1})

        def planned(program: Program | None, chooser: Chooser) -> Plan:
            program = program or Program(self.computation, variant, self.device, chooser)
            self._programs[key] = variant, program
            return Plan(self.computation, program, known)

        chooser = program.chooser if program else Chooser(self.device, stored(self.device))
        try:
            return planned(program, chooser)
        except Exception as error:  # a record may come from another device, or from other sizes
            if not (names := sorted({choice.name for choice, found in chooser.answered.items() if found})):
                raise
            plan = planned(None, Chooser(self.device, []))
            message = f"the tuning records for {', '.join(names)} fail on {self.device.name} ({error})"
            warnings.warn(f"{message}. hal goes on without them.", stacklevel=1)
            return plan

    def _bucket(self, symbol: Symbol, value: int) -> Size:
        if symbol not in self._typical:
            return _hinted(symbol, value)
        if not self._programs or value > self._typical[symbol] * _GROWTH:
            self._typical[symbol] = max(sizes.estimate(_hinted(symbol, value)), self._typical[symbol])
        return Symbol(symbol.name, self._typical[symbol]).size

    def _are_many_and_small(self, shape: tuple[int, ...]) -> bool:
        return math.prod(shape[:-2]) >= self.device.info.target.cores and max(shape[-2:]) <= _SMALL

    def _check_demands(self, values: dict[Symbol, int]) -> None:
        for divisor in self._divisors:
            if (n := sizes.evaluate(divisor, values)) < 1:
                error = ValueError if n else ZeroDivisionError
                raise error(f"with {values}, a size is divided by {divisor}, which must be positive, not {n}")
        for node in self._demands:
            size, needed = (sizes.evaluate(n, values) for n in node.sizes)
            if size < 1 and needed:
                error, message = node.attr
                raise error(f"with {values}, {message}")

    def _nonempty_reaches(self, values: dict[Symbol, int]) -> set[tuple[Size, Size, Size]]:
        return {
            reach
            for node in with_bodies(self.computation.outputs)
            if all(sizes.evaluate(n, values) for x in (node, *node.inputs[1:]) for n in x.shape)
            for reach in reaches(node)
        }


def _small(values: dict[Symbol, int]) -> dict[Symbol, Size]:
    """Small square products of the commonest sizes stay fixed, which lets them move in wide accesses."""
    if {*values.values()} in ({16}, {32}, {64}):
        return dict(values)
    return {x: Symbol(x.name, _SMALL_HINT).size for x, n in values.items() if n > _BUCKETS[0][0]}


def _in_rounds(symbol: Symbol, value: int) -> Size:
    hint = max(sizes.estimate(_hinted(symbol, value)), 1024)  # less is bound by its launch, whatever the tile
    return _ROUND * Symbol(f"{symbol.name}/{_ROUND}", hint // _ROUND).size


def _hinted(symbol: Symbol, value: int) -> Size:
    return Symbol(symbol.name, next(hint for most, hint in _BUCKETS if value <= most)).size
