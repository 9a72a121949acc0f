"""Whole checkpoints, in and out."""

import dataclasses
import json
import os
import pathlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import safetensors.numpy
from jax.sharding import Mesh
from jax.typing import DTypeLike

from ..configs import options, serialization
from ..configs.models import ModelConfig
from ..layers.models.whole import WholeModel, weight_dtype
from . import defaults, files, staging, tensors, tokenizer
from .bart import BART
from .family import Family
from .gpt2 import GPT2
from .llama import LLAMA, MISTRAL, QWEN2, QWEN3
from .t5 import T5
from .whisper import WHISPER

FAMILIES = {family.model_type: family for family in (T5, BART, GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, WHISPER)}
_START = "decoder_start_token_id"
# The generation settings that an old config.json holds. Its output_attentions is about the model's forward pass.
_SETTINGS_IN_CONFIG = options.KNOWN - {"output_attentions"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A model, and all that is saved with it.

    Attributes:
        tokenizer: Anything that `tokenizer.write` takes, or None.
        defaults: The settings of generation_config.json that decodax or transformers acts on.
        tokenizer_config: Special tokens and the chat template, for a tokenizer that does not hold its own.
        source_fields: config.json as it was read, so that saving keeps the family and the fields that we do not use.
        unused_defaults: The rest of generation_config.json, which saving writes back.
    """

    model: WholeModel
    tokenizer: Any
    defaults: dict[str, Any]
    tokenizer_config: dict[str, Any]
    source_fields: dict[str, Any]
    unused_defaults: dict[str, Any]


class _Layout(NamedTuple):
    """How a model is stored: the fields of config.json, and the family whose they are. With none, they are ours."""

    family: Family | None
    fields: dict[str, Any]


def _read_layout(source: files.Files) -> _Layout:
    fields = source.json(files.CONFIG) or {}
    if "decodax_format" in fields:
        return _Layout(None, fields)
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(f"{source.name} has the architecture {model_type!r}; decodax loads {', '.join(FAMILIES)}")
    return _Layout(FAMILIES[model_type], fields)


def _read_config(source: files.Files, layout: _Layout) -> ModelConfig:
    try:
        if layout.family is not None:
            return layout.family.read(layout.fields)
        config = serialization.from_json(json.dumps(layout.fields))
    except (TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(
            f"{source.folder / files.CONFIG} has a field that is missing or of the wrong kind ({error}); "
            "mend it, or copy it again"
        ) from error
    if not isinstance(config, ModelConfig):
        raise ValueError(f"{source.name} holds a {type(config).__name__}, which is not a model that generates")
    return config


def _read_defaults(source: files.Files, layout: _Layout) -> defaults.Defaults:
    document = source.json(files.GENERATION_CONFIG)
    if document is not None:
        return defaults.from_document(document, str(source.folder / files.GENERATION_CONFIG))
    token_ids = layout.family.token_ids if layout.family else {}
    settings = {name: value for name, value in layout.fields.items() if name in _SETTINGS_IN_CONFIG}
    return defaults.from_document({**token_ids, **settings}, str(source.folder / files.CONFIG))


def _check_preprocessor(source: files.Files, layout: _Layout, config: ModelConfig) -> None:
    """Raises if the checkpoint was trained on other features than those that its config gets here."""
    if layout.family is None or layout.family.preprocessor is None:
        return
    stored = source.json(files.PREPROCESSOR_CONFIG) or {}
    for name, wanted in layout.family.preprocessor(config).items():
        if stored.get(name, wanted) != wanted:
            path = source.folder / files.PREPROCESSOR_CONFIG
            raise ValueError(f"{path} sets {name}={stored[name]!r:.80}, but the model reads only {wanted!r}")


def _overrides_tying(overrides: Mapping[str, Any]) -> bool:
    return any(path in ("decoder", "tie_embeddings", "decoder.tie_embeddings") for path in overrides)


def read(
    name: str | os.PathLike[str],
    revision: str | None,
    dtype: DTypeLike,
    mesh: Mesh | None,
    overrides: Mapping[str, Any] | None = None,
    narrow: bool = False,
) -> Checkpoint:
    """Opens a checkpoint. `narrow` is as for `tensors.restore`, and the rest as for `decodax.load`."""
    overrides = {} if overrides is None else overrides
    if not isinstance(overrides, Mapping) or not all(isinstance(path, str) for path in overrides):
        raise ValueError(f"overrides must map dotted paths to values, got {overrides!r:.80}")
    dtype = weight_dtype(dtype)
    source = files.Files(name, revision, tokenizer.FILES)
    layout = _read_layout(source)
    config = _read_config(source, layout)
    _check_preprocessor(source, layout, config)
    config = config.override(overrides)
    settings = _read_defaults(source, layout)
    if _START in overrides:
        # The defaults' start token wins over the config's.
        settings.used[_START] = overrides[_START]
    tokenizer_files = tokenizer.read(source)
    tokenizer_config = source.json(files.TOKENIZER_CONFIG) if tokenizer_files is None else None
    with source.weights() as weights:
        try:
            model = tensors.restore(config, layout.family, weights, dtype, mesh, narrow)
        except ValueError as error:
            if not overrides:
                raise
            raise ValueError(f"with the overrides of {', '.join(overrides)}, {error}") from error
    if _overrides_tying(overrides) and model.config != config:
        raise ValueError(f"the overrides tie the head to the embedding table, but {source.name} stores another head")
    return Checkpoint(
        model=model,
        tokenizer=tokenizer_files,
        defaults=settings.used,
        tokenizer_config=tokenizer_config or {},
        source_fields=layout.fields,
        unused_defaults=settings.unused,
    )


def _choose_layout(checkpoint: Checkpoint, settings: dict[str, Any]) -> _Layout:
    """transformers' layout if some family expresses the model exactly, that of its source first; otherwise ours."""
    config = checkpoint.model.config
    source = checkpoint.source_fields
    source_type = source.get("model_type")
    for family in sorted(FAMILIES.values(), key=lambda family: family.model_type != source_type):
        fields = family.write(config)
        if fields is None:
            continue
        if family.model_type == source_type and family.read(source) == config:
            # Generation settings now live in their own file.
            moved = (_SETTINGS_IN_CONFIG - fields.keys()) | {"torch_dtype"}
            fields = {name: value for name, value in source.items() if name not in moved}
        token_ids = {name: settings.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        # int8 matrices are saved as the floats that they stand for, which are their scale's.
        dtype = jax.numpy.result_type(*{leaf.dtype for leaf in jax.tree.leaves(checkpoint.model)})
        return _Layout(family, fields | token_ids | {"dtype": str(dtype)})
    return _Layout(None, json.loads(serialization.to_json(config)))


def _old_files(folder: pathlib.Path) -> list[str]:
    """The files of the checkpoint in a folder. Left behind, they would be read as the new one's."""
    try:
        shards = files.shard_names(json.loads((folder / files.WEIGHTS_INDEX).read_bytes()))
    except (FileNotFoundError, ValueError):
        shards = []
    # The index goes after its shards, so that a later save can still find any that are left.
    names = [path.name for path in folder.glob("*.safetensors") if path.name in shards]
    names += [files.WEIGHTS_INDEX, files.WEIGHTS, files.GENERATION_CONFIG, files.PREPROCESSOR_CONFIG]
    return names + [str(path.relative_to(folder)) for pattern in tokenizer.FILES for path in folder.glob(pattern)]


def write(checkpoint: Checkpoint, folder: str | os.PathLike[str]) -> None:
    """Saves a checkpoint. What could not be opened again is refused before anything is written."""
    settings = defaults.to_document(defaults.Defaults(checkpoint.defaults, checkpoint.unused_defaults))
    layout = _choose_layout(checkpoint, settings)
    if _START in layout.fields:
        settings = {_START: layout.fields[_START]} | settings
    documents = {files.CONFIG: layout.fields, files.GENERATION_CONFIG: settings}
    if checkpoint.tokenizer is None and checkpoint.tokenizer_config:
        documents[files.TOKENIZER_CONFIG] = checkpoint.tokenizer_config
    if layout.family is not None and layout.family.preprocessor is not None:
        documents[files.PREPROCESSOR_CONFIG] = layout.family.preprocessor(checkpoint.model.config)
    weights = tensors.export(checkpoint.model, layout.family)

    def write_files(staged: pathlib.Path) -> None:
        for name, document in documents.items():
            (staged / name).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
        if checkpoint.tokenizer is not None:
            tokenizer.write(checkpoint.tokenizer, checkpoint.tokenizer_config, staged)
        try:
            safetensors.numpy.save_file(weights, staged / files.WEIGHTS, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"the weights could not be written to {folder} ({error}); check its free space") from error
        # safetensors makes its file private, whatever the umask.
        (staged / files.WEIGHTS).chmod((staged / files.CONFIG).stat().st_mode)

    staging.publish(pathlib.Path(folder).expanduser().resolve(), write_files, key=files.CONFIG, replaced=_old_files)
