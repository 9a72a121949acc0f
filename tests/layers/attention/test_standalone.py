import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scripted
import tiny
from hypothesis import given
from hypothesis import strategies as st

import decodax
from decodax.decoding import cache as caches

CAUSAL = decodax.Causal()
WINDOW = decodax.SlidingWindow(size=3)
LAYERS = 2
EMBEDDING = jnp.asarray(tiny.normal(32, 16))
POSITIONS = jnp.asarray(tiny.normal(64, 16, seed=1))
PROJECTIONS = jnp.asarray(tiny.normal(LAYERS, 16, 32, seed=2) / 4)
PREFIXES = [[5, 6, 7, 8, 9], [4], [10, 11, 12]]


def create(**options):
    return decodax.AttentionCache.create(**{"max_length": 16, "num_kv_heads": 2, "head_dim": 4} | options)


def stacked(**options):
    return jax.tree.map(lambda leaf: jnp.stack([leaf] * LAYERS), create(**options))


def vectors(*tokens, seed=0):
    """Queries of 4 heads, and keys and values of 2."""
    return np.split(tiny.normal(*tokens, 8, 4, seed=seed), [4, 6], axis=-2)


def by_arithmetic(query, key, value, shown, scale=0.5):
    """One sequence's attention, written out."""
    logits = scale * jnp.einsum("thd,shd->hts", query, jnp.repeat(key, 2, axis=1))
    weights = jax.nn.softmax(jnp.where(shown[None], logits, -jnp.inf))
    return jnp.einsum("hts,shd->thd", weights, jnp.repeat(value, 2, axis=1))


def layer(x, projection, cache, lengths=None, mask=None):
    """A user's layer, for features with any leading axes."""
    query, key, value = jnp.split((x @ projection).reshape(*x.shape[:-1], 8, 4), [4, 6], axis=-2)
    output, cache = decodax.attend(query, key, value, cache, lengths, mask=mask)
    return jnp.tanh(x + output.reshape(x.shape)), cache


def model(ids, positions, cache, lengths=None, mask=None):
    """A list of caches is looped over, and a stack of them is scanned."""
    x = EMBEDDING[ids] + POSITIONS[positions]
    if isinstance(cache, list):
        cache = list(cache)
        for index in range(LAYERS):
            x, cache[index] = layer(x, PROJECTIONS[index], cache[index], lengths, mask)
    else:
        x, cache = jax.lax.scan(lambda x, one: layer(x, *one, lengths, mask), x, (PROJECTIONS, cache))
    return x @ EMBEDDING.T / 2, cache


@functools.partial(jax.jit, static_argnames="mask")
def full_pass(ids, mask=CAUSAL):
    return model(ids, jnp.arange(ids.shape[1])[None], None, mask=mask)[0]


def time_step(cache):
    return cache[0].time_step if isinstance(cache, list) else cache.time_step[0]


def batched_step(ids, cache):
    logits, cache = model(ids, time_step(cache)[:, None], cache)
    return logits[:, 0], cache


def prefilled(cache, prefixes):
    prefix, lengths = decodax.pad_prefixes(prefixes)
    _, cache = jax.jit(model)(prefix, np.arange(prefix.shape[1])[None], cache, lengths - 1)
    return cache, prefix, lengths


def test_a_full_pass_and_its_gradients_match_the_arithmetic_whatever_lies_under_padding():
    real = vectors(5)
    padded = [np.pad(array, ((0, 2), (0, 0), (0, 0)), constant_values=np.nan) for array in real]
    found = jax.jit(jax.value_and_grad(lambda three: (decodax.attend(*three, None, 5, 0.3)[0] ** 2).sum()))(padded)
    expected = jax.value_and_grad(lambda three: (by_arithmetic(*three, np.tri(5, dtype=bool), 0.3) ** 2).sum())(real)
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-5)
    for ours, theirs in zip(found[1], expected[1], strict=True):
        np.testing.assert_allclose(ours, np.pad(theirs, ((0, 2), (0, 0), (0, 0))), atol=1e-5)


@given(
    window=st.sampled_from([3, 16]),
    counts=st.lists(st.lists(st.integers(0, 4), min_size=2, max_size=2), min_size=1, max_size=4),
)
def test_any_way_of_feeding_rows_matches_the_arithmetic(window, counts):
    whole = vectors(2, 16)
    shown = np.tri(16, dtype=bool) & ~np.tri(16, k=-window, dtype=bool)
    expected = np.stack([by_arithmetic(*(array[row] for array in whole), shown) for row in range(2)])
    cache = create(batch_size=2, mask=decodax.SlidingWindow(size=window))
    for lengths in np.array(counts):
        index = (np.arange(2)[:, None], np.asarray(cache.time_step)[:, None] + np.arange(4))
        real = (np.arange(4) < lengths[:, None])[:, :, None, None]
        output, cache = decodax.attend(*(np.where(real, array[index], np.nan) for array in whole), cache, lengths)
        np.testing.assert_allclose(output, real * expected[index], atol=1e-5)
    assert cache.time_step.tolist() == np.sum(counts, axis=0).tolist()


def test_a_16_bit_cache_stores_its_type_and_answers_in_the_querys():
    whole = vectors(6)
    output, cache = decodax.attend(*whole, create(dtype="bfloat16"))
    assert (output.dtype, cache.stored.prompt.keys.dtype) == (jnp.float32, jnp.bfloat16)
    np.testing.assert_allclose(output, by_arithmetic(*whole, np.tri(6, dtype=bool)), atol=0.03)


def beams(num_beams=3, steps=6):
    return decodax.BeamSearch(num_beams=num_beams, num_return_sequences=3, max_new_tokens=steps)


SAMPLES = decodax.Sampling(num_return_sequences=3, max_new_tokens=6)
GREEDY = decodax.Greedy(max_new_tokens=6)


@pytest.mark.parametrize(
    ("config", "mask", "scanned", "prefixes"),
    [
        (beams(steps=44), CAUSAL, False, PREFIXES),
        (beams(), WINDOW, True, PREFIXES),
        (beams(32), CAUSAL, True, PREFIXES),
        (beams(), CAUSAL, False, PREFIXES[:1]),
        (SAMPLES, WINDOW, True, PREFIXES),
        (GREEDY, CAUSAL, False, PREFIXES),
    ],
    ids=["paged beams", "scanned window", "scanned wide beams", "one input", "scanned samples", "greedy"],
)
def test_a_batched_model_searches_with_the_log_probs_of_its_full_pass(config, mask, scanned, prefixes):
    options = {"batch_size": len(prefixes), "mask": mask, "max_length": 64, "prompt_capacity": 4}
    cache, prefix, lengths = prefilled(stacked(**options) if scanned else [create(**options)] * LAYERS, prefixes)
    hyps = jax.device_get(scripted.strategy(config)(batched_step, cache, prefix, lengths=lengths))
    assert (hyps.lengths == config.max_new_tokens).all()
    tiny.assert_rescored(hyps, prefixes, functools.partial(full_pass, mask=mask))


@pytest.mark.parametrize("loop", ["lax", "python"])
def test_a_search_stops_each_row_where_its_cache_is_full(loop):
    cache, prefix, lengths = prefilled([create(batch_size=3, max_length=5)] * LAYERS, PREFIXES)
    hyps = jax.device_get(decodax.beam_search(batched_step, cache, prefix, lengths=lengths, config=beams(), loop=loop))
    assert hyps.lengths[:, 0].tolist() == [1, 5, 3]
    assert hyps.finish_reason[:, 0].tolist() == ["context"] * 3
    tiny.assert_rescored(hyps, PREFIXES, full_pass)


def test_caches_stacked_on_two_axes_have_the_room_of_the_fullest():
    cache = jax.tree.map(lambda *leaves: jnp.stack(leaves), stacked(max_length=4), stacked(max_length=4))
    cache = cache.replace(limit=cache.limit.at[1, 0].set(2))
    assert caches.room(cache, jnp.array([9]), jnp.array([0])).tolist() == [2]
    assert caches.follow(caches.fork(cache, 1, 3, 2), jnp.array([[0, 0, 1]])).table.lineage.shape == (2, 2, 1, 3, 6)
    with pytest.raises(ValueError, match="prefill with lengths - 1"):
        cache.room([9], [1])


def one_token(token, cache):
    """A step for one sequence, with no row axis."""
    return model(token, time_step(cache)[0], cache)


def one_row(token, cache):
    """A step for one sequence, with a row and a length of 1."""
    logits, cache = model(token[None, None], time_step(cache)[:, None], cache)
    return logits[0, 0], cache


def prefill_token_by_token(cache, ids, length):
    def feed(index, cache):
        _, fed = one_token(ids[index], cache)
        return jax.tree.map(lambda new, old: jnp.where(index < length, new, old), fed, cache)

    return jax.lax.fori_loop(0, len(ids), feed, cache)


def prefill_at_once(cache, ids, length):
    return model(ids, jnp.arange(len(ids)), cache, length)[1]


def each_cache(change, cache):
    return jax.tree.map(change, cache, is_leaf=lambda node: isinstance(node, decodax.AttentionCache))


@pytest.mark.parametrize(
    ("step", "prefill", "start", "rows", "scanned", "mask", "inputs"),
    [
        (one_token, prefill_token_by_token, "fork", 3, False, CAUSAL, 3),
        (one_row, prefill_at_once, "fork", 2, True, WINDOW, 3),
        (one_token, prefill_at_once, "fork", 32, False, CAUSAL, 1),
        (one_token, prefill_token_by_token, "split", 3, True, WINDOW, 3),
        (one_row, prefill_at_once, "split", 1, False, CAUSAL, 3),
    ],
)
def test_a_function_for_one_sequence_maps_over_beams_and_inputs(step, prefill, start, rows, scanned, mask, inputs):
    def begin(ids, length):
        # Token by token, padding overflows this cache, and that result is thrown away.
        options = {"mask": mask, "prompt_capacity": 5}
        cache = prefill(stacked(**options) if scanned else [create(**options)] * LAYERS, ids, length)
        return each_cache(lambda one: getattr(one, start)(rows, 5), cache)

    def advance(tokens, parents, cache):
        logits, cache = jax.vmap(step, in_axes=(0, None), out_axes=(0, None))(tokens, cache)
        return logits, each_cache(lambda one: one.follow(parents[None]), cache) if start == "fork" else cache

    random = np.random.default_rng(0)
    advance = jax.jit(jax.vmap(advance))
    cache = jax.jit(jax.vmap(begin))(*decodax.pad_prefixes(PREFIXES[:inputs], width=7))
    histories = [[prefix] * rows for prefix in PREFIXES[:inputs]]
    for _ in range(5):
        tokens = random.integers(0, 32, (inputs, rows))
        parents = random.integers(0, rows, (inputs, rows)) if start == "fork" else np.tile(np.arange(rows), (inputs, 1))
        logits, cache = advance(tokens, parents, cache)
        fed = [[[*histories[row][beam], tokens[row, beam]] for beam in range(rows)] for row in range(inputs)]
        ids, lengths = decodax.pad_prefixes([history for row in fed for history in row], width=10)
        expected = np.asarray(full_pass(ids, mask))[np.arange(len(ids)), lengths - 1]
        np.testing.assert_allclose(logits.reshape(-1, 32), expected, atol=2e-5)
        histories = [[fed[row][parent] for parent in parents[row]] for row in range(inputs)]


def test_mapped_beams_share_one_copy_of_the_prompt():
    cache = create(max_length=977).fork(8, 4)
    step = jax.vmap(decodax.attend, in_axes=(0, 0, 0, None), out_axes=(0, None))
    with decodax.plain_jax():
        program = jax.jit(step).lower(*vectors(8), cache).as_text()
    sizes = [math.prod(map(int, shape.split("x"))) for shape in re.findall(r"tensor<([\dx]+)xf32>", program)]
    # The largest array is the logits of 8 beams and 4 heads. Keys for each beam would be twice as large.
    assert max(sizes) == 8 * 4 * 977


MISUSES = {
    "max_length or prompt_capacity": lambda: (create(max_length=2), (1, 3), None),
    "row 0 would hold 2 tokens": lambda: (create(prompt_capacity=1), (1, 2), None),
    "the search's steps": lambda: (create().split(2, 2), (2, 3), None),
    "width of 3": lambda: (create(), (1, 3), np.array([4])),
    "takes 1 token a step": lambda: (create().fork(2, 2), (2, 1), np.array([0, 0])),
    "takes 2 rows": lambda: (create().fork(2, 2), (1, 1), None),
}


@pytest.mark.parametrize("message", MISUSES)
def test_an_overflow_or_a_misuse_raises_and_under_jit_gives_nan_from_then_on(message):
    cache, tokens, lengths = MISUSES[message]()
    with pytest.raises(ValueError, match=message):
        decodax.attend(*vectors(*tokens), cache, lengths)
    output, cache = jax.jit(decodax.attend)(*vectors(*tokens), cache, lengths)
    assert np.isnan(output).all()
    assert np.isnan(jax.jit(decodax.attend)(*vectors(cache.rows, 1), cache)[0]).all()


def test_under_jit_an_overflow_spoils_only_its_row_and_leaves_it_no_room():
    output, cache = jax.jit(decodax.attend)(*vectors(2, 3), create(batch_size=2, max_length=2), np.array([3, 1]))
    assert np.isnan(output).any(axis=(1, 2, 3)).tolist() == [True, False]
    assert cache.room([5, 5], [3, 1]).tolist() == [0, 1]


def test_a_split_row_that_fell_behind_has_ended():
    _, cache = decodax.attend(*vectors(2, 2), create().split(2, 8), [2, 1])
    assert decodax.attend(*vectors(2, 2), cache, [2, 0])[1].time_step.tolist() == [4]
    with pytest.raises(ValueError, match="row 1 ended at 1 tokens"):
        decodax.attend(*vectors(2, 2), cache)


REFUSALS = {
    "looks ahead": lambda: create(mask=decodax.Bidirectional()),
    "max_length must be an integer": lambda: create(max_length=0),
    "must not exceed max_length": lambda: create(prompt_capacity=17),
    "stored as floats": lambda: create(dtype="int8"),
    "already forked": lambda: create().fork(2, 2).split(2, 2),
    "call fork": lambda: create().split(2, 2).follow([[0, 0]]),
    "has the parent 2": lambda: create().fork(2, 2).follow([[0, 2]]),
    "parents must be integers": lambda: create().fork(2, 2).follow([0, 1]),
    "was created for Causal": lambda: decodax.attend(*vectors(1), create(), mask=WINDOW),
    "scan over them": lambda: decodax.attend(*vectors(1), stacked()),
    "has 1 KV heads": lambda: decodax.attend(*vectors(1), create(num_kv_heads=1)),
    "takes 2 rows": lambda: decodax.attend(*vectors(2), create(batch_size=2)),
    "must be a multiple": lambda: decodax.attend(tiny.normal(1, 3, 4), *vectors(1)[1:], None),
    "differ only in the query's heads": lambda: decodax.attend(vectors(2)[0], *vectors(1)[1:], None),
    "one number": lambda: decodax.attend(*vectors(1), None, scale=np.ones(4)),
    "mapped over 3": lambda: jax.vmap(decodax.attend, (0, 0, 0, None))(*vectors(3), create().fork(2, 2)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_work_is_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()
