"""A stack that reads its whole input at once."""

from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ..checks import Unchecked, as_token_ids
from ..protocol import LayerContext
from ..tokens import Tokens
from ..weights.matrix import Matrix
from .stack import TokenStack


class Encoder(TokenStack):
    """A stack whose tokens all see each other, unless its config has another mask."""

    def __call__(
        self,
        token_ids: Int[ArrayLike, "batch length"] | Unchecked,
        *,
        lengths: Int[ArrayLike, " batch"] | Unchecked | None = None,
        segment_ids: Int[ArrayLike, "batch length"] | Unchecked | None = None,
        dropout_key: PRNGKeyArray | None = None,
        embedding: Matrix | None = None,
    ) -> Float[Array, "batch length dim"]:
        """Features of rows that are right-padded to `lengths`, or packed by `segment_ids` (0: padding)."""
        if embedding is None and self.embedding is None:
            raise ValueError("this encoder shares its decoder's embeddings; call the model's `encode`")
        token_ids = as_token_ids(token_ids)
        tokens = Tokens.of(*token_ids.shape, lengths=lengths, segment_ids=segment_ids)
        context = LayerContext(tokens=tokens, dropout_key=dropout_key)
        features, _ = self.transform(token_ids, self.faults(token_ids, tokens), context, embedding=embedding)
        return features
