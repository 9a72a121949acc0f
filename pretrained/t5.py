"""T5, T5 v1.1 and Flan-T5."""

from typing import Any

from ..configs import presets
from ..configs.models import EncoderDecoderConfig
from .family import Family, Fields, in_both_stacks, read_activation, write_activation


def _read_rest(fields: Fields) -> dict[str, Any]:
    kind = fields.get("feed_forward_proj", "relu")
    activation = fields.get("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
    # In T5 the tying flag has a second meaning, which transformers 5 stores in a field of its own.
    scaled = fields.get("scale_decoder_outputs", fields.get("tie_word_embeddings") is not False)
    return {
        **dict.fromkeys(in_both_stacks("block.feed_forward.activation"), read_activation(activation)),
        **dict.fromkeys(in_both_stacks("block.feed_forward.gated"), kind.startswith("gated-")),
        "decoder.num_layers": fields.get("num_decoder_layers") or fields.get("num_layers", 6),
        "decoder.output_scale": fields.get("d_model", 512) ** -0.5 if scaled else 1.0,
    }


def _write_rest(config: EncoderDecoderConfig) -> dict[str, Any]:
    feed_forward: Any = config.decoder.block.feed_forward
    activation = write_activation(feed_forward.activation)
    return {
        "feed_forward_proj": f"gated-{activation}" if feed_forward.gated else activation,
        "dense_act_fn": activation,
        "num_decoder_layers": config.decoder.num_layers,
        "scale_decoder_outputs": config.decoder.output_scale != 1,
    }


def _stack(stack: str, *sublayers: str) -> dict[str, str | tuple[str, ...]]:
    """The tensors of the encoder or the decoder, whose blocks number their sublayers in this order."""
    ours = f"{stack}.blocks.{{}}"
    theirs = f"{stack}.block.{{}}.layer"
    attention = f"{theirs}.0.SelfAttention"
    dense = f"{theirs}.{len(sublayers) - 1}.DenseReluDense"
    return {
        f"{stack}.positions": f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
        f"{stack}.final_norm": f"{stack}.final_layer_norm",
        **{f"{ours}.{name}_norm": f"{theirs}.{index}.layer_norm" for index, name in enumerate(sublayers)},
        f"{ours}.attention.qkv": (f"{attention}.q", f"{attention}.k", f"{attention}.v"),
        f"{ours}.attention.output": f"{attention}.o",
        f"{ours}.feed_forward.up": f"{dense}.wi",
        f"{ours}.feed_forward.gate_up": (f"{dense}.wi_0", f"{dense}.wi_1"),
        f"{ours}.feed_forward.down": f"{dense}.wo",
    }


_CROSS = "decoder.block.{}.layer.1.EncDecAttention"

T5 = Family(
    model_type="t5",
    architecture="T5ForConditionalGeneration",
    preset=presets.T5,
    fields={
        "vocab_size": in_both_stacks("vocab_size"),
        "d_model": in_both_stacks("dim"),
        "d_kv": (*in_both_stacks("block.attention.head_dim"), "decoder.block.cross_attention.head_dim"),
        "d_ff": in_both_stacks("block.feed_forward.hidden_dim"),
        "num_layers": ("encoder.num_layers",),
        "num_heads": in_both_stacks("num_heads"),
        "relative_attention_num_buckets": in_both_stacks("positions.num_buckets"),
        "relative_attention_max_distance": in_both_stacks("positions.max_distance"),
        "layer_norm_epsilon": in_both_stacks("block.norm.epsilon", "final_norm.epsilon"),
        "dropout_rate": (
            *in_both_stacks("block.dropout", "block.attention.dropout", "block.feed_forward.dropout"),
            *in_both_stacks("embedding_dropout", "output_dropout"),
            "decoder.block.cross_attention.dropout",
        ),
        "tie_word_embeddings": ("decoder.tie_embeddings",),
        "decoder_start_token_id": ("decoder_start_token_id",),
    },
    read_rest=_read_rest,
    write_rest=_write_rest,
    tensors={
        "decoder.embedding": "shared.weight",
        "decoder.head": "lm_head.weight",
        **_stack("encoder", "attention", "feed_forward"),
        **_stack("decoder", "attention", "cross_attention", "feed_forward"),
        "decoder.blocks.{}.cross_attention.query": f"{_CROSS}.q",
        "decoder.blocks.{}.cross_attention.key_value": (f"{_CROSS}.k", f"{_CROSS}.v"),
        "decoder.blocks.{}.cross_attention.output": f"{_CROSS}.o",
    },
    embedding_copies=("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
    unused=r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",
    token_ids={"eos_token_id": 1, "pad_token_id": 0},
)
