"""Each known family as a config, at transformers' default size. Override the sizes to make your own."""

from .layers import AttentionConfig, BlockConfig, FeedForwardConfig, NormConfig
from .masks import SlidingWindow
from .models import AudioEncoderConfig, DecoderConfig, EncoderConfig, EncoderDecoderConfig
from .positions import LearnedPositions, RelativePositions

_LAYER_NORM = NormConfig(kind="layer", epsilon=1e-5)
_BIASED = AttentionConfig(qkv_bias=True, output_bias=True)


def _encoder_decoder(encoder: EncoderConfig, start: int, **decoder_fields: object) -> EncoderDecoderConfig:
    """A model whose decoder has the encoder's fields, and cross-attends as the encoder attends."""
    decoder = DecoderConfig(**{name: getattr(encoder, name) for name in encoder.field_names()})
    decoder = decoder.override({"block.cross_attention": encoder.block.attention, **decoder_fields})
    return EncoderDecoderConfig(encoder=encoder, decoder=decoder, decoder_start_token_id=start)


T5 = _encoder_decoder(
    EncoderConfig(
        vocab_size=32128,
        dim=512,
        num_layers=6,
        num_heads=8,
        block=BlockConfig(
            attention=AttentionConfig(head_dim=64, scale=1.0, dropout=0.1),
            feed_forward=FeedForwardConfig(hidden_dim=2048, activation="relu", dropout=0.1),
            dropout=0.1,
        ),
        positions=RelativePositions(),
        embedding_dropout=0.1,
        output_dropout=0.1,
    ),
    start=0,
    output_scale=512**-0.5,
)

BART = _encoder_decoder(
    EncoderConfig(
        vocab_size=50265,
        dim=1024,
        num_layers=12,
        num_heads=16,
        block=BlockConfig(
            attention=_BIASED,
            feed_forward=FeedForwardConfig(hidden_dim=4096, bias=True),
            norm=_LAYER_NORM,
            norm_place="post",
            dropout=0.1,
        ),
        positions=LearnedPositions(offset=2),
        max_positions=1024,
        embedding_norm=_LAYER_NORM,
        embedding_dropout=0.1,
        final_norm=None,
    ),
    start=2,
    logit_bias=True,
)

_WHISPER_BLOCK = BlockConfig(
    attention=_BIASED, feed_forward=FeedForwardConfig(hidden_dim=1536, bias=True), norm=_LAYER_NORM
)

WHISPER = EncoderDecoderConfig(
    encoder=AudioEncoderConfig(
        dim=384,
        num_layers=4,
        num_heads=6,
        block=_WHISPER_BLOCK,
        positions=LearnedPositions(),
        max_positions=1500,
        final_norm=_LAYER_NORM,
    ),
    decoder=DecoderConfig(
        vocab_size=51865,
        dim=384,
        num_layers=4,
        num_heads=6,
        block=_WHISPER_BLOCK.override(cross_attention=_BIASED),
        positions=LearnedPositions(),
        max_positions=448,
        final_norm=_LAYER_NORM,
    ),
    share_embeddings=False,
    decoder_start_token_id=50257,
)

GPT2 = DecoderConfig(
    vocab_size=50257,
    dim=768,
    num_layers=12,
    num_heads=12,
    block=BlockConfig(
        attention=_BIASED.override(dropout=0.1),
        feed_forward=FeedForwardConfig(activation="gelu_tanh", bias=True),
        norm=_LAYER_NORM,
        dropout=0.1,
    ),
    positions=LearnedPositions(),
    max_positions=1024,
    embedding_dropout=0.1,
    final_norm=_LAYER_NORM,
)

LLAMA = DecoderConfig(
    vocab_size=32000,
    dim=4096,
    num_layers=32,
    num_heads=32,
    block=BlockConfig(feed_forward=FeedForwardConfig(hidden_dim=11008, activation="silu", gated=True)),
    max_positions=2048,
    tie_embeddings=False,
)

MISTRAL = LLAMA.override(
    {
        "block.attention": AttentionConfig(num_kv_heads=8, mask=SlidingWindow(size=4096)),
        "block.feed_forward.hidden_dim": 14336,
        "max_positions": 131072,
    }
)

QWEN2 = LLAMA.override(
    {
        "block.attention": AttentionConfig(num_kv_heads=32, qkv_bias=True),
        "block.feed_forward.hidden_dim": 22016,
        "vocab_size": 151936,
        "max_positions": 32768,
    }
)

QWEN3 = QWEN2.override({"block.attention": AttentionConfig(num_kv_heads=32, head_dim=128, qk_norm=NormConfig())})
