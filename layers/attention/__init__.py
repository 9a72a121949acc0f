"""The attention layer, and the ways of computing it in plain JAX."""
