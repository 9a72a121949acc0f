"""The write-once cache for an attention layer that we did not write. `decodax.attend` fills and reads it."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Int

from ...configs.masks import Causal, Mask
from ..attention.dense import Keys
from ..checks import Unchecked, describe, refuse
from ..tokens import Tokens
from .cells import CellTable
from .keys import KeyValueCache, Stored
from .states import out_of_step

_CAUSAL = Causal()


def _require_counts(lowest: int, **counts: Any) -> None:
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral) or count < lowest:
            raise ValueError(f"{name} must be an integer of at least {lowest}, got {count!r}")


class AttentionCache(struct.PyTreeNode):
    """One attention layer's keys and values, with their own table of cells and time step.

    The caches of several layers may be stacked on leading axes, as `jax.lax.scan` takes them.

    Attributes:
        held: How many tokens each row holds. `time_step` is the way to read it.
        limit: How many it may hold: `max_length`, and in a search no more than the search has cells for.
        spoilt: The rows that met a fault under jit. Their outputs are NaN from then on.
    """

    mask: Mask = struct.field(pytree_node=False)
    held: Int[Array, "*layers rows"]
    limit: Int[Array, "*layers rows"]
    spoilt: Bool[Array, "*layers rows"]
    table: CellTable
    stored: KeyValueCache

    @classmethod
    def create(
        cls,
        *,
        max_length: int,
        num_kv_heads: int,
        head_dim: int,
        batch_size: int = 1,
        dtype: DTypeLike = jnp.float32,
        mask: Mask = _CAUSAL,
        prompt_capacity: int | None = None,
    ) -> "AttentionCache":
        """An empty cache.

        Args:
            max_length: The most tokens that a row is fed, a search's included.
            dtype: Of the keys and values. float32 is fastest on the CPU.
            mask: Any that does not look ahead. With a lookback, only the keys in reach are kept.
            prompt_capacity: The most tokens fed before a search, which brings its own cells. None is `max_length`.
        """
        capacity = max_length if prompt_capacity is None else prompt_capacity
        _require_counts(1, max_length=max_length, num_kv_heads=num_kv_heads, head_dim=head_dim, batch_size=batch_size)
        _require_counts(0, prompt_capacity=capacity)
        if capacity > max_length:
            raise ValueError(f"prompt_capacity={capacity} must not exceed max_length={max_length}")
        if not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(f"keys and values are stored as floats, got dtype={jnp.dtype(dtype)}")
        if mask.lookahead != 0:
            raise ValueError(f"a cache cannot show a query later keys, but {mask} looks ahead; use mask & Causal()")
        stored = KeyValueCache.empty(
            mask, batch_size=batch_size, prompt_capacity=capacity, kv_heads=num_kv_heads, head_dim=head_dim, dtype=dtype
        )
        return cls(
            mask=mask,
            held=jnp.zeros(batch_size, jnp.int32),
            limit=jnp.full(batch_size, max_length, jnp.int32),
            spoilt=jnp.zeros(batch_size, bool),
            table=stored.empty_table(),
            stored=stored,
        )

    @property
    def batch_size(self) -> int:
        """How many inputs the cache has."""
        return self.table.prompt.shape[-2]

    @property
    def rows(self) -> int:
        """How many sequences the cache has: its inputs, or in a search their beams or samples."""
        return self.held.shape[-1]

    @property
    def in_search(self) -> bool:
        """Whether the cache was forked or split."""
        return self.table.generated is not None

    @property
    def time_step(self) -> Int[Array, "*layers rows"]:
        """The position of each row's next token.

        A cache of one input gives one entry even in a search, so that a function for one sequence can read it.
        """
        return self.held.max(axis=-1, keepdims=True) if self.batch_size == 1 else self.held

    def fork(self, num_beams: int, steps: int) -> "AttentionCache":
        """The cache with `num_beams` rows for each input, which can change parent, for `steps` steps at most."""

        def fork_layer(cache: Any) -> Any:
            return cache.replace(table=cache.table.fork(num_beams, steps), stored=cache.stored.fork(num_beams, steps))

        return self._in_each_layer(fork_layer)._with_rows(num_beams, steps)

    def split(self, count: int, steps: int) -> "AttentionCache":
        """The cache with `count` rows for each input, which never change parent, for `steps` tokens at most."""

        def split_layer(cache: Any) -> Any:
            return cache.replace(table=cache.table.split(count, steps), stored=cache.stored.split(count, steps))

        return self._in_each_layer(split_layer)._with_rows(count, steps)

    def follow(self, parents: Int[ArrayLike, "batch beams"] | Unchecked) -> "AttentionCache":
        """The cache with each beam continuing from its parent. No key moves."""
        if not self.table.has_beams:
            raise ValueError("only beams can change parent; call fork(num_beams, steps) first")
        parents = jnp.asarray(parents)
        num_beams = self.rows // self.batch_size
        if parents.shape != (self.batch_size, num_beams) or not jnp.issubdtype(parents.dtype, jnp.integer):
            raise ValueError(f"parents must be integers [{self.batch_size}, {num_beams}], got {describe(parents)}")
        unknown = (parents < 0) | (parents >= num_beams)
        refuse(unknown, f"input {{row}} has the parent {{value}}, but its beams run from 0 to {num_beams - 1}", parents)

        def follow_layer(cache: Any) -> Any:
            spoilt = jnp.take_along_axis(cache.spoilt.reshape(parents.shape), parents, axis=1) | unknown
            return cache.replace(table=cache.table.follow(parents), spoilt=spoilt.reshape(-1))

        return self._in_each_layer(follow_layer)

    def room(
        self, wanted: Int[ArrayLike, " rows"] | Unchecked, held: Int[ArrayLike, " rows"] | Unchecked
    ) -> Int[Array, " rows"]:
        """How many of the wanted steps each row can take, in every layer, if it holds `held` tokens."""
        layers = tuple(range(self.held.ndim - 1))
        held = jnp.asarray(held)
        astray = out_of_step(self.held.min(axis=layers), held) | out_of_step(self.held.max(axis=layers), held)
        left = (self.limit - self.held).min(axis=layers)
        return jnp.where(astray | self.spoilt.any(axis=layers), 0, jnp.minimum(jnp.asarray(wanted), left))

    def faults(self, lengths: Int[Array, " rows"]) -> Bool[Array, " rows"]:
        """The rows that cannot take `lengths` more tokens. Raises if that is concrete."""
        return self._faults_in_search(lengths) if self.in_search else self._faults_in_prompt(lengths)

    def extend(self, new: Stored, tokens: Tokens, faults: Bool[Array, " rows"]) -> tuple["AttentionCache", list[Keys]]:
        """Writes the keys and values of `tokens`, and returns all that their queries may read."""
        table, placement = self.table.place(tokens)
        stored, parts = self.stored.extend(new, placement)
        held = self.held + tokens.real.sum(axis=1, dtype=jnp.int32)
        return self.replace(held=held, spoilt=self.spoilt | faults, table=table, stored=stored), parts

    def _in_each_layer(self, change: Callable[[Any], Any]) -> "AttentionCache":
        """Applies a change that is written for one layer's cache to each of those that are stacked."""
        for _ in self.held.shape[:-1]:
            change = jax.vmap(change)
        return change(self)

    def _with_rows(self, count: int, steps: int) -> "AttentionCache":
        repeat = functools.partial(jnp.repeat, repeats=count, axis=-1)
        limit = jnp.minimum(self.limit, self.held + steps)
        return self.replace(held=repeat(self.held), limit=repeat(limit), spoilt=repeat(self.spoilt))

    def _faults_in_prompt(self, lengths: Int[Array, " rows"]) -> Bool[Array, " rows"]:
        end = self.held + lengths
        refuse(self.spoilt, "row {row}'s cache overflowed or was misused in an earlier call; create a new one", end)
        too_long = (end > self.limit) | ~self.table.holds(self.held, lengths)
        refuse(
            too_long, "row {row} would hold {value} tokens, more than the cache's max_length or prompt_capacity", end
        )
        return too_long

    def _faults_in_search(self, lengths: Int[Array, " rows"]) -> Bool[Array, " rows"]:
        if self.table.has_beams:
            uneven = lengths != 1
            refuse(uneven, "a cache that is forked into beams takes 1 token a step, but row {row} has {value}", lengths)
        else:
            by_input = self.held.reshape(self.batch_size, -1)
            behind = (by_input < by_input.max(axis=1, keepdims=True)).reshape(-1)
            uneven = behind & (lengths > 0)
            refuse(uneven, "row {row} ended at {value} tokens, when it took fewer than its input's others", self.held)
        end = self.held + lengths
        too_long = (lengths > 0) & (end > self.limit)
        # A search goes on stepping its finished rows, so it is a fault of the whole call only if no row has room.
        no_room = (too_long | (lengths == 0)).all()
        message = "row {row} would hold {value} tokens, more than the cache's max_length or the search's steps"
        refuse(too_long & no_room, message, end)
        return uneven | too_long
