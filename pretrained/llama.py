"""Llama, and the families that share its names: Mistral, Qwen2 and Qwen3."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ..configs import presets
from ..configs.masks import Causal, SlidingWindow
from ..configs.positions import LinearScaling, Llama3Scaling, RotaryPositions
from .family import Family, Fields

_SCALINGS: dict[str, Any] = {"linear": LinearScaling, "llama3": Llama3Scaling}


def _read_rope(fields: Fields) -> dict[str, Any]:
    # transformers 4 kept the base outside this dictionary, and transformers 5 inside.
    inner = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if not isinstance(inner, dict) or any(isinstance(value, dict) for value in inner.values()):
        raise ValueError(f"config.json's rope settings must be one flat object, got {inner!r:.80}")
    rope = {**fields, **inner}
    rope.setdefault("original_max_position_embeddings", fields.get("max_position_embeddings"))
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ("default", *_SCALINGS):
        raise ValueError(f"the rope type {kind!r} is not supported; decodax has default, {', '.join(_SCALINGS)}")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise ValueError("config.json sets partial_rotary_factor, which decodax does not implement")
    scaling = None
    if kind in _SCALINGS:
        scaling_class = _SCALINGS[kind]
        scaling = scaling_class(**{name: rope.get(name) for name in scaling_class.field_names()})
    return {"positions": RotaryPositions(base=rope.get("rope_theta", 10_000.0), scaling=scaling)}


def _write_rope(config: Any) -> dict[str, Any]:
    fields = {"rope_theta": config.positions.base}
    for kind, scaling in _SCALINGS.items():
        if isinstance(config.positions.scaling, scaling):
            fields["rope_scaling"] = {"rope_type": kind, **dataclasses.asdict(config.positions.scaling)}
    return fields


def _read_window(fields: Fields) -> dict[str, Any]:
    if fields.get("layer_types"):  # Ministral.
        return {"block.attention.mask": None} | _read_layer_windows({**fields, "use_sliding_window": True})
    size = fields.get("sliding_window", 4096)
    return {"block.attention.mask": None if size is None else SlidingWindow(size=size)}


def _write_window(config: Any) -> dict[str, Any]:
    return {"sliding_window": getattr(config.block.attention.mask, "size", None)}


def _read_layer_windows(fields: Fields) -> dict[str, Any]:
    size = fields.get("sliding_window", 4096)
    if not fields.get("use_sliding_window") or size is None:
        return {}
    if fields.get("layer_types"):
        sliding = [kind == "sliding_attention" for kind in fields["layer_types"]]
    else:
        first_sliding = fields.get("max_window_layers", 28)
        sliding = [layer >= first_sliding for layer in range(fields.get("num_hidden_layers", 32))]
    if not any(sliding):
        return {"layer_masks": []}
    return {"layer_masks": [SlidingWindow(size=size) if slides else Causal() for slides in sliding]}


def _write_layer_windows(config: Any) -> dict[str, Any]:
    sizes = [getattr(mask, "size", 0) for mask in config.layer_masks]
    if not any(sizes):
        return {}
    kinds = ["sliding_attention" if size else "full_attention" for size in sizes]
    return {"use_sliding_window": True, "sliding_window": max(sizes), "layer_types": kinds}


_FIELDS = {
    "vocab_size": ("vocab_size",),
    "hidden_size": ("dim",),
    "num_hidden_layers": ("num_layers",),
    "num_attention_heads": ("num_heads",),
    "num_key_value_heads": ("block.attention.num_kv_heads",),
    "head_dim": ("block.attention.head_dim",),
    "intermediate_size": ("block.feed_forward.hidden_dim",),
    "hidden_act": ("block.feed_forward.activation",),
    "max_position_embeddings": ("max_positions",),
    "rms_norm_eps": ("block.norm.epsilon", "final_norm.epsilon"),
    "attention_dropout": ("block.attention.dropout",),
    "tie_word_embeddings": ("tie_embeddings",),
}
_ATTENTION_BIAS = {"attention_bias": ("block.attention.qkv_bias", "block.attention.output_bias")}

LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    preset=presets.LLAMA,
    fields=_FIELDS | _ATTENTION_BIAS | {"mlp_bias": ("block.feed_forward.bias",)},
    read_rest=_read_rope,
    write_rest=_write_rope,
    tensors={
        "embedding": "model.embed_tokens.weight",
        "blocks.{}.attention_norm": "model.layers.{}.input_layernorm",
        "blocks.{}.attention.qkv": tuple(f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
        "blocks.{}.attention.query_norm": "model.layers.{}.self_attn.q_norm",
        "blocks.{}.attention.key_norm": "model.layers.{}.self_attn.k_norm",
        "blocks.{}.attention.output": "model.layers.{}.self_attn.o_proj",
        "blocks.{}.feed_forward_norm": "model.layers.{}.post_attention_layernorm",
        "blocks.{}.feed_forward.gate_up": ("model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"),
        "blocks.{}.feed_forward.down": "model.layers.{}.mlp.down_proj",
        "final_norm": "model.norm",
        "head": "lm_head.weight",
    },
    base="model.",
    unused=r".*\.rotary_emb\.inv_freq",
    token_ids={"bos_token_id": 1, "eos_token_id": 2},
)


def _like_llama(name: str, read: Callable[..., Any], write: Callable[..., Any], **changes: Any) -> Family:
    """A family with Llama's tensors and rope, whose windows `read` and `write` translate."""
    return dataclasses.replace(
        LLAMA,
        model_type=name.lower(),
        architecture=f"{name}ForCausalLM",
        read_rest=lambda fields: _read_rope(fields) | read(fields),
        write_rest=lambda config: _write_rope(config) | write(config),
        **changes,
    )


MISTRAL = _like_llama("Mistral", _read_window, _write_window, preset=presets.MISTRAL, fields=_FIELDS)
QWEN2 = _like_llama(
    "Qwen2", _read_layer_windows, _write_layer_windows, preset=presets.QWEN2, fields=_FIELDS, token_ids={}
)
QWEN3 = _like_llama(
    "Qwen3",
    _read_layer_windows,
    _write_layer_windows,
    preset=presets.QWEN3,
    fields=_FIELDS | _ATTENTION_BIAS | {"rms_norm_eps": (*_FIELDS["rms_norm_eps"], "block.attention.qk_norm.epsilon")},
    token_ids={},
)
