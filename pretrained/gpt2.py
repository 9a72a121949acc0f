"""GPT-2."""

from ..configs import presets
from .family import Family

GPT2 = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    preset=presets.GPT2,
    fields={
        "vocab_size": ("vocab_size",),
        "n_embd": ("dim",),
        "n_layer": ("num_layers",),
        "n_head": ("num_heads",),
        "n_inner": ("block.feed_forward.hidden_dim",),
        "n_positions": ("max_positions",),
        "activation_function": ("block.feed_forward.activation",),
        "layer_norm_epsilon": ("block.norm.epsilon", "final_norm.epsilon"),
        "attn_pdrop": ("block.attention.dropout",),
        "resid_pdrop": ("block.dropout",),
        "embd_pdrop": ("embedding_dropout",),
        "tie_word_embeddings": ("tie_embeddings",),
    },
    read_rest=lambda fields: {"block.attention.scale": None if fields.get("scale_attn_weights", True) else 1.0},
    write_rest=lambda config: {"scale_attn_weights": config.block.attention.scale is None},
    fixed={"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    tensors={
        "embedding": "transformer.wte.weight",
        "positions": "transformer.wpe.weight",
        "blocks.{}.attention_norm": "transformer.h.{}.ln_1",
        "blocks.{}.attention.qkv": "transformer.h.{}.attn.c_attn",
        "blocks.{}.attention.output": "transformer.h.{}.attn.c_proj",
        "blocks.{}.feed_forward_norm": "transformer.h.{}.ln_2",
        "blocks.{}.feed_forward.up": "transformer.h.{}.mlp.c_fc",
        "blocks.{}.feed_forward.down": "transformer.h.{}.mlp.c_proj",
        "final_norm": "transformer.ln_f",
        "head": "lm_head.weight",
    },
    base="transformer.",
    unused=r"transformer\.h\.\d+\.attn\.(masked_)?bias",
    transposed=True,
    token_ids={"bos_token_id": 50256, "eos_token_id": 50256},
)
