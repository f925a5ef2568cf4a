"""Whole layers, whose child modules are not called at all.

When a model is patched:
transcript     records one call of a stand-in for a layer
layouts        reads that record: is the layer two residual halves, and which module plays which part?

At each call:
decoder        such a layer as two kernel calls
encoder        a BERT-family layer in inference as one
operands       reads a layer's weights, or finds the hook or adapter that forbids it
scripts        finds the recorded launches of a layer that has not changed since its last call
snapshots      modules as they were at a call, to compare with or to build again
caches         stores a fused layer's keys and values

Padding:
padding        whether a decoder's layers may skip it
habits         whether that pays, given what the caller has read
packing        runs them on the batch without it
tokenwise      the projections that may be given such a batch
replay         computes the skipped positions for a caller that reads them
classifiers    whether an encoder's may
"""
