"""JAX functions on any hal device."""

from hal.jax.jit import jit

__all__ = ["jit"]
