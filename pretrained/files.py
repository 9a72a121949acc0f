"""A checkpoint's files: found in a folder or on the hub, and read without running or unpickling anything."""

import contextlib
import json
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
import tqdm.auto
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
SMALL_FILES = (CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE, WEIGHTS_INDEX)


class _Bar(tqdm.auto.tqdm):
    """Shows only on a terminal, and only for a download that takes a while."""

    def __init__(self, *arguments: Any, name: str = "", **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": None, "delay": 1, "leave": False})


class Files:
    """Fetches the small files at once and the weights on demand, so an unsupported model costs no long download."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None) -> None:
        self.name, self.revision = os.fspath(source), revision
        self.folder = pathlib.Path(source).expanduser()
        self.is_local = self.folder.is_dir()
        if self.is_local and revision is not None:
            raise ValueError(f"{self.name} is a folder, so it has no revision {revision!r}")
        if not self.is_local:
            self._fetch(list(SMALL_FILES))
        if not (self.folder / CONFIG).is_file():
            raise FileNotFoundError(f"{self.name} has no {CONFIG}, so it is not a checkpoint")

    def _fetch(self, names: list[str]) -> None:
        try:
            folder = huggingface_hub.snapshot_download(
                self.name, revision=self.revision, allow_patterns=names, tqdm_class=_Bar
            )
        except (HFValidationError, HfHubHTTPError, LocalEntryNotFoundError) as error:
            at = f" at revision {self.revision!r}" if self.revision else ""
            cause = str(error).strip().splitlines()[0]
            raise FileNotFoundError(
                f"{self.name!r} is neither a folder nor a model that the Hugging Face hub gave{at}; "
                f"check the name, your login and your connection ({cause})"
            ) from error
        # A snapshot's folder is named after its commit, which the weights must share.
        self.folder = pathlib.Path(folder)
        self.revision = self.folder.name

    def text(self, name: str) -> str | None:
        path = self.folder / name
        try:
            return path.read_text(encoding="utf-8-sig") if path.is_file() else None
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from error

    def json(self, name: str) -> dict[str, Any] | None:
        text = self.text(name)
        try:
            fields = None if text is None else json.loads(text)
        except json.JSONDecodeError as error:
            raise ValueError(f"{self.folder / name} is not valid JSON: {error}") from error
        if not isinstance(fields, dict | None):
            raise ValueError(f"{self.folder / name} must hold a JSON object")
        return fields

    @contextlib.contextmanager
    def weights(self) -> Iterator["Weights"]:
        index = None if (self.folder / WEIGHTS).is_file() else self.json(WEIGHTS_INDEX)
        names = sorted(set(index.get("weight_map", {}).values())) if index else [WEIGHTS]
        if not self.is_local:
            self._fetch(names)
        if not index and not (self.folder / WEIGHTS).is_file():
            raise FileNotFoundError(
                f"{self.name} has no {WEIGHTS}, and decodax never unpickles weights such as pytorch_model.bin; "
                "if you trust them, convert them in transformers: from_pretrained(name).save_pretrained(folder)"
            )
        with contextlib.ExitStack() as stack:
            yield Weights([stack.enter_context(self._open(name)) for name in names])

    def _open(self, name: str) -> Any:
        path = self.folder / name
        if pathlib.Path(name).name != name or not path.is_file():
            raise FileNotFoundError(f"{WEIGHTS_INDEX} lists {name}, which is not in {self.folder}")
        try:
            # Mapped pages would count against memory beside the arrays made from them.
            return safetensors.safe_open(path, framework="numpy", backend="pread")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is cut off or damaged; download or copy it again ({error})") from error


class Weights:
    """The tensors of one or more open safetensors files."""

    def __init__(self, shards: list[Any]) -> None:
        self._shards = {name: shard for shard in shards for name in shard.keys()}  # noqa: SIM118 (not a dict)
        self.names = list(self._shards)

    def read(self, name: str) -> np.ndarray:
        return self._shards[name].get_tensor(name)

    def equal(self, first: str, second: str) -> bool:
        return np.array_equal(self.read(first), self.read(second))
