"""BART."""

from typing import Any

from ..configs import presets
from .family import Family, Fields, in_both_stacks


def _read_rest(fields: Fields) -> dict[str, Any]:
    scale = fields.get("d_model", 1024) ** 0.5 if fields.get("scale_embedding") else 1.0
    return dict.fromkeys(in_both_stacks("embedding_scale"), scale)


def stack_tensors(stack: str) -> dict[str, str | tuple[str, ...]]:
    """The tensors of the encoder's or the decoder's positions and blocks, in BART and the families that follow it."""
    ours = f"{stack}.blocks.{{}}"
    theirs = f"model.{stack}.layers.{{}}"
    return {
        f"{stack}.positions": f"model.{stack}.embed_positions.weight",
        f"{ours}.attention.qkv": tuple(f"{theirs}.self_attn.{part}_proj" for part in "qkv"),
        f"{ours}.attention.output": f"{theirs}.self_attn.out_proj",
        f"{ours}.attention_norm": f"{theirs}.self_attn_layer_norm",
        f"{ours}.cross_attention.query": f"{theirs}.encoder_attn.q_proj",
        f"{ours}.cross_attention.key_value": tuple(f"{theirs}.encoder_attn.{part}_proj" for part in "kv"),
        f"{ours}.cross_attention.output": f"{theirs}.encoder_attn.out_proj",
        f"{ours}.cross_attention_norm": f"{theirs}.encoder_attn_layer_norm",
        f"{ours}.feed_forward.up": f"{theirs}.fc1",
        f"{ours}.feed_forward.down": f"{theirs}.fc2",
        f"{ours}.feed_forward_norm": f"{theirs}.final_layer_norm",
    }


_SIZES = {"layers": "num_layers", "attention_heads": "num_heads", "ffn_dim": "block.feed_forward.hidden_dim"}
# The plain fields of config.json that those families share.
SHARED_FIELDS = {
    **{f"{stack}_{name}": (f"{stack}.{_SIZES[name]}",) for stack in ("encoder", "decoder") for name in _SIZES},
    "d_model": in_both_stacks("dim"),
    "activation_function": in_both_stacks("block.feed_forward.activation"),
    "dropout": in_both_stacks("block.dropout", "embedding_dropout"),
    "attention_dropout": (*in_both_stacks("block.attention.dropout"), "decoder.block.cross_attention.dropout"),
    "activation_dropout": in_both_stacks("block.feed_forward.dropout"),
    "decoder_start_token_id": ("decoder_start_token_id",),
}

BART = Family(
    model_type="bart",
    architecture="BartForConditionalGeneration",
    preset=presets.BART,
    fields={
        **SHARED_FIELDS,
        "vocab_size": in_both_stacks("vocab_size"),
        "max_position_embeddings": in_both_stacks("max_positions"),
    },
    read_rest=_read_rest,
    write_rest=lambda config: {"scale_embedding": config.decoder.embedding_scale != 1},
    # In BART, untying the head also unties the encoder's and the decoder's tables.
    fixed={"tie_word_embeddings": True},
    tensors={
        "decoder.embedding": "model.shared.weight",
        "decoder.head": "lm_head.weight",
        "decoder.logit_bias": "final_logits_bias",
        "encoder.embedding_norm": "model.encoder.layernorm_embedding",
        "decoder.embedding_norm": "model.decoder.layernorm_embedding",
        **stack_tensors("encoder"),
        **stack_tensors("decoder"),
    },
    base="model.",
    embedding_copies=("model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight"),
    unused=r"model\.(en|de)coder\.version",
    token_ids={"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2},
)
