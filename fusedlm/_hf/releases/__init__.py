"""Every difference between releases of transformers. The rest of fusedlm is written for the newest.

attention    where a forward finds its attention function: in a table, in a global, or in torch
masks        how a stack of layers asks for its mask: from a creator of transformers', or from a method of its own
loss         where a language model computes its loss: in a function that can be replaced, or in its forward
names        arguments and settings that were renamed
"""
