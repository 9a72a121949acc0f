"""Whole checkpoints, in and out."""

import dataclasses
import json
import os
import pathlib
import tempfile
from typing import Any

import safetensors.numpy
import tokenizers
from jax.typing import DTypeLike

from ..configs import options, serialization
from ..configs.models import ModelConfig
from ..layers.models import Model, decoder_of, weight_dtype
from . import files, tensors
from .bart import BART
from .family import Family
from .gpt2 import GPT2
from .llama import LLAMA, MISTRAL, QWEN2, QWEN3
from .t5 import T5

FAMILIES = {family.model_type: family for family in (T5, BART, GPT2, LLAMA, MISTRAL, QWEN2, QWEN3)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """`defaults` is generation_config.json. `tokenizer_config` holds special tokens and the chat template."""

    model: Model
    tokenizer: tokenizers.Tokenizer | None
    defaults: dict[str, Any]
    tokenizer_config: dict[str, Any]


def _family_and_config(source: files.Files, fields: dict[str, Any]) -> tuple[Family | None, ModelConfig]:
    if "decodax_format" in fields:
        config = serialization.from_json(json.dumps(fields))
        if not isinstance(config, ModelConfig):
            raise ValueError(f"{source.name} holds a {type(config).__name__}, which is not a model that generates")
        return None, config
    if (model_type := fields.get("model_type")) not in FAMILIES:
        raise ValueError(f"{source.name} has the architecture {model_type!r}; decodax loads {', '.join(FAMILIES)}")
    return FAMILIES[model_type], FAMILIES[model_type].read(fields)


def _tokenizer(source: files.Files) -> tokenizers.Tokenizer | None:
    text = source.text(files.TOKENIZER)
    try:
        return None if text is None else tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower.
        raise ValueError(f"{source.folder / files.TOKENIZER} is not a tokenizer: {error}") from error


def read(name: str | os.PathLike[str], revision: str | None, dtype: DTypeLike) -> Checkpoint:
    dtype, source = weight_dtype(dtype), files.Files(name, revision)
    fields = source.json(files.CONFIG) or {}
    family, config = _family_and_config(source, fields)
    defaults = source.json(files.GENERATION_CONFIG)
    if defaults is None:
        defaults = {**(family.token_ids if family else {}), **{k: v for k, v in fields.items() if k in options.KNOWN}}
    tokenizer_config = (source.json(files.SPECIAL_TOKENS) or {}) | (source.json(files.TOKENIZER_CONFIG) or {})
    if (template := source.text(files.CHAT_TEMPLATE)) is not None:
        tokenizer_config["chat_template"] = template
    tokenizer = _tokenizer(source)
    with source.weights() as weights:
        model = tensors.restore(config, family, weights, dtype)
    return Checkpoint(model=model, tokenizer=tokenizer, defaults=defaults, tokenizer_config=tokenizer_config)


def _describe(checkpoint: Checkpoint) -> tuple[Family | None, dict[str, Any]]:
    """config.json as transformers' if some family expresses the model exactly, and otherwise as ours."""
    model = checkpoint.model
    for family in FAMILIES.values():
        if (fields := family.write(model.config)) is not None:
            token_ids = {
                name: checkpoint.defaults.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")
            }
            embedding: Any = decoder_of(model).embedding
            return family, fields | token_ids | {"dtype": str(embedding.dtype)}
    return None, json.loads(serialization.to_json(model.config))


def _write_files(checkpoint: Checkpoint, folder: pathlib.Path) -> None:
    family, fields = _describe(checkpoint)
    start = {name: fields[name] for name in ("decoder_start_token_id",) if name in fields}
    documents = {files.CONFIG: fields, files.GENERATION_CONFIG: start | checkpoint.defaults}
    if checkpoint.tokenizer is not None:
        checkpoint.tokenizer.save(str(folder / files.TOKENIZER))
        # With no class named, transformers would rebuild the tokenizer as the family's usual one.
        generic = {} if checkpoint.tokenizer_config else {"tokenizer_class": "PreTrainedTokenizerFast"}
        documents[files.TOKENIZER_CONFIG] = generic | checkpoint.tokenizer_config
    for name, document in documents.items():
        (folder / name).write_text(
            json.dumps(document, indent=2, default=lambda array: array.tolist()) + "\n", encoding="utf-8"
        )
    safetensors.numpy.save_file(tensors.export(checkpoint.model, family), folder / files.WEIGHTS, {"format": "pt"})
    for path in folder.iterdir():
        # safetensors makes its file private, whatever the umask.
        path.chmod((folder / files.CONFIG).stat().st_mode)
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def write(checkpoint: Checkpoint, folder: str | os.PathLike[str]) -> None:
    """Writes everything aside and then renames it, so a failed save leaves the folder as it was."""
    folder = pathlib.Path(folder).expanduser().resolve()
    exists = folder.exists()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder if exists else folder.parent, prefix=".saving-") as scratch:
        staged = pathlib.Path(scratch, "checkpoint")
        staged.mkdir()
        _write_files(checkpoint, staged)
        if not exists:
            staged.rename(folder)
            return
        # File by file, so that whatever else the user keeps there stays. Stale files of ours would be read again.
        for name in (files.WEIGHTS, *files.SMALL_FILES):
            if (staged / name).exists():
                (staged / name).replace(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
