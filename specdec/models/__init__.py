"""Target models and their parts, as Flax NNX modules."""
