"""Mixtures whose stacks of experts are packed: loading them, adapting them, and computing them without a fused core."""
