"""Takes over the token loop of transformers' `generate`.

loop          the `generate` that a patched model has: which calls it serves, and the loop
stack         recognises what a model does round its layers
images        what a vision-language model is given for its prompt alone
weights       a model as the engine takes it
processors    logits processors as options of the sampler
"""
