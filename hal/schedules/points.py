"""Evaluates a stage's expressions in Kernel IR, at one point of its loops or at a vector of points."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hal.base import dtypes, sizes
from hal.base.dtypes import DType, bool_, int32, int64
from hal.base.sizes import Apply, Atom, Axis, Opaque, Size
from hal.fusion import expr
from hal.fusion.expr import Expr, Tensor
from hal.fusion.region import Store
from hal.kir import functions
from hal.kir.builder import Builder
from hal.kir.ir import Value
from hal.kir.target import Target

Where = Mapping[Axis, Size]

WIDEST_SHUFFLED = 4  # the largest stride that is read as a run and shuffled, rather than gathered
_NARROW_FLOATS = dtypes.HALVES | dtypes.FLOAT8


def lane(width: int) -> Axis:
    """The position in a vector. An axis that is bound to a size with this in it runs along the vector."""
    return Axis(-1, width)


class KernelBuilder(Builder):
    """A builder that knows where tensors are. One that has not been placed becomes a parameter."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._places: dict[Tensor, tuple[Value, Size]] = {}
        self._scalars: dict[Expr, Value] = {}
        self.read_once: frozenset[Tensor] = frozenset()  # aligned loads of these may bypass caches

    def place(self, tensor: Tensor, pointer: Value, first: Size = 0) -> None:
        """From now on, `pointer` is at element `first` of the tensor."""
        self._places[tensor] = pointer, first

    def locate(self, tensor: Tensor, at: Size) -> tuple[Value, Size]:
        if tensor not in self._places:
            self.place(tensor, self.param(tensor, tensor.dtype, "global"))
        pointer, first = self._places[tensor]
        return pointer, at - first

    def scalar(self, x: Expr) -> Value:
        if x not in self._scalars:
            self._scalars[x] = self.param(x, x.dtype)
        return self._scalars[x]


class Point:
    """Expressions where the axes have the values in `where`. What doesn't vary along the vector stays scalar,
    and what another point in scope has computed for the same axes is reused.

    Lanes outside `mask` touch no memory. `known` gives the values of some expressions, such as reductions.
    """

    def __init__(
        self,
        k: KernelBuilder,
        where: Where,
        width: int = 1,
        mask: Value | None = None,
        known: Mapping[Expr, Value] | None = None,
    ) -> None:
        self.k, self.where, self.width, self.mask = k, where, width, mask
        self._lane = lane(width)
        self._values = dict(known or {})
        self._keys: dict[frozenset[Atom], Any] = {}

    def value(self, root: Expr) -> Value:
        values = self._values
        for x in expr.postorder([root], values.__contains__):
            if x not in values:
                values[x] = self.k.once((x, self._key(x.leaves)), lambda: self._emit(x))  # noqa: B023
        return values[root]

    def knows(self, x: Expr) -> bool:
        return x in self._values

    def vector(self, root: Expr) -> Value:
        return self.k.splat(self.value(root), self.width)

    def hoist(self, exprs: Iterable[Expr]) -> None:
        """Computes those of `exprs`, which are in postorder, that need only the axes bound so far."""
        waiting: set[Expr] = set()
        for x in exprs:
            unbound = any(isinstance(leaf, Axis) and leaf not in self.where for leaf in sizes.leaves(x.at))
            if unbound or x.op in ("reduce", "scan", "sort") or not waiting.isdisjoint(x.children):
                waiting.add(x)
            elif x.op != "const":
                self.value(x)

    def _key(self, leaves: frozenset[Atom]) -> Any:
        if leaves not in self._keys:
            bound = frozenset([(axis, at) for axis, at in self.where.items() if axis in leaves])
            varies = any(self._lane in sizes.leaves(at) for _, at in bound)
            self._keys[leaves] = (bound, id(self.mask) if varies else None)
        return self._keys[leaves]

    def _emit(self, x: Expr) -> Value:
        k, args = self.k, [self._values[arg] for arg in x.args]
        match x.op:
            case "const":
                return k.const(dtypes.from_bits(x.attr, x.dtype), x.dtype)
            case "scalar":
                return k.scalar(x)
            case "index":
                return self._integers(self.position(x.at), int64)
            case "inside":
                return self._inside(x.at)
            case "load":
                return self._load(x, args[0] if args else None)
            case "cast":
                return functions.convert(k, args[0], x.dtype, x.args[0].dtype)
            case "bitcast":
                return k.bitcast(args[0], x.dtype)
            case "signbit" | "copysign" if (narrow := expr.narrowed(x.args[-1])).dtype in _NARROW_FLOATS:
                args[-1] = k.cast(_sign_of(k, self.value(narrow)), args[-1].dtype)
        fast = functions.approximate(k, x.op, x.attr, *args) if x.attr else None
        return functions.apply(k, x.op, *args) if fast is None else fast

    # Index arithmetic

    def position(self, at: Size) -> Size:
        """`at` here. It may hold the lane, and vectors as Opaque atoms."""
        data = {Opaque(x, x.serial): self.k.size(self.value(x)) for x in expr.indirections(at)}
        return sizes.substitute(at, {**self.where, **data} if data else self.where)

    def _varies(self, atom: Atom) -> bool:
        return any(
            leaf == self._lane or (isinstance(leaf, Opaque) and leaf.payload.width > 1)
            for leaf in atom.leaves()
        )

    def _split(self, at: Size) -> tuple[Size, Size]:
        """The part that is the same in every lane, and the rest."""
        varying = sizes.from_terms({m: c for m, c in sizes.terms_of(at).items() if any(map(self._varies, m))})
        return at - varying, varying

    def _integers(self, at: Size, dtype: DType) -> Value:
        k = self.k
        uniform, varying = self._split(at)
        total = k.cast(k.value(uniform), dtype)
        for monomial, coefficient in sizes.terms_of(varying).items():
            scale = sizes.from_terms(
                {tuple(atom for atom in monomial if not self._varies(atom)): coefficient}
            )
            term = k.cast(k.value(scale), dtype)
            for atom in filter(self._varies, monomial):
                if isinstance(atom, Apply):
                    operands = self._integers(atom.a, dtype), self._integers(atom.b, dtype)
                    term *= k.op("floordiv" if atom.op == "div" else atom.op, *operands)
                else:
                    term *= (
                        k.cast(atom.payload, dtype) if isinstance(atom, Opaque) else k.iota(self.width, dtype)
                    )
            total += term
        return total

    def _inside(self, original: Size) -> Value:
        k, at = self.k, self.position(original)
        uniform, varying = self._split(at)
        step = self._step(varying)
        if step and abs(step) * self.width < 1 << 30:
            limit = k.cast(k.max(k.min(k.value(-uniform), 1 << 30), -(1 << 30)), int32)
            return k.iota(self.width, int32) * step >= limit
        return self._integers(at, int32 if _fits_int32(original) else int64) >= 0

    def _step(self, varying: Size) -> int | None:
        """The fixed distance between lanes, if there is one."""
        terms = sizes.terms_of(varying)
        return terms.get((self._lane,), 0) if terms.keys() <= {(self._lane,)} else None

    # Memory

    def _mask(self, own: Value | None) -> Value | None:
        own = None if own is not None and own.op == "const" and own.attr else own
        if own is None or self.mask is None:
            return self.mask if own is None else self.k.splat(own, self.width)
        return own & self.mask

    def _spread(self, mask: Value | None, positions: list[int | None]) -> Value | None:
        """A mask over elements in memory, given the lane that each belongs to."""
        if mask is None:
            return self.k.vector([p is not None for p in positions], bool_) if None in positions else None
        return self.k.shuffle(
            mask, self.k.const(False, bool_, self.width), [self.width if p is None else p for p in positions]
        )

    def _doubled(self, mask: Value | None) -> Value | None:
        return self._spread(mask, [i // 2 for i in range(2 * self.width)])

    def _run(self, step: int | None, dtype: DType) -> tuple[int, list[int | None]] | None:
        """For a short stride: where the run that holds all lanes starts, and each element's lane."""
        cheap_masks = "masked" in self.k.target.native and (
            dtype.itemsize >= 4 or self.k.target.vector_bytes >= 64
        )
        if step == -1:
            return 1 - self.width, [*reversed(range(self.width))]
        if step is not None and 1 < step <= WIDEST_SHUFFLED and cheap_masks:
            return 0, [None if i % step else i // step for i in range(step * self.width)]
        return None

    def _aligned(self, at: Size, dtype: DType, mask: Value | None) -> list[str]:
        whole = mask is None and 1 < self.width <= self.k.target.alignment // dtype.itemsize
        return ["aligned"] if whole and at % self.width == 0 else []

    def _aligned_part(self, at: Size, dtype: DType) -> int:
        """The widest pieces of a vector that are each aligned."""
        most = self.k.target.alignment // dtype.itemsize
        return next((n for n in (8, 4, 2) if n <= most and self.width % n == at % n == 0), 1)

    def _gather_index(self, tensor: Tensor, original: Size, pointer: Value, at: Size) -> tuple[Value, Value]:
        uniform, varying = self._split(at)
        narrow = isinstance(tensor.size, int) and tensor.size < 1 << 30 and _fits_int32(original, whole=False)
        if narrow and self._step(varying) is None:  # only the sum is known to be small
            return pointer, self._integers(at, int32)
        return self.k.offset(pointer, uniform), self._integers(varying, int32 if narrow else int64)

    def _load(self, x: Expr, own: Value | None) -> Value:
        k, tensor = self.k, x.attr
        pointer, at = k.locate(tensor, self.position(x.at))
        uniform, varying = self._split(at)
        step, parts = self._step(varying), x.dtype.itemsize // tensor.dtype.itemsize
        if step == 0 and (own is None or own.width == 1):
            return k.bitcast(k.load(pointer, at, parts, own), x.dtype)
        mask = self._mask(own)
        if parts > 1:
            owners: list[int | None] = [i // parts for i in range(parts * self.width)]
            if step == parts:
                return k.bitcast(k.load(pointer, uniform, len(owners), self._spread(mask, owners)), x.dtype)
            index = self._integers(at, int64)
            index = k.shuffle(index, index, [i // parts for i in range(len(owners))])
            index += k.vector([i % parts for i in range(len(owners))], int64)
            return k.bitcast(k.load(pointer, index, len(owners), self._spread(mask, owners)), x.dtype)
        if step == 1:
            flags = self._aligned(uniform, x.dtype, mask)
            if not flags and mask is None and (part := self._aligned_part(uniform, x.dtype)) > 1:
                starts = range(0, self.width, part)
                return k.join([k.load(pointer, uniform + i, part, None, "aligned") for i in starts])
            flags = ["stream"] if flags and tensor in k.read_once else flags
            return k.load(pointer, uniform, self.width, mask, *flags)
        if step == 2 and pointer.type.space == "global" and tensor.size % 2 == 0 and uniform % 2 in (0, 1):
            # As for the parts of complex numbers: the other of each pair is there, and likely wanted too.
            part = sizes.estimate(uniform % 2)
            pairs = k.once(
                (tensor, uniform - part, self.width, id(mask)),
                lambda: k.load(pointer, uniform - part, 2 * self.width, self._doubled(mask)),
            )
            return k.shuffle(pairs, pairs, range(part, 2 * self.width, 2))
        if run := self._run(step, x.dtype):
            start, owners = run
            flags = self._aligned(uniform + start, x.dtype, mask) if step == -1 else []
            loaded = k.load(pointer, uniform + start, len(owners), self._spread(mask, owners), *flags)
            return k.shuffle(loaded, loaded, [owners.index(i) for i in range(self.width)])
        pointer, index = self._gather_index(tensor, x.at, pointer, at)
        return k.load(pointer, k.splat(index, self.width), self.width, mask)

    def store(self, stores: Iterable[Store], streamed: frozenset[Tensor] = frozenset()) -> None:
        """Computes all the values, then writes them. `streamed` tensors are aligned, and bypass caches."""
        ready = [
            (s, self.vector(s.value), self.position(s.at), self.value(s.mask) if s.mask else None)
            for s in stores
        ]
        while ready:
            store, value, position, own = ready.pop(0)
            k, mask = self.k, self._mask(own)
            pointer, at = k.locate(store.tensor, position)
            uniform, varying = self._split(at)
            step = self._step(varying)
            if self.width == 1 or step == 1:
                whole = mask is None and self.width * value.dtype.itemsize % 64 == 0
                stream = store.tensor in streamed and whole and uniform % self.width == 0
                k.store(
                    pointer,
                    uniform,
                    value,
                    mask,
                    *(["stream"] if stream else self._aligned(uniform, value.dtype, mask)),
                )
            elif (
                step == 2
                and ready
                and ready[0][0] == store._replace(at=store.at + 1, value=ready[0][0].value)
            ):
                order = [i // 2 + i % 2 * self.width for i in range(2 * self.width)]
                k.store(pointer, uniform, k.shuffle(value, ready.pop(0)[1], order), self._doubled(mask))
            elif run := self._run(step, value.dtype):
                start, owners = run
                spread = k.shuffle(value, value, [owner or 0 for owner in owners])
                k.store(pointer, uniform + start, spread, self._spread(mask, owners))
            else:
                pointer, index = self._gather_index(store.tensor, store.at, pointer, at)
                k.store(pointer, k.splat(index, self.width), value, mask)

    def prefetch(self, tensor: Tensor, at: Size, level: int) -> None:
        self.k.prefetch(*self.k.locate(tensor, self._split(self.position(at))[0]), level)


def store_together(points: Sequence[Point], stores: Sequence[Store]) -> None:
    """Loads for all the points before it stores for any, so that the loads are in flight together even if
    the compiler can't tell that they don't meet the stores."""
    found = expr.postorder((root for store in stores for root in store.roots), points[0].knows)
    for point, x in itertools.product(points, found):
        if x.op == "load":
            point.value(x)
    for point in points:
        point.store(stores)


def _sign_of(k: Builder, narrow: Value) -> Value:
    """A float32 zero with the sign of a narrow float. Widening a NaN may lose its sign."""
    bits = k.cast(k.bitcast(narrow, dtypes.unsigned_of(narrow.dtype)), dtypes.uint32)
    return k.bitcast(bits >> 8 * narrow.dtype.itemsize - 1 << 31, dtypes.float32)


def _fits_int32(at: Size, whole: bool = True) -> bool:
    """Whether 32 bits hold all that is divided or compared in `at`, and with `whole`, `at` itself."""
    parts = [part for atom in sizes.atoms(at) if isinstance(atom, Apply) for part in (atom.a, atom.b)]
    bounds = [sizes.bound(part, upper) for part in parts + [at] * whole for upper in (False, True)]
    return all(isinstance(n, int) and abs(n) < 1 << 30 for n in bounds)
