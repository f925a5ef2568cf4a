"""A patched model under sequence parallelism. The exchanges themselves are in `fusedlm.ulysses`.

guards       checks a call on one block of a sequence, and gathers the whole mask and positions
shard        what it has gathered
rehearsal    learns whether a model can run on a block at all
twins        the cheap stand-in for a whole model, on which it learns that
"""
