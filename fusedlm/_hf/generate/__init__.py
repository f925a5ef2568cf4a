"""Takes over the token loop of transformers' `generate`.

loop          the `generate` that a patched model has: which calls it serves, and the loop
dense         a call that goes on from transformers' own cache
paged         a call that returns only tokens, on the paged KV cache
batch         `generate_batch`, on the same
stack         recognises what a model does round its layers
images        what a vision-language model is given for its prompt alone
weights       a model as the engine takes it
processors    logits processors as options of the sampler
"""
