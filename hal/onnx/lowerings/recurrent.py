"""Recurrent layers. All steps' inputs are multiplied at once, and the steps are a loop on the device."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hal.base import dtypes
from hal.base.sizes import Size
from hal.graph import control, ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.layers import activations
from hal.layers.arithmetic import add, at_most, clip, div, less, mul, sub
from hal.layers.axes import along, select
from hal.onnx.lowerings.pointwise import hard_sigmoid
from hal.onnx.site import Site
from hal.onnx.table import lowers

Activation = Callable[[Node], Node]

# name: (the function, its default alpha and beta, as far as it takes them)
_ACTIVATIONS: dict[str, tuple[Callable[..., Node], tuple[float, ...]]] = {
    "relu": (lambda x: elementwise("max", x, 0), ()),
    "tanh": (lambda x: elementwise("tanh", x), ()),
    "sigmoid": (lambda x: elementwise("sigmoid", x), ()),
    "affine": (lambda x, alpha, beta: add(mul(x, alpha), beta), (1, 0)),
    "leakyrelu": (activations.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: ops.where(at_most(alpha, x), x, 0), (1,)),
    "scaledtanh": (lambda x, alpha, beta: mul(elementwise("tanh", mul(x, beta)), alpha), (1, 1)),
    "hardsigmoid": (hard_sigmoid, (0.2, 0.5)),
    "elu": (activations.elu, (1,)),
    "softsign": (lambda x: div(x, add(elementwise("abs", x), 1)), ()),
    "softplus": (activations.softplus, ()),
}
_DEFAULTS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


def _activations(site: Site, directions: int) -> Iterator[Activation]:
    parameters = [iter(site[f"activation_{name}"] or ()) for name in ("alpha", "beta")]

    def bound(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"there is no activation {name!r}")
        function, defaults = _ACTIVATIONS[name.lower()]
        numbers = [next(given, default) for given, default in zip(parameters, defaults)]
        return lambda x: function(x, *numbers)

    return map(bound, site["activations"] or _DEFAULTS[site.type] * directions)


class _Cell(NamedTuple):
    """One direction's recurrent part. Its methods take the inputs' share of the gates, and the state."""

    site: Site
    weight: Node  # [gates, hidden, hidden]
    bias: Node  # [gates, hidden]
    peepholes: Node | None
    functions: Sequence[Activation]

    def _recurrent(self, gate: int, h: Node) -> Node:
        return add(
            ops.contract(h, "bi", select(self.weight, 0, gate), "oi", "bo"), select(self.bias, 0, gate)
        )

    def _applied(self, function: int, x: Node) -> Node:
        limit = self.site["clip"]
        return self.functions[function](x if limit is None else clip(x, -limit, limit))

    def rnn(self, x: Sequence[Node], h: Node) -> list[Node]:
        return [self._applied(0, add(x[0], self._recurrent(0, h)))]

    def gru(self, x: Sequence[Node], h: Node) -> list[Node]:
        update, reset = (self._applied(0, add(x[i], self._recurrent(i, h))) for i in range(2))
        past = (
            mul(reset, self._recurrent(2, h))
            if self.site["linear_before_reset"]
            else self._recurrent(2, mul(reset, h))
        )
        return [add(mul(sub(1, update), self._applied(1, add(x[2], past))), mul(update, h))]

    def lstm(self, x: Sequence[Node], h: Node, c: Node) -> list[Node]:
        def gate(i: int, seen: Node) -> Node:
            total = add(x[i], self._recurrent(i, h))
            return self._applied(
                0,
                add(total, mul(select(self.peepholes, 0, i), seen)) if self.peepholes is not None else total,
            )

        let_in = gate(0, c)
        kept = sub(1, let_in) if self.site["input_forget"] else gate(2, c)
        c = add(mul(kept, c), mul(let_in, self._applied(1, add(x[3], self._recurrent(3, h)))))
        return [mul(gate(1, c), self.functions[2](c)), c]


def _unrolled(
    cell: _Cell, gates: Node, lengths: Node | None, state: list[Node], backwards: bool
) -> list[Node]:
    """The hidden state of each step, then the last state. `gates` is [steps, batch, gates, hidden]."""
    steps, batch, count, hidden = gates.shape
    advance, zero = getattr(cell, cell.site.type.lower()), ops.const(0, dtypes.int64)

    def step(i: Node, history: Node, *old: Node) -> list[Node]:
        t = sub(steps - 1, i) if backwards else i
        x = select(ops.dynamic_slice(gates, [t, zero, zero, zero], (1, batch, count, hidden)), 0, 0)
        new = advance([select(x, 1, gate) for gate in range(cell.site.symbols.fixed(count))], *old)
        shown = new[0]
        if lengths is not None:
            is_live = less(t, along(ops.cast(lengths, dtypes.int64), 0, 2))
            shown, new = ops.where(is_live, shown, 0), [ops.where(is_live, a, b) for a, b in zip(new, old)]
        return [ops.update_slice(history, ops.reshape(shown, (1, batch, hidden)), [t, zero, zero]), *new]

    history, *last = control.loop(steps, step, [ops.const(0, gates.dtype, (steps, batch, hidden)), *state])
    if lengths is not None:  # as in ONNX Runtime, an empty sequence ends in zeros
        last = [ops.where(less(0, along(lengths, 0, 2)), y, 0) for y in last]
    return [history, *last]


@lowers(*_DEFAULTS)
def recurrent(site: Site, x: Node, w: Node, r: Node, *optional: Node | None) -> tuple[Node, ...]:
    s, (bias, lengths, *initial, peepholes) = site.symbols, [*optional, *[None] * 5][:5]
    direction = site.choice("direction", "forward", "reverse", "bidirectional")
    directions, hidden = 1 + (direction == "bidirectional"), r.shape[-1]
    count = {"RNN": 1, "GRU": 3, "LSTM": 4}[site.type]

    def time_first(y: Node) -> Node:
        return ops.transpose(y, (1, 0, 2)) if site["layout"] else y

    def of_direction(y: Node, d: int, *shape: Size) -> Node:
        return select(s.reshape(y, (directions, *shape)), 0, d)

    x, functions, results = time_first(x), _activations(site, directions), []
    x = s.fit(x, (*x.shape[:2], w.shape[-1]))
    lengths = None if lengths is None else s.fit(lengths, x.shape[1:2])
    for d in range(directions):
        biases = (
            of_direction(bias, d, 2, count, hidden)
            if bias is not None
            else ops.const(0, x.dtype, (2, count, hidden))
        )
        gates = add(
            ops.contract(x, "tbi", of_direction(w, d, count, hidden, w.shape[-1]), "goi", "tbgo"),
            select(biases, 0, 0),
        )
        own = [f for _, f in zip(_DEFAULTS[site.type], functions)]
        weight = of_direction(r, d, count, hidden, hidden)
        cell = _Cell(
            site,
            weight,
            select(biases, 0, 1),
            None if peepholes is None else of_direction(peepholes, d, 3, hidden),
            own,
        )
        state = [
            of_direction(time_first(y), d, x.shape[1], hidden)
            if y is not None
            else ops.const(0, x.dtype, (x.shape[1], hidden))
            for y in initial[: 1 + (site.type == "LSTM")]
        ]
        results.append(_unrolled(cell, gates, lengths, state, backwards=d == 1 or direction == "reverse"))
    history, *last = (
        ops.concat([ops.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:])) for y in parts], -3)
        for parts in zip(*results)
    )
    return ops.transpose(history, (2, 0, 1, 3)) if site["layout"] else history, *map(time_first, last)
