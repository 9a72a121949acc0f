"""The layers again, for one unpadded row, in plain float64 NumPy and loops."""

import math

import numpy as np

import decodax


def value(parameter):
    return np.asarray(parameter[...], np.float64)


def linear(layer, x):
    return x @ value(layer.weight).T + (0 if layer.bias is None else value(layer.bias))


def norm(layer, config, x):
    if config.kind == "layer":
        x = x - x.mean(-1, keepdims=True)
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + config.epsilon) * value(layer.scale)
    return x + value(layer.bias) if config.kind == "layer" else x


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
}


def feed_forward(layer, x):
    activation = ACTIVATIONS[layer.config.activation]
    if not layer.config.gated:
        return linear(layer.down, activation(linear(layer.up, x)))
    gate, up = np.split(linear(layer.gate_up, x), 2, -1)
    return linear(layer.down, activation(gate) * up)


def rotate(x, positions, base):
    half = x.shape[-1] // 2
    turned = (x[:, :half] + 1j * x[:, half:]) * np.exp(1j * np.outer(positions, base ** (-np.arange(half) / half)))
    return np.concatenate([turned.real, turned.imag], -1)


def bucket(offset, config, bidirectional):
    count = config.num_buckets // 2 if bidirectional else config.num_buckets
    distance, exact = abs(offset) if bidirectional else max(-offset, 0), count // 2
    if distance >= exact:
        steps = math.log2(distance / exact) / math.log2(config.max_distance / exact) * (count - exact)
        distance = min(count - 1, exact + int(steps))
    return distance + (count if bidirectional and offset > 0 else 0)


def softmax_attention(logits, shown, values):
    weights = np.where(shown, np.exp(logits - logits.max(-1, keepdims=True)), 0)
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ values


def attention(layer, x, shown, *, source=None, bias=None, rotary=None):
    config, size, heads = layer.config, layer.head_dim, []
    for kv_head in range(layer.kv_heads):
        if source is None:
            *queries, key, val = (
                linear(layer.qkv, x).reshape(len(x), layer.kv_heads, -1, size)[:, kv_head].swapaxes(0, 1)
            )
        else:
            queries = linear(layer.query, x).reshape(len(x), layer.kv_heads, -1, size)[:, kv_head].swapaxes(0, 1)
            key, val = linear(layer.key_value, source).reshape(-1, layer.kv_heads, 2, size)[:, kv_head].swapaxes(0, 1)
        if config.qk_norm:
            key = norm(layer.key_norm, config.qk_norm, key)
            queries = [norm(layer.query_norm, config.qk_norm, query) for query in queries]
        if rotary:
            key, *queries = (rotate(part, np.arange(len(x)), rotary.base) for part in (key, *queries))
        for query in queries:
            logits = query @ key.T * (config.scale or size**-0.5)
            heads.append(softmax_attention(logits + (0 if bias is None else bias[len(heads) % len(bias)]), shown, val))
    return linear(layer.output, np.concatenate(heads, -1))


def block(module, x, shown, *, source=None, source_bias=None, **positions):
    layers = {
        "attention": lambda x: attention(module.attention, x, shown, **positions),
        "cross_attention": lambda x: attention(module.cross_attention, x, True, source=source, bias=source_bias),
        "feed_forward": lambda x: feed_forward(module.feed_forward, x),
    }
    for name, layer in layers.items():
        if getattr(module.config, name) is not None:
            own = getattr(module, f"{name}_norm"), module.config.norm
            x = x + layer(norm(*own, x)) if module.config.norm_place == "pre" else norm(*own, x + layer(x))
    return x


def stack(module, ids, *, embedding=None, **options):
    config, count = module.config, len(ids)
    causal, positions = isinstance(config, decodax.DecoderConfig), config.positions
    x = value(module.embedding if embedding is None else embedding)[ids] * config.embedding_scale
    if isinstance(positions, decodax.LearnedPositions):
        x = x + value(module.positions)[positions.offset :][:count]
    elif isinstance(positions, decodax.RelativePositions):
        buckets = [[bucket(key - query, positions, not causal) for key in range(count)] for query in range(count)]
        options["bias"] = value(module.positions)[np.array(buckets)].transpose(2, 0, 1)
    else:
        options["rotary"] = positions
    x = norm(module.embedding_norm, config.embedding_norm, x) if config.embedding_norm else x
    for one in module.blocks:
        x = block(one, x, np.tri(count, dtype=bool) if causal else True, **options)
    return norm(module.final_norm, config.final_norm, x) if config.final_norm else x


def decoder(module, ids, **options):
    head = value(module.embedding if module.config.tie_embeddings else module.head)
    logits = stack(module, ids, **options) * module.config.output_scale @ head.T
    return logits + value(module.logit_bias) if module.config.logit_bias else logits
