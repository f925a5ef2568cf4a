"""Runs the layers of a padded batch without its padding, which is computed later only if someone reads it."""
