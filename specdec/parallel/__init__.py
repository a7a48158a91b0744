"""Splitting a cache and its attention over a mesh."""
