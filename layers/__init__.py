"""Flax NNX layers, masks, caches and attention back ends."""
