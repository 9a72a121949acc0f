"""Models that are tables, and searches over them in plain Python."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

import decodax

EOS, A, B = 1, 2, 3


def table_of(steps, vocab_size, rule):
    """Log-probs [step, last token, next token], from `rule(step, last) -> {token: probability}`."""
    table = np.full((steps, vocab_size, vocab_size), -np.inf, np.float32)
    for step, last in itertools.product(range(steps), range(vocab_size)):
        for token, probability in rule(step, last).items():
            table[step, last, token] = math.log(probability)
    return table


def random_table(seed, steps, vocab_size):
    logits = np.random.default_rng(seed).normal(size=(steps, vocab_size, vocab_size)) * 1.5
    return (logits - np.log(np.exp(logits).sum(-1, keepdims=True))).astype(np.float32)


def strategy(config, key=None, **options):
    """The search function for a config, or for a row of them."""
    first = config[0] if isinstance(config, tuple) else config
    if isinstance(first, decodax.Sampling):
        return functools.partial(
            decodax.sample, config=config, key=jax.random.key(0) if key is None else key, **options
        )
    runs = {decodax.BeamSearch: decodax.beam_search, decodax.Greedy: decodax.greedy_search}
    run = runs.get(type(first)) or functools.partial(decodax.search, key=key)
    return functools.partial(run, config=config, **options)


def _search(tables, prefix, lengths, config, key, tokenizer, loop="lax"):
    def tokens_to_scores(token_ids, cache):
        return tables[cache["row"], cache["step"], token_ids[:, 0]], cache | {"step": cache["step"] + 1}

    cache = {"row": jnp.arange(len(prefix)), "step": jnp.int32(0)}
    return strategy(config, key, tokenizer=tokenizer, loop=loop)(tokens_to_scores, cache, prefix, lengths=lengths)


_compiled = jax.jit(_search, static_argnames=("config", "tokenizer"))


def search(table, config, prefixes=([0],), loop="lax", key=None, tokenizer=None):
    """`table` serves every row, or has a leading axis for them."""
    tables = jnp.asarray(np.broadcast_to(table, (len(prefixes), *table.shape[-3:])))
    arguments = tables, *decodax.pad_prefixes(prefixes), config, key, tokenizer
    return jax.device_get(_compiled(*arguments) if loop == "lax" else _search(*arguments, loop))


class Table(struct.PyTreeNode):
    log_probs: jax.Array

    def extend_step(self, step, token_ids):
        return step + 1, self.log_probs[step, token_ids]


def searched(table, config, **options):
    """With the table as an argument, constraints of like sizes share a program."""
    step = decodax.make_tokens_to_scores(Table(jax.device_put(table)))
    return jax.device_get(decodax.search(step, np.int32(0), [[0]], config=config, **options))


def sequences(hyps, row=0):
    return [tokens[:length].tolist() for tokens, length in zip(hyps.tokens[row], hyps.lengths[row], strict=True)]


def brute_force(table, eos, alpha):
    """Every possible sequence after the prefix [0], as (score, tokens), best first."""
    found = []
    for length in range(1, len(table) + 1):
        for tokens in itertools.product(range(table.shape[-1]), repeat=length):
            if not set(tokens[:-1]) & set(eos) and (tokens[-1] in eos or length == len(table)):
                total = sum(
                    table[step, last, token] for step, (last, token) in enumerate(itertools.pairwise((0, *tokens)))
                )
                found.append((total / length**alpha, list(tokens)))
    return sorted(found, reverse=True)


def beam_by_lists(next_log_probs, num_beams, steps, eos, alpha, early_stopping):
    """transformers' rule with no cache: `next_log_probs` sees each beam's whole sequence."""
    live, finished = [(0.0, [])], []
    for length in range(1, steps + 1):
        options = [(total + p, [*tokens, t]) for total, tokens in live for t, p in enumerate(next_log_probs(tokens))]
        options = [option for option in sorted(options, reverse=True) if option[0] > -math.inf]
        ended = [option for option in options[:num_beams] if option[1][-1] in eos or length == steps]
        finished = sorted(finished + [(total / length**alpha, tokens) for total, tokens in ended], reverse=True)[
            :num_beams
        ]
        live = [option for option in options if option[1][-1] not in eos][:num_beams]
        horizon = steps if early_stopping == "never" and alpha > 0 else length
        if not live or (
            len(finished) == num_beams and (early_stopping is True or live[0][0] / horizon**alpha <= finished[-1][0])
        ):
            break
    return finished


def assert_found(hyps, expected, row=0):
    assert sequences(hyps, row)[: len(expected)] == [tokens for _, tokens in expected]
    np.testing.assert_allclose(
        hyps.scores[row, : len(expected)], [score for score, _ in expected], rtol=1e-5, atol=1e-5
    )
