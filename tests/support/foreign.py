"""Models written without our layers, each with its own full pass and a `StepModel`."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import tiny

import decodax

VOCAB = 32
DIM = 16


class Foreign(NamedTuple):
    model: decodax.StepModel
    # (params, source or None, token_ids) -> logits
    full_pass: Any


class Translator(nn.Module):
    """Its decoder's self-attention keeps Linen's own cache, whose index is one scalar."""

    def setup(self):
        self.embed = nn.Embed(VOCAB, DIM)
        self.positions = nn.Embed(48, DIM)
        self.encoder = nn.MultiHeadDotProductAttention(2)
        self.own = nn.MultiHeadDotProductAttention(2, decode=self.is_mutable_collection("cache"))
        self.cross = nn.MultiHeadDotProductAttention(2)
        self.head = nn.Dense(VOCAB)

    def encode(self, source, length):
        x = 4 * self.embed(source) + self.positions(jnp.arange(len(source)))
        real = (jnp.arange(len(source)) < length)[None, None]
        return x + self.encoder(x, mask=real), real

    def decode(self, encoded, tokens, start=0):
        x = 4 * self.embed(tokens) + self.positions(start + jnp.arange(len(tokens)))
        x += self.own(x, mask=None if self.own.decode else nn.make_causal_mask(tokens))
        return self.head(x + self.cross(x, encoded[0], mask=encoded[1]))

    def __call__(self, source, tokens):
        return self.decode(self.encode(source, len(source)), tokens)


@functools.cache
def linen():
    module = Translator()
    params = jax.jit(module.init)(jax.random.key(0), jnp.zeros(3, int), jnp.zeros(3, int))["params"]

    def encode(params, source, length):
        return module.apply({"params": params}, source, length, method="encode")

    def init(params, encoded, max_length):
        return module.apply({"params": params}, encoded, jnp.zeros(max_length, int), method="decode", mutable="cache")[
            1
        ]

    def step(params, encoded, token, cache):
        start = cache["cache"]["own"]["cache_index"]
        logits, cache = module.apply(
            {"params": params, **cache}, encoded, token[None], start, method="decode", mutable="cache"
        )
        return logits[0], cache

    model = decodax.StepModel(params=params, encode=encode, init=init, step=step, vocab_size=VOCAB, max_positions=48)
    return Foreign(model, jax.jit(lambda params, source, tokens: module.apply({"params": params}, source, tokens)))


def _scanned_pass(params, tokens, cache):
    """Feeds tokens after those in a cache, whose keys and values are [layers, positions, dim]."""
    visible = jnp.arange(cache["keys"].shape[1])[None] <= cache["index"] + jnp.arange(len(tokens))[:, None]

    def layer(x, stacked):
        weight, keys, values = stacked
        query, key, value = jnp.split(x @ weight, 3, axis=1)
        keys = jax.lax.dynamic_update_slice_in_dim(keys, key, cache["index"], 0)
        values = jax.lax.dynamic_update_slice_in_dim(values, value, cache["index"], 0)
        return x + jax.nn.softmax(query @ keys.T, where=visible) @ values, (keys, values)

    x, (keys, values) = jax.lax.scan(layer, params["table"][tokens], (params["layers"], cache["keys"], cache["values"]))
    return x @ params["head"], {"keys": keys, "values": values, "index": cache["index"] + len(tokens)}


@functools.cache
def scanned():
    params = {"table": tiny.normal(VOCAB, DIM), "layers": tiny.normal(2, DIM, 3 * DIM) / 6}
    params["head"] = tiny.normal(DIM, VOCAB, seed=1) / 4

    def init(params, encoded, max_length):
        return {"keys": jnp.zeros((2, max_length, DIM)), "values": jnp.zeros((2, max_length, DIM)), "index": 0}

    def step(params, encoded, token, cache):
        logits, cache = _scanned_pass(params, token[None], cache)
        return logits[0], cache

    def prefill(params, encoded, tokens, length, cache):
        return _scanned_pass(params, tokens, cache)[1] | {"index": length}

    model = decodax.StepModel(params=params, init=init, step=step, prefill=prefill, vocab_size=VOCAB)
    return Foreign(model, jax.jit(lambda params, _, ids: _scanned_pass(params, ids, init(None, None, len(ids)))[0]))


class Recurrent(eqx.Module):
    embed: eqx.nn.Embedding
    cell: eqx.nn.GRUCell
    # It holds its activation function as a leaf.
    head: eqx.nn.MLP

    @eqx.filter_jit
    def __call__(self, tokens):
        def one(hidden, token):
            hidden = self.cell(self.embed(token), hidden)
            return hidden, 9 * self.head(hidden)

        return jax.lax.scan(one, jnp.zeros(DIM), tokens)[1]


@functools.cache
def recurrent():
    keys = jax.random.split(jax.random.key(0), 3)
    embed = eqx.nn.Embedding(VOCAB, DIM, key=keys[0])
    net = Recurrent(embed, eqx.nn.GRUCell(DIM, DIM, key=keys[1]), eqx.nn.MLP(DIM, VOCAB, DIM, 1, key=keys[2]))

    def step(net, encoded, token, hidden):
        hidden = net.cell(net.embed(token), hidden)
        return 9 * net.head(hidden), hidden

    model = decodax.StepModel(params=net, init=lambda *_: jnp.zeros(DIM), step=step, vocab_size=VOCAB)
    return Foreign(model, lambda net, _, tokens: net(tokens))


def _attending_pass(params, tokens, caches):
    def layer(x, stacked):
        weight, cache = stacked
        query, key, value = jnp.split((x @ weight).reshape(1, len(x), 6, DIM // 2), 3, axis=2)
        output, cache = decodax.attend(query, key, value, cache)
        return x + output.reshape(x.shape), cache

    x, caches = jax.lax.scan(layer, params["table"][tokens], (params["layers"], caches))
    return x @ params["head"], caches


@functools.cache
def attending():
    """Scanned layers on the write-once cache."""

    def init(params, encoded, max_length):
        cache = decodax.AttentionCache.create(max_length=max_length, num_kv_heads=2, head_dim=DIM // 2)
        return jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), cache)

    def step(params, encoded, token, caches):
        logits, caches = _attending_pass(params, token[None], caches)
        return logits[0], caches

    model = decodax.StepModel(params=scanned().model.params, init=init, step=step, vocab_size=VOCAB)
    return Foreign(model, jax.jit(lambda params, _, ids: _attending_pass(params, ids, None)[0]))


def log_probs(foreign, item, tokens):
    """The full pass's log-probs [steps, vocab] before each generated token, after an input."""
    source, prefix = (jnp.array(item), [0]) if foreign.model.encode else (None, item)
    ids = jnp.array([*prefix, *tokens, *[0] * (48 - len(prefix) - len(tokens))])
    with jax.numpy_rank_promotion("allow"):
        logits = foreign.full_pass(foreign.model.params, source, ids)
    return jax.device_get(jax.nn.log_softmax(logits))[len(prefix) - 1 :][: len(tokens)]
