"""Whole checkpoints, in and out."""

import dataclasses
import json
import os
import pathlib
import tempfile
from typing import Any

import jax
import safetensors.numpy
import tokenizers
from jax.sharding import Mesh
from jax.typing import DTypeLike

from ..configs import options, serialization
from ..configs.models import ModelConfig
from ..layers.models.whole import Model, weight_dtype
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
    # config.json as it was read, so that saving keeps the family and the fields that we do not use.
    source_fields: dict[str, Any]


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


def read(name: str | os.PathLike[str], revision: str | None, dtype: DTypeLike, mesh: Mesh | None) -> Checkpoint:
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
        model = tensors.restore(config, family, weights, dtype, mesh)
    return Checkpoint(
        model=model, tokenizer=tokenizer, defaults=defaults, tokenizer_config=tokenizer_config, source_fields=fields
    )


def _describe(checkpoint: Checkpoint) -> tuple[Family | None, dict[str, Any]]:
    """config.json as transformers' if some family expresses the model exactly, and otherwise as ours."""
    config, source = checkpoint.model.config, checkpoint.source_fields
    for family in sorted(FAMILIES.values(), key=lambda family: family.model_type != source.get("model_type")):
        if (fields := family.write(config)) is None:
            continue
        if family.model_type == source.get("model_type") and family.read(source) == config:
            # Generation settings now live in their own file.
            moved = options.KNOWN - fields.keys() | {"torch_dtype"}
            fields = {name: value for name, value in source.items() if name not in moved}
        token_ids = {name: checkpoint.defaults.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        # int8 matrices are saved as the floats that they stand for, which are their scale's.
        dtype = jax.numpy.result_type(*{leaf.dtype for leaf in jax.tree.leaves(checkpoint.model)})
        return family, fields | token_ids | {"dtype": str(dtype)}
    return None, json.loads(serialization.to_json(config))


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise ValueError(f"{value!r:.80} cannot go into JSON; take it out of the defaults before saving")
    return value.tolist()


def _write_files(checkpoint: Checkpoint, folder: pathlib.Path) -> None:
    family, fields = _describe(checkpoint)
    start = {name: fields[name] for name in ("decoder_start_token_id",) if name in fields}
    documents = {files.CONFIG: fields, files.GENERATION_CONFIG: start | checkpoint.defaults}
    if checkpoint.tokenizer_config:
        documents[files.TOKENIZER_CONFIG] = checkpoint.tokenizer_config
    if checkpoint.tokenizer is not None:
        checkpoint.tokenizer.save(str(folder / files.TOKENIZER))
        # With no class named, transformers would rebuild the tokenizer as the family's usual one.
        own = family is not None and "model_type" not in checkpoint.source_fields
        generic = {"tokenizer_class": "PreTrainedTokenizerFast"} if own else {}
        documents[files.TOKENIZER_CONFIG] = generic | checkpoint.tokenizer_config
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=2, default=_plain) + "\n", encoding="utf-8")
    # A template's own file wins over the config's, so an old one must not stay.
    if isinstance(template := checkpoint.tokenizer_config.get("chat_template"), str):
        (folder / files.CHAT_TEMPLATE).write_bytes(template.encode())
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
        _replace_files(staged, folder)


def _replace_files(staged: pathlib.Path, folder: pathlib.Path) -> None:
    """File by file, so that whatever else the user keeps there stays."""
    stale = set()
    if (folder / files.WEIGHTS_INDEX).is_file():
        shards = json.loads((folder / files.WEIGHTS_INDEX).read_bytes()).get("weight_map", {}).values()
        stale |= {files.WEIGHTS_INDEX, *(path.name for path in folder.glob("*.safetensors") if path.name in shards)}
    if (staged / files.TOKENIZER).exists():
        # Left behind, the old tokenizer's files would be read as the new one's.
        stale |= {files.SPECIAL_TOKENS, files.CHAT_TEMPLATE}
    written = sorted(path.name for path in staged.iterdir())
    for name in written:
        (staged / name).replace(folder / name)
    for name in stale.difference(written):
        (folder / name).unlink(missing_ok=True)
