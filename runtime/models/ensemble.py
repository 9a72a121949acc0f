"""Several models that decode as one."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from ...decoding import cache as caches
from ...decoding.model import Capacity, Model, ModelSpec, Source, SourceSpec
from ...decoding.top_k import log_total
from .stacks import as_model


class _Caches(struct.PyTreeNode):
    members: tuple[Any, ...]

    @property
    def looks_ahead(self) -> bool:
        return any(map(caches.looks_ahead, self.members))

    def rewind(self, count: Int[Array, " rows"]) -> "_Caches":
        return self.replace(members=tuple(caches.rewind(member, count) for member in self.members))


def _least(limits: Iterable[int | None]) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _common(what: str, values: Iterable[int | None]) -> int | None:
    """The one value of the members that have any."""
    distinct = sorted({value for value in values if value is not None})
    if len(distinct) > 1:
        raise ValueError(f"an ensemble's models must have one {what}, got {distinct}")
    return distinct[0] if distinct else None


def _joint_source(sources: Sequence[SourceSpec]) -> SourceSpec:
    """The sources that all the members which read one can take."""
    vocabularies = [source.vocab_size for source in sources]
    heads = {source.bias_heads for source in sources}
    return SourceSpec(
        vocab_size=None if None in vocabularies else _least(vocabularies),
        # Features stand for one encoder's output, which another size of model cannot read.
        feature_dim=_least(source.feature_dim for source in sources),
        max_positions=_least(source.max_positions for source in sources),
        bias_heads=None if None in heads else heads.pop() if len(heads) == 1 else 1,
        start_token_id=_common("decoder_start_token_id", (source.start_token_id for source in sources)),
        stride=max(source.stride for source in sources),
        is_audio=any(source.is_audio for source in sources),
    )


@jax.tree_util.register_pytree_node_class
class Ensemble:
    """A model whose score for a token is the weighted sum of its members' log-probs, not renormalised.

    Members that take a source all read the input. Decoder-only members beside them see only the decoder's prefix and
    the output, as in shallow fusion. A token that any member of non-zero weight rules out is banned.

    Args:
        models: With one vocabulary: each a `Decoder`, an `EncoderDecoder`, a `StepModel` or an `Ensemble`.
        weights: One for each model; by default, their mean is taken. A negative weight gives contrastive decoding.
            Other weights compile nothing.

    >>> fused = Ensemble([translator, language_model], weights=[1.0, 0.4])
    """

    def __init__(self, models: Sequence[Any], weights: Any = None) -> None:
        self.models = tuple(models)
        if not self.models:
            raise ValueError("an ensemble needs at least one model")
        self.weights = np.asarray([1 / len(self.models)] * len(self.models) if weights is None else weights, np.float32)
        if self.weights.shape != (len(self.models),) or not np.isfinite(self.weights).all():
            raise ValueError(f"weights must be {len(self.models)} finite numbers, one for each model, got {weights!r}")
        _ = self.spec  # Models that do not fit together are refused at once.

    def tree_flatten(self) -> tuple[tuple[Any, Any], None]:
        return (self.models, self.weights), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any, Any]) -> "Ensemble":
        ensemble = object.__new__(cls)
        ensemble.models, ensemble.weights = children
        return ensemble

    @property
    def _members(self) -> list[Model]:
        return [as_model(model) for model in self.models]

    @property
    def spec(self) -> ModelSpec:
        specs = [member.spec for member in self._members]
        sources = [spec.source for spec in specs if spec.source is not None]
        _common("vocabulary size", (spec.vocab_size for spec in specs))
        return ModelSpec(
            vocab_size=specs[0].vocab_size,
            max_positions=_least(spec.max_positions for spec in specs),
            source=_joint_source(sources) if sources else None,
            seen_ahead=max(spec.seen_ahead for spec in specs),
            normalize=False,
            grows=all(spec.grows for spec in specs),
            skips_empty_cells=all(spec.skips_empty_cells for spec in specs),
            resumes=all(spec.resumes for spec in specs),
            window=_least(spec.window for spec in specs),
        )

    def prefill_cache(
        self,
        token_ids: Int[Array, "batch length"],
        lengths: Int[Array, " batch"],
        source: Source | None,
        capacity: Capacity,
    ) -> Any:
        def prefill(member: Model) -> Any:
            return member.prefill_cache(token_ids, lengths, source if member.spec.source else None, capacity)

        return _Caches(tuple(map(prefill, self._members)))

    def restart_cache(self, cache: Any, lengths: Int[Array, " batch"], capacity: Capacity) -> Any:
        pairs: Any = zip(self._members, cache.members, strict=True)
        return _Caches(tuple(member.restart_cache(own, lengths, capacity) for member, own in pairs))

    def extend_cache(self, cache: Any, token_ids: Int[Array, "batch length"], lengths: Int[Array, " batch"]) -> Any:
        pairs: Any = zip(self._members, cache.members, strict=True)
        return _Caches(tuple(member.extend_cache(own, token_ids, lengths) for member, own in pairs))

    def extend_step(
        self, cache: Any, token_ids: Int[Array, "rows length"], /, *, lengths: Int[Array, " rows"] | None = None
    ) -> tuple[Any, Float[Array, "rows length vocab"]]:
        stepped = []
        terms = []
        for member, own, weight in zip(self._members, cache.members, self.weights, strict=True):
            own, scores = member.extend_step(own, token_ids, lengths=lengths)
            stepped.append(own)
            terms.append(_weighted(scores.reshape(token_ids.size, -1), weight, member.spec.normalize))
        return _Caches(tuple(stepped)), sum(terms[1:], terms[0]).reshape(*token_ids.shape, -1)


def _weighted(scores: Float[Array, "rows vocab"], weight: Any, normalize: bool) -> Float[Array, "rows vocab"]:
    """One member's term. A product with -inf would be NaN at a weight of 0, and +inf below it."""
    scores = scores.astype(jnp.float32)
    log_probs = scores - log_total(scores) if normalize else scores
    return jnp.where(weight == 0, 0, jnp.where(log_probs == -jnp.inf, -jnp.inf, weight * log_probs))
