"""Attention masks that are never filled in, unless stock code reads them.

patterns    which keys each query sees, and the tensor that carries this to the attention layers
blocks      the pattern of a causal mask in which an image's tokens also see each other
creators    makes patterns in place of transformers' mask creators
stack       has a model's forward call those
"""
