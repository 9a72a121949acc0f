"""A checkpoint's tokenizer, which transformers reads and writes. It is imported only once there is text."""

import dataclasses
import functools
import json
import logging
import pathlib
import tempfile
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import tokenizers

if TYPE_CHECKING:
    from .files import Files

_CONFIG = "tokenizer_config.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json")
_COMPANIONS = ("merges.txt", "added_tokens.json", "special_tokens_map.json", "normalizer.json", "chat_template.jinja")
_TEMPLATES = "additional_chat_templates/*.jinja"
# Patterns, relative to a checkpoint's folder.
FILES = (_CONFIG, *_VOCABULARIES, *_COMPANIONS, _TEMPLATES)
# They take tokenizer.json as it is. Any other class rebuilds parts of it.
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")


@functools.cache
def _transformers() -> Any:
    """The module, without its notice that PyTorch is missing: tokenizers do not need that."""
    logging.getLogger("transformers").addFilter(lambda record: "PyTorch was not found" not in record.getMessage())
    import transformers

    return transformers


def language_codes() -> Mapping[str, str]:
    """Whisper's code for each language, by its English name in lower case."""
    return _transformers().models.whisper.tokenization_whisper.TO_LANGUAGE_CODE


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenizerFiles:
    """The files' contents, so that it does not matter what becomes of their folder before the first text.

    Attributes:
        name: The checkpoint's. transformers corrects a few published tokenizers by name.
        model_fields: What config.json says of the tokenizer's class. Empty if tokenizer.json is to be used as it is.
    """

    name: str
    contents: Mapping[str, bytes]
    model_fields: Mapping[str, Any]

    def open(self) -> Any:
        """The transformers tokenizer. Its folder holds no Python file, so none of the checkpoint's code can run."""
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self.contents.items():
                path = pathlib.Path(folder, name)
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(content)
            try:
                return self._from_folder(folder)
            except Exception as error:  # tokenizers raises nothing narrower.
                raise ValueError(self._complaint(" ".join(str(error).replace(folder, self.name).split()))) from error

    def _complaint(self, cause: str) -> str:
        way_out = "set gen.tokenizer to one that you load yourself, or to None for token ids"
        if "trust_remote_code" in cause:
            return f"the tokenizer of {self.name} is Python code of its own, which decodax never runs; {way_out}"
        files = ", ".join(self.contents)
        return f"the tokenizer of {self.name} cannot be read from {files} ({cause:.300}); copy them again, or {way_out}"

    def _from_folder(self, folder: str) -> Any:
        transformers = _transformers()
        if not self.model_fields:
            return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        config = transformers.PreTrainedConfig()
        if self.model_fields.get("model_type"):
            config = transformers.AutoConfig.for_model(**self.model_fields)
        config.name_or_path = self.name
        return transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _tagged(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of tokenizer_config.json, where a special token may be a dict as in special_tokens_map.json."""

    def tag(token: Any) -> Any:
        if isinstance(token, list):
            return [tag(one) for one in token]
        return {"__type": "AddedToken", **token} if isinstance(token, dict) and "content" in token else token

    return {name: tag(value) if name.endswith(("_token", "_tokens")) else value for name, value in fields.items()}


def _content(source: "Files", name: str) -> bytes:
    if name.endswith(".model"):
        return (source.folder / name).read_bytes()
    if name == _CONFIG:
        return json.dumps(_tagged(source.json(name) or {})).encode()
    if name.endswith(".json"):
        source.json(name)  # A damaged file is named on loading, and not at the first text.
    return (source.text(name) or "").encode()


def _model_fields(source: "Files") -> dict[str, Any]:
    model = source.json("config.json") or {}
    named = (source.json(_CONFIG) or {}).get("tokenizer_class")
    # For some families, transformers would rebuild a user's own tokenizer as the family's usual one.
    if named in _PLAIN_CLASSES and "transformers_version" not in model:
        return {}
    if named is None and "model_type" not in model:
        return {}
    return {name: model.get(name) for name in ("model_type", "tokenizer_class")}


def read(source: "Files") -> TokenizerFiles | None:
    """None if the checkpoint has no vocabulary."""
    paths = [path for pattern in FILES for path in sorted(source.folder.glob(pattern))]
    names = [path.relative_to(source.folder).as_posix() for path in paths]
    if not set(names) & set(_VOCABULARIES):
        return None
    contents = {name: _content(source, name) for name in names}
    return TokenizerFiles(name=source.name, contents=contents, model_fields=_model_fields(source))


def configured(tokenizer: Any, tokenizer_config: Mapping[str, Any]) -> Any:
    """A transformers tokenizer from one of either kind, under these fields of tokenizer_config.json."""
    if not isinstance(tokenizer, tokenizers.Tokenizer) and not tokenizer_config:
        return tokenizer
    with tempfile.TemporaryDirectory() as folder:
        write(tokenizer, tokenizer_config, pathlib.Path(folder))
        plain = isinstance(tokenizer, tokenizers.Tokenizer)
        kind = _transformers().PreTrainedTokenizerFast if plain else type(tokenizer)
        return kind.from_pretrained(folder)


def write(tokenizer: Any, tokenizer_config: Mapping[str, Any], folder: pathlib.Path) -> None:
    """Writes a tokenizer of either kind, or a checkpoint's own, with `tokenizer_config` over its settings."""
    if isinstance(tokenizer, tokenizers.Tokenizer):
        tokenizer.save(str(folder / "tokenizer.json"))
        fields = {**tokenizer_config, "tokenizer_class": _PLAIN_CLASSES[0]}
    else:
        opened = tokenizer.open() if isinstance(tokenizer, TokenizerFiles) else tokenizer
        # A template's own file would win over one in `tokenizer_config`.
        opened.save_pretrained(folder, save_jinja_files="chat_template" not in tokenizer_config)
        fields = json.loads((folder / _CONFIG).read_bytes()) | dict(tokenizer_config)
    (folder / _CONFIG).write_text(json.dumps(_tagged(fields), indent=2) + "\n", encoding="utf-8")
