"""Frozen descriptions of models, masks and searches. Nothing here imports JAX."""
