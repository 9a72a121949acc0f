"""Prompt lookup: guesses that the text goes on as it did before."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Int

from ...configs.search import Search
from ..processors.protocol import Context

_LONGEST_MATCH = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptLookup:
    """Drafts `count` tokens, after a match of at most `longest` tokens."""

    count: int
    longest: int

    @classmethod
    def of(cls, search: Search) -> "PromptLookup":
        return cls(count=search.prompt_lookup_num_tokens or 0, longest=search.max_matching_ngram_size or _LONGEST_MATCH)

    def propose(self, context: Context) -> Int[Array, "rows count"]:
        """What followed the first of the longest earlier matches of each row's end."""
        tokens = context.tokens
        recent = context.last_tokens(self.longest)
        index = jnp.arange(tokens.shape[1])[None]
        matching = index < context.length[:, None] - 1
        size = 0
        for back in range(self.longest):
            matching &= (index >= back) & (jnp.roll(tokens, back, axis=1) == recent[:, -1 - back, None])
            size += matching.astype(jnp.int32)
        following = jnp.argmax(size, axis=1)[:, None] + 1 + jnp.arange(self.count)[None]
        return jnp.take_along_axis(tokens, following, 1, mode="clip")
