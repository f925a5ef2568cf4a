"""Attention masks that are never filled in, unless stock code reads them. Start at `patterns`."""
