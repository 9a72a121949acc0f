"""Teacher-forced scoring of continuations that share their prefix's cache."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from . import cache as caches
from .bounded import bounded_jit
from .partition import Partitioned
from .prefixes import checked_prefix, is_traced, last_tokens, token_list
from .scores import Steppable, gives_logits
from .top_k import log_total

# About how many tokens' logits exist at once.
_TOKENS_AT_ONCE = 256


def score(
    decoder: Steppable,
    cache: Any,
    prefix: Int[ArrayLike, "batch width"],
    continuations: Int[ArrayLike, "batch count steps"],
    *,
    lengths: Int[ArrayLike, " batch"] | None = None,
    continuation_lengths: Int[ArrayLike, "batch count"] | None = None,
) -> Float[Array, "batch count steps"]:
    """The log-prob of each token of each row's continuations, and 0 under padding. It has no gradient.

    Args:
        decoder: A pytree with `extend_step(states, token_ids, lengths=) -> (states, logits)`.
        cache: As for a search, it holds each prefix up to, not including, its last token.
        continuations: Right-padded to `continuation_lengths`. Under jit, a token that cannot be scored gets NaN.
    """
    prefix, lengths, rows = checked_prefix(prefix, lengths)
    tokens: Any = continuations if is_traced(continuations) else np.asarray(continuations)
    if tokens.ndim != 3 or len(tokens) != len(prefix) or not tokens.size or tokens.dtype.kind not in "iu":
        found = f"{tokens.dtype}{list(tokens.shape)}"
        raise ValueError(f"continuations must be integers [{len(prefix)}, count, steps], not empty, got {found}")
    counts: Any = np.full(tokens.shape[:2], tokens.shape[2]) if continuation_lengths is None else continuation_lengths
    counts = counts if is_traced(counts) else np.asarray(counts)
    if counts.shape != tokens.shape[:2] or counts.dtype.kind not in "iu":
        raise ValueError(f"continuation_lengths must be integers {list(tokens.shape[:2])}, got {list(counts.shape)}")
    if not is_traced(counts) and (counts.min() < 0 or counts.max() > tokens.shape[2]):
        raise ValueError(f"continuation_lengths must be between 0 and {tokens.shape[2]}, got {counts.tolist()}")
    wanted = jnp.asarray(counts.max(axis=1), jnp.int32)
    room = caches.room(cache, wanted, lengths - 1)
    if not is_traced(room, wanted) and (room < wanted).any():
        row = int((room < wanted).argmax())
        raise ValueError(
            f"input {row} has room for {room[row]} more tokens under max_sequence_length and the model's positions, "
            f"and a continuation of {wanted[row]}"
        )
    if rows and not is_traced(tokens, counts):
        vocab_size = jax.eval_shape(lambda cache: decoder.extend_step(cache, prefix[:, :1])[1], cache).shape[-1]
        real = tokens * (np.arange(tokens.shape[2]) < counts[:, :, None])
        for index, row in enumerate(rows):
            token_list([max(row), int(real[index].min()), int(real[index].max())], f"input {index}", vocab_size)
    model = Partitioned.of(decoder)
    return forced_log_probs(model, cache, prefix, lengths, tokens.astype(np.int32), counts.astype(np.int32), room)


@bounded_jit()
def forced_log_probs(
    model: Partitioned, cache: Any, prefix: Array, lengths: Array, tokens: Array, counts: Array, room: Array
) -> Float[Array, "batch count steps"]:
    """`score` without its checks. `room` is how many tokens each row's cache can still take."""
    decoder = model.whole()
    batch, count, steps = tokens.shape
    chunk = 1 if caches.looks_ahead(cache) else min(steps, max(1, _TOKENS_AT_ONCE // (batch * count)))
    targets = jnp.pad(tokens.reshape(-1, steps), ((0, 0), (0, -steps % chunk)))
    fed = jnp.concatenate([jnp.repeat(last_tokens(prefix, lengths), count)[:, None], targets[:, :-1]], axis=1)
    usable = jnp.minimum(counts, room[:, None]).reshape(-1)

    def feed(turn: Int[Array, ""], carry: tuple[Any, Array]) -> tuple[Any, Array]:
        cache, found = carry
        start = turn * chunk
        ids = jax.lax.dynamic_slice_in_dim(fed, start, chunk, axis=1)
        wanted = jax.lax.dynamic_slice_in_dim(targets, start, chunk, axis=1).reshape(-1, 1)
        cache, logits = decoder.extend_step(cache, ids, lengths=jnp.clip(usable - start, 0, chunk))
        logits = logits.reshape(ids.size, -1).astype(jnp.float32)
        chosen = jnp.take_along_axis(logits, jnp.where(wanted < 0, logits.shape[1], wanted), axis=1, mode="fill")
        new = (chosen - log_total(logits, gives_logits(decoder))).reshape(ids.shape)
        return cache, jax.lax.dynamic_update_slice_in_dim(found, new, start, axis=1)

    start = (caches.fork(cache, batch, count, steps, apart=True), jnp.zeros(targets.shape, jnp.float32))
    _, found = jax.lax.fori_loop(0, -(-jnp.minimum(usable.max(), steps) // chunk), feed, start)
    found = found[:, :steps].reshape(tokens.shape)
    index = jnp.arange(steps)[None, None]
    return jnp.where(index < counts[:, :, None], jnp.where(index < room[:, None, None], found, jnp.nan), 0)
