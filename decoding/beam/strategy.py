"""Beam search, plain or in diverse groups, under any rule."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from ...configs.search import BeamSearch
from ..constraints.enforce import meets
from ..endings import as_finished, cut_reason, ending, failure, is_eos
from ..hypotheses import DEAD_END, EMPTY
from ..processors.protocol import Context
from ..settings import as_number
from ..state import Choice, Finished, Move, SearchState, pick
from ..step import Step, best_of
from ..strategy import Strategy, build_strategy
from ..top_k import top_k
from . import phrases
from .candidates import Candidates, Group
from .rules import RULES, Standing, Tally

_PENALTIES = {"power": lambda length, alpha: length**alpha, "gnmt": lambda length, alpha: ((5 + length) / 6) ** alpha}


class Penalties(struct.PyTreeNode):
    length_penalty: Any
    diversity_penalty: Any


class BeamState(struct.PyTreeNode):
    """Each group's tally, and its live beams as results, kept from the step at which it stopped."""

    tally: Tally
    stranded: Finished


class _Outcome(struct.PyTreeNode):
    """What a step makes of each beam. The beams of a group agree in `done`, and in `broken`, which marks a NaN."""

    sums: Float[Array, "batch beams"]
    finished: Finished
    stranded: Finished
    done: Bool[Array, "batch beams"]
    broken: Bool[Array, "batch beams"]
    tally: Tally


@build_strategy.register(BeamSearch)
class Beams(Strategy):
    """Keeps the best sequences at each step. Its running sums include what processors and diversity take off."""

    config: BeamSearch
    reorders = True
    per_input = ("length_penalty", "diversity_penalty")

    def __init__(self, config: BeamSearch) -> None:
        super().__init__(config)
        self.rule = RULES[config.rule](config)
        self.num_rows = config.num_beams
        self.processes_logits = self.rule.processes_logits

    @property
    def group_size(self) -> int:
        return self.num_rows // (self.config.num_beam_groups or 1)

    def numbers(self) -> Penalties:
        return Penalties(as_number(self.config.length_penalty, 1), as_number(self.config.diversity_penalty))

    def init(self, context: Context) -> BeamState:
        batch = len(context.step) // self.num_rows
        counts = jnp.zeros((batch, self.num_rows // self.group_size), jnp.int32)
        zeros = jnp.zeros((batch, self.num_rows), jnp.int32)
        none = jnp.full(zeros.shape, -jnp.inf, jnp.float32)
        stranded = Finished(none, zeros, zeros + EMPTY, Move(zeros, zeros, jnp.zeros_like(none)))
        return BeamState(Tally(counts, counts), stranded)

    def final_scores(
        self, search: SearchState, sums: Float[Array, "batch count"], length: Int[Array, " batch"]
    ) -> Float[Array, "batch count"]:
        form = self.config.length_penalty_form
        penalty = form if callable(form) else _PENALTIES[form]
        length = self.rule.penalized_length(search, jnp.maximum(length, 1))
        divisor = penalty(length.astype(jnp.float32), search.settings.strategy.length_penalty)
        return sums / jnp.broadcast_to(divisor, length.shape).astype(jnp.float32)[:, None]

    def results(self, search: SearchState) -> Finished:
        return self._in_order(search, search.finished)

    def live_results(self, search: SearchState) -> Finished | None:
        return self._in_order(search, search.strategy_state.stranded) if self.config.return_live else None

    def _in_order(self, search: SearchState, ended: Finished) -> Finished:
        """Beams are best first already, unless they are in groups or were dealt out under a constraint."""
        return ended if self.group_size == self.num_rows and search.nodes is None else ended.best_first()

    def choose(self, step: Step, state: BeamState) -> Choice:
        search = step.search
        outcome = self._in_groups(step, state.tally)
        broken = (step.prediction.faulty & search.live).any(axis=1) | outcome.broken.any(axis=1)
        done = broken | outcome.done.all(axis=1)
        group_was_live = search.live.reshape(len(done), -1, self.group_size).any(axis=2)
        stranded = outcome.stranded.where(jnp.repeat(group_was_live, self.group_size, axis=1), state.stranded)
        return Choice(
            sums=jnp.where(outcome.done, -jnp.inf, outcome.sums),
            move=outcome.stranded.last,
            finished=self._finished_or_next_best(step, outcome.finished, stranded, done, broken),
            done=done,
            state=BeamState(outcome.tally, stranded),
        )

    def _finished_or_next_best(
        self,
        step: Step,
        finished: Finished,
        stranded: Finished,
        done: Bool[Array, " batch"],
        broken: Bool[Array, " batch"],
    ) -> Finished:
        """An input that is done with nothing finished gives its live beams. With none, or after a NaN, it fails."""
        nothing = done & (finished.reason == EMPTY).all(axis=1)
        if self.rule.falls_back or step.plan.always_answers:
            finished = stranded.where(nothing[:, None], finished)
        stuck = nothing & (stranded.reason == EMPTY).all(axis=1)
        return failure(step.plan, step.search, broken[:, None]).where((broken | stuck)[:, None], finished)

    def _in_groups(self, step: Step, tally: Tally) -> _Outcome:
        """Each group's step in turn, shunning the tokens that the earlier ones took."""
        batch = len(step.sums)
        vocab_size = step.scores.shape[1]
        stops = None if step.stops is None else step.stops(jnp.arange(vocab_size)[None])
        beams = Group(
            scores=step.scores.reshape(batch, self.num_rows, vocab_size),
            offsets=step.sums - step.offset.reshape(batch, self.num_rows),
            stops=None if stops is None else stops.reshape(batch, self.num_rows, vocab_size),
            nodes=step.search.nodes,
        )
        if self.group_size == self.num_rows:
            return self._step_group(step, beams, 0, step.search.finished, tally)

        def one(taken: Float[Array, "batch vocab"], index: Int[Array, ""]) -> tuple[Array, _Outcome]:
            first = index * self.group_size
            group, finished = _slice((beams, step.search.finished), first, self.group_size)
            group = group.replace(scores=group.scores - step.numbers.diversity_penalty[:, None, None] * taken[:, None])
            outcome = self._step_group(step, group, first, finished, _slice(tally, index, 1))
            taken = taken.at[jnp.arange(batch)[:, None], outcome.stranded.last.token].add(outcome.sums > -jnp.inf)
            return taken, outcome

        groups = jnp.arange(self.num_rows // self.group_size, dtype=jnp.int32)
        _, outcomes = jax.lax.scan(one, jnp.zeros((batch, vocab_size), jnp.float32), groups)
        return jax.tree.map(lambda array: jax.lax.collapse(array.swapaxes(0, 1), 1, 3), outcomes)

    def _candidates(self, step: Step, group: Group) -> tuple[Candidates, Candidates, Bool[Array, " batch"]]:
        """The candidates that the rule lets finish, the group's next beams, and whether a score is NaN."""
        search = step.search
        # Even if each beam's EOS ids all come first, enough are left. Any number of tokens may complete a stop, though.
        per_beam = min(1 + search.settings.eos_token_ids.shape[1], group.scores.shape[2])
        pool = group.best(per_beam * group.size, None if group.stops is None else ~group.stops)
        broken = jnp.isnan(pool.sums).any(axis=1)
        ends = self.rule.may_finish(search, group, pool)
        constraints = step.plan.constraints
        if constraints is not None and constraints.automaton is not None and constraints.has_phrases:
            ends = phrases.with_favourites(constraints.automaton, search, group, ends)
            return ends, phrases.next_beams(constraints.automaton, search, group, pool), broken
        pool = pool.only(~is_eos(search, pool.token))
        return ends, pick(pool, top_k(pool.sums, group.size)[1]), broken

    def _step_group(
        self, step: Step, group: Group, first: Int[Array, ""] | int, finished: Finished, tally: Tally
    ) -> _Outcome:
        """The step of one group, whose beams start at `first`."""
        plan = step.plan
        search = step.search
        ends, going, broken = self._candidates(step, group)

        last_moves = step.prediction.move(ends.parent + first, ends.token)
        real = (ends.sums > -jnp.inf) & ~search.done[:, None]
        reason = ending(plan, search, last_moves, group.stopped(ends), real)
        new = as_finished(plan, search, ends.sums, jnp.where(reason == DEAD_END, EMPTY, reason), last_moves)
        finished = best_of(finished, new)
        counted = (new.reason != EMPTY).astype(jnp.int32)
        tally = Tally(
            tally.finished + counted.sum(axis=1, keepdims=True, dtype=jnp.int32), tally.on_top + counted[:, :1]
        )

        best = going.sums.max(axis=1, keepdims=True)
        standing = Standing(
            search=search,
            worst=finished.score[:, -1],
            hope=lambda length: self.final_scores(search, best, length)[:, 0],
            tally=jax.tree.map(lambda counts: counts[:, 0], tally),
        )
        done = ~(best[:, 0] > -jnp.inf) | (search.step + 1 >= search.limit) | self.rule.is_settled(standing)

        moves = step.prediction.move(going.parent + first, going.token)
        # Stranded beams are read only as they were at their group's last step.
        kept = (going.sums > -jnp.inf) & ((done | broken) & ~search.done)[:, None]
        reason = jnp.where(meets(plan, search, moves, kept), cut_reason(search), DEAD_END)
        return _Outcome(
            sums=going.sums,
            finished=finished,
            stranded=as_finished(plan, search, going.sums, reason, moves),
            done=jnp.repeat(done[:, None], group.size, axis=1),
            broken=jnp.repeat(broken[:, None], group.size, axis=1),
            tally=tally,
        )


def _slice(tree: Any, start: Int[Array, ""], size: int) -> Any:
    return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, size, 1), tree)
