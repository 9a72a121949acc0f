"""A family is a preset, and transformers' names for its config fields and tensors. Both directions use one table."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from ..configs.layers import AttentionConfig, FeedForwardConfig
from ..configs.models import EncoderDecoderConfig, ModelConfig

Fields = Mapping[str, Any]

# transformers' names; of those that mean the same, the first is written.
_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


def read_activation(name: str) -> str:
    """Our name for one of transformers' activations."""
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is not supported; decodax has {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def write_activation(name: str) -> str:
    """transformers' name for one of our activations."""
    return next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == name)


def in_both_stacks(*paths: str) -> tuple[str, ...]:
    """The config paths in the encoder, and then in the decoder."""
    return tuple(f"{stack}.{path}" for stack in ("encoder", "decoder") for path in paths)


def value_at(config: Any, path: str) -> Any:
    """A config's field, by its dotted path."""
    return functools.reduce(getattr, path.split("."), config)


def _has_only_built_in_layers(config: ModelConfig) -> bool:
    stacks = (config.encoder, config.decoder) if isinstance(config, EncoderDecoderConfig) else (config,)
    return all(
        type(stack.block.attention) is AttentionConfig and type(stack.block.feed_forward) is FeedForwardConfig
        for stack in stacks
    )


def _explicit(config: Any) -> Any:
    """A model's config with its derived sizes written out, so that equal models compare equal."""
    if isinstance(config, EncoderDecoderConfig):
        return config.override(encoder=_explicit(config.encoder), decoder=_explicit(config.decoder))
    count = config.num_layers if config.layer_masks else 0
    changes: dict[str, Any] = {"layer_masks": [config.block_at(layer).attention.mask for layer in range(count)]}
    for name in ("attention", "cross_attention"):
        attention = getattr(config.block, name)
        if isinstance(attention, AttentionConfig):
            kv_heads, _, head_dim = attention.head_shape(config.dim, config.num_heads)
            # The back end changes no result, and transformers has no field for it.
            changes[f"block.{name}"] = attention.override(num_kv_heads=kv_heads, head_dim=head_dim, backend="auto")
    feed_forward = config.block.feed_forward
    if isinstance(feed_forward, FeedForwardConfig):
        changes["block.feed_forward.hidden_dim"] = feed_forward.hidden_dim or 4 * config.dim
    return config.override(changes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """How to read and write the checkpoints of one `model_type`.

    Attributes:
        fields: For each plain field of config.json, the config paths that take its value.
        read_rest: Config changes for the fields that are not plain; `write_rest` is its inverse.
        fixed: Fields for which only transformers' default is supported.
        tensors: For each of our modules or bare parameters, theirs. `{}` is the layer; a tuple is fused.
        base: Their prefix for all but the head, which some checkpoints leave out.
        embedding_copies: Other names under which the embedding table may be stored.
        unused: A regular expression for stored tensors that transformers ignores too.
        absent: A regular expression for biases that their model lacks, and that change none of our results.
        transposed: Their projections are [in, out].
        token_ids: Generation defaults, for a checkpoint that states none.
        preprocessor: The fields of preprocessor_config.json that a model implies, if the family has that file.
    """

    model_type: str
    architecture: str
    preset: ModelConfig
    fields: Mapping[str, tuple[str, ...]]
    read_rest: Callable[[Fields], dict[str, Any]]
    write_rest: Callable[[Any], dict[str, Any]]
    fixed: Fields = dataclasses.field(default_factory=dict)
    tensors: Mapping[str, str | tuple[str, ...]]
    base: str = ""
    embedding_copies: tuple[str, ...] = ()
    unused: str = ""
    absent: str = ""
    transposed: bool = False
    token_ids: Fields = dataclasses.field(default_factory=dict)
    preprocessor: Callable[[Any], dict[str, Any]] | None = None

    def read(self, fields: Fields) -> ModelConfig:
        """The model that the fields of config.json describe."""
        for name, supported in {"quantization_config": None, "is_causal": True, **self.fixed}.items():
            if fields.get(name, supported) != supported:
                raise ValueError(f"config.json sets {name}={fields[name]!r:.80}, which decodax does not implement")
        changes = {}
        for name, paths in self.fields.items():
            if name not in fields:
                continue
            for path in paths:
                changes[path] = read_activation(fields[name]) if path.endswith(".activation") else fields[name]
        return self.preset.override(changes | self.read_rest(fields))

    def write(self, config: ModelConfig) -> dict[str, Any] | None:
        """The fields of config.json, or None if the family cannot express this model exactly."""
        if type(config) is not type(self.preset) or not _has_only_built_in_layers(config):
            return None
        config = _explicit(config)
        try:
            fields = {"model_type": self.model_type, "architectures": [self.architecture]}
            for name, paths in self.fields.items():
                # Reading the fields back, below, shows whether the other paths agree.
                path = paths[0]
                value = value_at(config, path)
                if value is None:
                    return None
                fields[name] = write_activation(value) if path.endswith(".activation") else value
            fields |= self.write_rest(config)
            return fields if _explicit(self.read(fields)) == config else None
        except (AttributeError, ValueError):  # The model has layers or sizes that the family cannot have.
            return None
