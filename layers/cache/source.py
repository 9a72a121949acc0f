"""What cross-attention knows of each input beside its keys: which source tokens are real, and the biases."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Float, Int

from ..attention.biases import DenseBias
from ..checks import AnyArray, Unchecked, describe
from ..tokens import Tokens, regroup


def checked_biases(
    biases: Float[ArrayLike, "rows #heads #target source"] | Unchecked,
    *,
    rows: int,
    heads: int,
    source: int,
    length: int | None = None,
) -> Float[Array, "rows _ _ source"]:
    """`cross_attention_logit_biases` as an array: one call's own for `length` tokens, or else a table of any length."""
    biases = jnp.asarray(biases)
    if not jnp.issubdtype(biases.dtype, jnp.floating):
        raise ValueError(
            f"cross_attention_logit_biases are added to the logits and must be floats, got {describe(biases)}; "
            "turn a mask into a bias with decodax.mask_to_bias"
        )
    fits = (
        biases.ndim == 4
        and biases.shape[0] == rows
        and biases.shape[1] in (1, heads)
        and (length is None or biases.shape[2] in (1, length))
        and biases.shape[3] == source
    )
    if not fits:
        wanted = f"[{rows}, {heads} or 1, {'target' if length is None else length} or 1, {source}]"
        raise ValueError(f"cross_attention_logit_biases must be {wanted}, got {list(biases.shape)}")
    return biases


class SourceState(struct.PyTreeNode):
    """Each input's source tokens, and its table of biases by target position. Beams share both."""

    tokens: Tokens
    biases: Float[Array, "batch #heads #target source"] | None

    def fork(self, num_beams: int, steps: int) -> "SourceState":
        return self

    def follow(self, parents: Int[AnyArray, "batch beams"]) -> "SourceState":
        return self

    @property
    def bias_rows(self) -> int | None:
        """How many target positions the biases cover. None: all."""
        return None if self.biases is None or self.biases.shape[2] == 1 else self.biases.shape[2]

    def bias_of_full_pass(self, length: int) -> DenseBias | None:
        """The biases of the first `length` target positions."""
        if self.bias_rows is not None and self.bias_rows < length:
            raise ValueError(f"cross_attention_logit_biases has {self.bias_rows} rows for {length} tokens")
        return None if self.biases is None else DenseBias(self.biases[:, :, :length])

    def bias_at(self, tokens: Tokens, own: Float[Array, "rows #heads #length source"] | None) -> DenseBias | None:
        """Each query's bias: the table's at its position plus this call's `own`, with an input's beams side by side."""
        bias = self._table_at(tokens)
        if own is not None:
            rows, heads, _, source = own.shape
            own = jnp.broadcast_to(own.astype(jnp.float32), (rows, heads, tokens.position.shape[1], source))
            own = regroup(own, len(self.tokens.position), axis=2)
            bias = own if bias is None else bias + own
        return None if bias is None else DenseBias(bias)

    def _table_at(self, tokens: Tokens) -> Float[Array, "batch #heads #queries source"] | None:
        if self.biases is None or self.bias_rows is None:
            return self.biases
        position = tokens.regroup(len(self.biases)).position[:, None, :, None]
        # Only padding is clipped: a real token past the table is a fault.
        return jnp.take_along_axis(self.biases, position, axis=2, mode="clip")
