"""A model from a user's functions for one sequence, mapped over inputs and beams."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from ...decoding import cache as caches
from ...decoding.model import Capacity, ModelSpec, Source, SourceSpec


class _PerInput(struct.PyTreeNode):
    """A node of the user's cache that follows beams by its own methods, with a leading axis for the inputs."""

    node: Any

    def fork(self, num_beams: int, steps: int) -> "_PerInput":
        return self.replace(node=jax.vmap(lambda node: caches.fork(node, 1, num_beams, steps))(self.node))

    def split(self, count: int, steps: int) -> "_PerInput":
        return self.replace(node=jax.vmap(lambda node: caches.fork(node, 1, count, steps, apart=True))(self.node))

    def follow(self, parents: Int[Array, "batch beams"]) -> "_PerInput":
        return self.replace(node=jax.vmap(lambda node, own: node.follow(own[None]))(self.node, parents))

    def room(self, wanted: Int[Array, " batch"], held: Int[Array, " batch"]) -> Int[Array, " batch"]:
        return jax.vmap(caches.room)(self.node, wanted[:, None], held[:, None])[:, 0]


class _Shared(struct.PyTreeNode):
    """What all of an input's beams read, and none writes."""

    encoded: Any
    room: Int[Array, " batch"]

    def fork(self, num_beams: int, steps: int) -> "_Shared":
        return self

    def follow(self, parents: Int[Array, "batch beams"]) -> "_Shared":
        return self


class _Cache(struct.PyTreeNode):
    """The user's cache for each row, in which `_PerInput` wraps the nodes that an input's beams share."""

    shared: _Shared
    rows: Any

    def room(self, wanted: Int[Array, " batch"], held: Int[Array, " batch"]) -> Int[Array, " batch"]:
        return caches.room(self.rows, jnp.minimum(wanted, self.shared.room), held)


def _map_cache(own: Callable[[Any], Any], shared: Callable[[Any], Any], cache: Any) -> Any:
    """Applies `shared` to each node that follows beams by itself, and `own` to the other leaves."""
    return jax.tree.map(lambda node: (shared if caches.forks(node) else own)(node), cache, is_leaf=caches.forks)


def _same(value: Any) -> Any:
    return value


def _typed(tree: Any) -> Any:
    """With definite dtypes, which Python's numbers lack, so that a cache is the same after every step."""
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if leaf.weak_type else leaf, tree)


def _with_width(array: Any, width: int) -> Array:
    """Cuts or adds padding on axis 1."""
    array = jnp.asarray(array)[:, :width]
    return jnp.pad(array, [(0, 0), (0, width - array.shape[1])] + [(0, 0)] * (array.ndim - 2))


class StepModel(struct.PyTreeNode, kw_only=True):
    """Any model, as functions of ONE sequence. `Generator`, `Evaluator` and `Ensemble` take it.

    decodax maps the functions over inputs and beams, so a scalar cache index, layers stacked on axis 0 and prompts of
    unequal lengths need no care. `model.replace(params=new)` compiles nothing; a new function object does.

    Attributes:
        params: Any pytree. Leaves that are not arrays, as in an Equinox module, are constants.
        init: `(params, encoded, max_length) -> cache`: any pytree of arrays, for at most `max_length` tokens (an int).
        step: `(params, encoded, token [], cache) -> (scores [vocab], cache)`. Scores are logits or log-probs.
        encode: `(params, source [width], source_length []) -> encoded`: any pytree, which beams share. The source is
            right-padded token ids, or float features [width, ...]. Without this function, `encoded` is None.
        prefill: `(params, encoded, token_ids [width], length [], cache) -> cache` feeds a right-padded prompt at once.
            Without it, `step` reads the prompt.
        max_positions: The most tokens that `step` can be fed. None has no limit.
        max_source_positions: The longest source; by default, `max_positions`. Padding never exceeds it.
        source_vocab_size: By default, `vocab_size`.
        decoder_start_token_id: With `encode`, the first token that `step` is fed, unless the defaults name another.

    >>> step = lambda table, encoded, token, cache: (table[token], cache)
    >>> bigrams = StepModel(params=jnp.eye(4), init=lambda *_: (), step=step, vocab_size=4)
    """

    params: Any
    init: Callable[..., Any] = struct.field(pytree_node=False)
    step: Callable[..., Any] = struct.field(pytree_node=False)
    vocab_size: int = struct.field(pytree_node=False)
    encode: Callable[..., Any] | None = struct.field(pytree_node=False, default=None)
    prefill: Callable[..., Any] | None = struct.field(pytree_node=False, default=None)
    max_positions: int | None = struct.field(pytree_node=False, default=None)
    max_source_positions: int | None = struct.field(pytree_node=False, default=None)
    source_vocab_size: int | None = struct.field(pytree_node=False, default=None)
    decoder_start_token_id: int = struct.field(pytree_node=False, default=0)

    def __post_init__(self) -> None:
        for name in ("vocab_size", "max_positions", "max_source_positions", "source_vocab_size"):
            size = getattr(self, name)
            if size is not None and size < 1:
                raise ValueError(f"StepModel.{name} must be at least 1, got {size}")
        for name in ("max_source_positions", "source_vocab_size", "decoder_start_token_id"):
            if self.encode is None and getattr(self, name):
                raise ValueError(f"StepModel.{name} has no effect without encode")

    @property
    def spec(self) -> ModelSpec:
        source = SourceSpec(
            vocab_size=self.source_vocab_size or self.vocab_size,
            feature_dim=None,
            max_positions=self.max_source_positions or self.max_positions,
            bias_heads=None,
            start_token_id=self.decoder_start_token_id,
        )
        return ModelSpec(
            vocab_size=self.vocab_size, max_positions=self.max_positions, source=source if self.encode else None
        )

    def prefill_cache(
        self,
        token_ids: Int[Array, "batch length"],
        lengths: Int[Array, " batch"],
        source: Source | None,
        capacity: Capacity,
    ) -> Any:
        max_length = capacity.prompt + capacity.steps
        max_length = min(max_length, self.max_positions or max_length)
        encoded = self._encoded(source, capacity.source)
        # Mapped on its own, so that every leaf has the inputs' axis before the prompt is read.
        rows = jax.vmap(lambda encoded: self.init(self.params, encoded, max_length), axis_size=len(lengths))(encoded)
        if token_ids.shape[1]:
            rows = jax.vmap(self._read_prompt)(encoded, token_ids[:, :max_length], lengths, _typed(rows))
        return _Cache(_Shared(encoded, max_length - lengths), _map_cache(_same, _PerInput, _typed(rows)))

    def _encoded(self, source: Source | None, width: int) -> Any:
        if self.encode is None or source is None:
            return None
        # What `encode` returns cannot be padded afterwards, since only the user knows its axes.
        width = min(width, self.max_source_positions or self.max_positions or width)
        encode = functools.partial(self.encode, self.params)
        return _typed(jax.vmap(encode)(_with_width(source.values, width), source.lengths))

    def _read_prompt(self, encoded: Any, token_ids: Int[Array, " length"], length: Int[Array, ""], cache: Any) -> Any:
        if self.prefill is not None:
            return self.prefill(self.params, encoded, token_ids, length, cache)
        return jax.lax.fori_loop(0, length, lambda at, cache: self._step_one(encoded, token_ids[at], cache)[1], cache)

    def _step_one(self, encoded: Any, token: Int[Array, ""], cache: Any) -> tuple[Float[Array, " vocab"], Any]:
        outputs = self.step(self.params, encoded, token, cache)
        shape = getattr(outputs[0], "shape", None) if isinstance(outputs, tuple | list) and len(outputs) == 2 else None
        if shape != (self.vocab_size,):
            found = jax.tree.map(jnp.shape, outputs)
            raise ValueError(f"step must return (scores [{self.vocab_size}], cache), got the shapes {found!r:.200}")
        return outputs[0], outputs[1]

    def _step_all(self, cache: _Cache, tokens: Int[Array, " rows"]) -> tuple[_Cache, Float[Array, "rows vocab"]]:
        batch = len(cache.shared.room)
        rows = _map_cache(_same, lambda wrapper: wrapper.node, cache.rows)
        if len(tokens) == batch:
            scores, rows = jax.vmap(self._step_one)(cache.shared.encoded, tokens, rows)
        else:
            axes = _map_cache(lambda _: 0, lambda _: None, rows)
            over_beams = jax.vmap(self._step_one, in_axes=(None, 0, axes), out_axes=(0, axes))
            by_input = _map_cache(lambda leaf: leaf.reshape(batch, len(leaf) // batch, *leaf.shape[1:]), _same, rows)
            scores, by_input = jax.vmap(over_beams)(cache.shared.encoded, tokens.reshape(batch, -1), by_input)
            rows = _map_cache(lambda leaf: jax.lax.collapse(leaf, 0, 2), _same, by_input)
        return cache.replace(rows=_map_cache(_same, _PerInput, _typed(rows))), scores.reshape(len(tokens), -1)

    def extend_step(
        self, cache: Any, token_ids: Int[Array, "rows length"], /, *, lengths: Int[Array, " rows"] | None = None
    ) -> tuple[Any, Float[Array, "rows length vocab"]]:
        """Padding is fed too, which spares a copy of the cache, so a row that has had any cannot go on."""
        if token_ids.shape[1] == 1:
            cache, scores = self._step_all(cache, token_ids[:, 0])
            return cache, scores[:, None]
        cache, scores = jax.lax.scan(self._step_all, cache, token_ids.T)
        return cache, scores.swapaxes(0, 1)
