"""Swaps the insides of a HuggingFace model for fused kernels. Internal: `fusedlm` exports the public names.

monkey, auto, report              entry points, beside patch_model and unpatch_model
model                             walks a model: plans every module, then patches them all
norms, activations, attention,    one file a kind of module: how to recognise it, and what runs in its place
rope, masks, blocks, head
layouts, transcript               which layers are two residual halves, read from a record of a stand-in's call
layers, operands, caches          such a layer as two kernel calls: its weights at each call, and its keys and values
scripts                           knows a layer that has not changed since its last call, whose launches can be replayed
padding, survey                   layers on a batch packed without its padding, and which tokens need work
encoder, unread                   a BERT-family layer in inference as one kernel call, and the padding it may skip
tying                             an embedding that adds its gradient to the tied head's
logits, deferred                  tensors that are computed only if someone reads them
parallel, shard, rehearsal        sequence parallelism: a call on one block, what it gathers, and which models can
releases/                         what older releases of transformers do differently
probe                             runs a stand-in for a module, to learn what it computes
rebind                            runs a class's own forward with some of its globals replaced
patch                             the one mechanism: an instance's `forward`, and its undo log
"""

__all__: list[str] = []
