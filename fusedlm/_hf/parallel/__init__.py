"""A patched model under sequence parallelism. The exchanges themselves are in `fusedlm._ops.exchange`.

guards       checks a call on one block of a sequence, and gathers the whole mask and positions
shard        what a block's inputs are, and what has been gathered
probe        learns whether a model can run on a block at all
"""
