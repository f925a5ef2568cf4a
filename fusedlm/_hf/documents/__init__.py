"""Keeps the documents of a packed row apart, in every layer that mixes tokens.

boundaries   which rows are packed, and where their documents start
probe        learns whether a stack's masks keep documents apart, and which modules mix tokens beside attention
guards       sends a packed call the way that the probe has shown to be right
splitting    runs a mixer, or a whole stack, on each document
caches       refuses to continue from the cache of a packed row
"""
