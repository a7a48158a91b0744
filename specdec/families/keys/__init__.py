"""Layers as the configs of transformers spell them. Targets and drafters share these keys."""
