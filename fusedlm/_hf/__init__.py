"""Swaps the insides of a HuggingFace model for fused kernels. Internal: `fusedlm` exports the public names.

Start at `model`, which asks each planner what it can do for a module, and then has `patch` apply every plan.
`recognise` learns what a module computes, and notices when that changes. The planners are:

leaves/      norms, activations, attention and RoPE, one module at a time
layers/      a whole layer at a time
padding/     the padding that layers may skip
head/        the output head and the loss, without the logits
masks/       attention masks as the kernels take them
documents/   the documents of a packed row, kept apart where masks are not enough
parallel/    sequence parallelism
generate/    `generate`'s loop
"""
