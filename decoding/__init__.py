"""Search in pure JAX, over any `tokens_to_scores` function and pytree cache."""
