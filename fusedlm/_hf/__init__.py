"""Swaps the insides of a HuggingFace model for fused kernels. Internal: `fusedlm` exports the public names.

Start at `model`, which asks each planner below what it can do for a module, and then applies every plan.

model, monkey, auto, report    the public functions: one model, every model of a type, the Auto classes, the report
switches, versions             their keywords, and the releases of transformers that they accept

leaves/      norms, activations, attention and RoPE, one module at a time
layers/      a whole layer in one or two kernel calls, and the padding that layers may skip
head/        the output head and the loss, without the logits
masks/       attention masks as the kernels take them
documents/   the documents of a packed row, kept apart where masks are not enough
parallel/    sequence parallelism

patch       the one mechanism: an instance's `forward`, and its undo log
wrapper     catches models as they are built, loaded or saved, for as long as a process-wide patch needs that
rebind      runs a class's own forward with some of its globals replaced
views       hands that forward a module or a config with some members replaced
probe       runs a stand-in for a module, to learn what it computes
code        the functions that a forward reaches, and whether they are still the same
evidence    the code and settings that a verdict rests on, checked at each call
hooks       which hooks would notice what is left out
context     what the patches of one forward pass tell each other
company     whether other code runs between a stack's layers
deferred    a tensor that is computed only if someone reads it
partial     such hidden states, whose padding was skipped
live_tokens which tokens of a labelled batch need work, for the layers and the head

A function named `*_obstacle` returns the reason, as `report` prints it, why the kernels cannot serve; None if they can.
"""
