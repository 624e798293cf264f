"""The rule for each primitive, by its name."""

from hal.jax.lowering import Rule
from hal.jax.rules import bits, control, indexing, linalg, movement, pointwise, random, reductions, windows

RULES: dict[str, Rule] = {
    name: rule
    for module in (bits, control, indexing, linalg, movement, pointwise, random, reductions, windows)
    for name, rule in module.RULES.items()
}
