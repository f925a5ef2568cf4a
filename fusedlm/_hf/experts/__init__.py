"""Mixtures of experts, at three depths: the activation, the experts with their routes given, and the whole block."""
