"""Learns what a module computes, and keeps the evidence that it still does."""
