"""What transformers 4.x, and the first releases of 5, do differently. It is kept working, and gets no new features."""
