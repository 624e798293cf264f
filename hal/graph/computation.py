"""A graph as the compiler takes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hal.base.sizes import Symbol
from hal.graph.node import Node


@dataclass(frozen=True)
class Computation:
    """The `attr` of an input or a scalar is its position here."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    symbols: tuple[Symbol, ...] = ()
    scalars: tuple[Node, ...] = ()
    frozen: frozenset[int] = frozenset()  # inputs that hold the same values in every run
    into: Mapping[int, int] = field(default_factory=dict)  # output: the input whose memory it must end up in
    donated: Mapping[int, int] = field(default_factory=dict)  # output: an input whose memory it may take
    growing: frozenset[Symbol] = frozenset()  # that count up, as a cache's length does, past buckets' ends
