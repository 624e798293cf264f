"""The maths that front ends share, as functions from nodes to nodes. Sizes may be symbolic."""
