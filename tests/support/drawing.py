"""Many draws from one row of logits."""

import jax
import jax.numpy as jnp
import numpy as np

from decodax.decoding.sampling.draw import Filters, draw

COUNT = 4000


@jax.jit
def _draws(logits, filters):
    scores, filters = jax.tree.map(lambda array: jnp.broadcast_to(array, (COUNT, *array.shape)), (logits, filters))
    keys = jax.random.split(jax.random.key(0), COUNT)
    return draw(scores, scores.max(axis=1, keepdims=True), filters, keys, jnp.ones(COUNT, bool))


def counts(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    filters = Filters(np.float32(temperature), np.int32(top_k), np.float32(top_p), np.float32(min_p))
    return np.bincount(_draws(np.asarray(logits, np.float32), filters), minlength=len(logits))


def filtered(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The distribution to expect, by sorting."""
    probs = np.exp((np.asarray(logits, np.float64) - np.max(logits)) / temperature)
    if 0 < top_k < len(probs):
        probs[probs < np.sort(probs)[-top_k]] = 0
    order = np.argsort(probs, kind="stable")[::-1]
    probs[order[np.cumsum(probs[order]) - probs[order] >= top_p * probs.sum()]] = 0
    probs[probs < min_p * probs.max()] = 0
    return probs / probs.sum()
