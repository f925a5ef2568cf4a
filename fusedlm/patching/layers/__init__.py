"""Whole layers, whose child modules are not called at all.

When a model is patched:
transcript     records one call of a stand-in for a layer
layouts        reads that record: is the layer two residual halves, and which module plays which part?

At each call:
decoder        such a layer as two kernel calls
encoder        a BERT-family layer in inference as one
operands       reads a layer's weights, or finds the hook or adapter that forbids it
scripts        finds the recorded launches of a layer that has not changed since its last call
caches         stores a fused layer's keys and values

Padding:
padding        whether a decoder's layers may skip it
packing        runs them on the batch without it
classifiers    whether an encoder's may
"""
