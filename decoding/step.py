"""One step as a strategy sees it, and the bookkeeping that follows from the tokens it takes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from .endings import as_finished, ending, failure
from .hypotheses import DEAD_END, EMPTY
from .plan import Plan
from .processors.protocol import Context, Scores
from .state import Choice, Finished, Move, Prediction, SearchState, pick, side_by_side
from .top_k import row_max, top_k


def best_of(finished: Finished, new: Finished) -> Finished:
    """As many of both sets as the first holds, best first."""
    both = side_by_side(finished, new)
    return pick(both, top_k(both.score, finished.score.shape[1])[1])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    """What `Strategy.choose` is given. A strategy usually reads `log_probs` and returns `take(...)`.

    Attributes:
        context: What processors see. Its arrays have an entry for each row of each input.
        scores: After the processors and the constraint, [batch·rows, vocab]. Less `offset`, they are `log_probs`.
        tempered: Whether they are already divided by the strategy's temperature.
        stops: Whether each of some next tokens would stop its row. None if no stop rule is set.
    """

    plan: Plan
    search: SearchState
    prediction: Prediction
    context: Context
    scores: Scores
    offset: Float[Array, "rows 1"]
    tempered: bool = False
    stops: Callable[[Int[Array, "#rows count"]], Bool[Array, "rows count"]] | None = None

    @property
    def log_probs(self) -> Float[Array, "batch rows vocab"]:
        """Of each row's next token. A token that a processor or the constraint bans has -inf."""
        return (self.scores - self.offset).reshape(*self.sums.shape, -1)

    @property
    def sums(self) -> Float[Array, "batch rows"]:
        """What each row has scored so far; -inf for a row that is not in use."""
        return self.search.sums

    @property
    def numbers(self) -> Any:
        """The strategy's `per_input` numbers, each with an entry for each input."""
        return self.search.settings.strategy

    @property
    def keys(self) -> Key[Array, "batch rows"]:
        """A random key for each row at this step, which follows from nothing but its input's own."""
        settings = self.context.settings
        if settings.key is None:
            raise ValueError("a strategy that reads step.keys must set needs_key = True")

        def one(data: Array, *numbers: Array) -> Array:
            key = jax.random.wrap_key_data(data, impl="threefry2x32")
            for number in numbers:
                key = jax.random.fold_in(key, number)
            return key

        rank = jnp.arange(self.sums.size) % self.sums.shape[1]
        return jax.vmap(one)(settings.key, settings.key_index, rank, self.context.step).reshape(self.sums.shape)

    def take(
        self,
        tokens: Int[Array, "batch rows"],
        *,
        parents: Int[Array, "batch rows"] | None = None,
        sums: Float[Array, "batch rows"] | None = None,
        state: Any = None,
    ) -> Choice:
        """The choice of these tokens. A row ends with EOS, a stop rule or the length limit, or at a banned token.

        Args:
            parents: The row that each token continues, for a strategy that `reorders`. Its input is done when no row
                goes on, or `num_rows` sequences have ended.
            sums: What the new sequences rank by, and their results' scores. By default, the sum of the model's
                log-probs. -inf leaves a row unused.
            state: The strategy's new state.
        """
        shape = self.sums.shape
        reorders = self.plan.strategy.reorders
        if parents is not None and not reorders:
            raise ValueError("a strategy that passes parents must set reorders = True")
        own = jnp.broadcast_to(jnp.arange(shape[1])[None], shape)
        parent = own if parents is None else parents
        for name, array in {"tokens": tokens, "parents": parent, "sums": self.sums if sums is None else sums}.items():
            if array.shape != shape:
                raise ValueError(f"{name} must have the shape [batch, rows] = {list(shape)}, got {list(array.shape)}")
        move = self.prediction.move(parent.astype(jnp.int32), tokens.astype(jnp.int32))
        sums = pick(self.sums, parent) + move.log_prob if sums is None else sums.astype(jnp.float32)
        usable = pick(self.search.live, parent) & (self._score_of(move) > -jnp.inf) & (sums > -jnp.inf)
        reason = ending(self.plan, self.search, move, self._stopped(move), usable)
        ended = as_finished(self.plan, self.search, jnp.where(usable, sums, -jnp.inf), reason, move)
        going = jnp.where(usable & (reason == EMPTY), sums, -jnp.inf)
        broken = self.prediction.faulty | jnp.isnan(row_max(self.scores)).reshape(shape) | (usable & jnp.isnan(sums))
        choice = self._pooled(going, ended, broken) if reorders else self._apart(going, ended, broken)
        return choice.replace(state=state)

    def _score_of(self, move: Move) -> Float[Array, "batch rows"]:
        """-inf for a token or a parent that does not exist, where indexing would read another."""
        scores = self.scores.reshape(*self.sums.shape, -1)
        inputs = jnp.arange(len(scores))[:, None]
        return scores.at[inputs, move.parent, move.token].get(
            mode="fill", fill_value=-jnp.inf, wrap_negative_indices=False
        )

    def _stopped(self, move: Move) -> Bool[Array, "batch rows"] | bool:
        if self.stops is None:
            return False
        batch, rows = self.sums.shape
        if not self.plan.strategy.reorders:
            return self.stops(move.token.reshape(-1, 1)).reshape(batch, rows)
        # Every row is asked about all of its input's tokens, since any of them may continue it.
        verdicts = self.stops(self.search.by_row(move.token)).reshape(batch, rows, rows)
        return jnp.take_along_axis(verdicts, move.parent[:, None], axis=1)[:, 0]

    def _apart(self, going: Array, ended: Finished, broken: Bool[Array, "batch rows"]) -> Choice:
        """Each row ends, or fails, by itself and in its own place."""
        live = (going > -jnp.inf) & ~broken
        failed = broken | (~live & (ended.reason == EMPTY))
        results = failure(self.plan, self.search, broken).where(failed, ended)
        finished = results.where(self.search.live & ~live, self.search.finished)
        return Choice(jnp.where(live, going, -jnp.inf), ended.last, finished, ~live.any(axis=1))

    def _pooled(self, going: Array, ended: Finished, broken: Bool[Array, "batch rows"]) -> Choice:
        """An input keeps the best sequences that have ended, and fails as a whole."""
        broken = (broken & self.search.live).any(axis=1, keepdims=True)
        nothing = as_finished(self.plan, self.search, going, jnp.full(going.shape, EMPTY), ended.last)
        finished = best_of(self.search.finished, nothing.where(ended.reason == DEAD_END, ended))
        empty = finished.reason == EMPTY
        done = broken[:, 0] | ~(going > -jnp.inf).any(axis=1) | ~empty.any(axis=1)
        failed = broken | (done & empty.all(axis=1))[:, None]
        return Choice(going, ended.last, failure(self.plan, self.search, broken).where(failed, finished), done)
