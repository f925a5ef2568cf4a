"""Takes over the token loop of transformers' `generate`. Internal: patching a model is all that it takes.

_loop       the `generate` that a patched model has: which calls it serves, and the loop
_stack      recognises what a model does round its layers
_layer      a layer's parameters as the decoder's arguments
_decoder    the C decoder, over a cache that grows in segments
_sampler    logits processors as options of the kernel that draws tokens
"""

__all__: list[str] = []
