"""A layer is a sequence of halves. This package knows nothing of transformers.

spec       what a half is made of
weights    the readers that turn a module into a Linear
trace      a record of one call, from which halves are recognised
cores/     one file for each core
halves     consecutive halves, bound in C, as one autograd node
"""
