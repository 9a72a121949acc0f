"""A checkpoint's files: found in a folder or on the hub, and read without running or unpickling anything."""

import contextlib
import json
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

from . import hub, staging
from .weights import Weights, open_shard

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
PREPROCESSOR_CONFIG = "preprocessor_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"


class Files:
    """Fetches the small files at once and the weights on demand, so an unsupported model costs no long download.

    Args:
        source: A folder, or an id on the hub.
        small_files: Others to fetch with the configs, such as the tokenizer's.
    """

    def __init__(self, source: str | os.PathLike[str], revision: str | None, small_files: Sequence[str] = ()) -> None:
        self.name = os.fspath(source)
        self.revision = revision
        self.folder = pathlib.Path(source).expanduser()
        self.is_local = self.folder.is_dir()
        if self.is_local and revision is not None:
            raise ValueError(f"{self.name} is a folder, so it has no revision {revision!r}")
        if self.folder.is_file() and self.folder.suffix in (".json", ".safetensors", ".bin", ".gguf"):
            raise FileNotFoundError(f"{self.name} is a file; name the folder that holds {CONFIG} and {WEIGHTS}")
        if not self.is_local:
            self._fetch([CONFIG, GENERATION_CONFIG, PREPROCESSOR_CONFIG, WEIGHTS_INDEX, *small_files])
        self._config_version = self._version_of_config()
        if self._config_version is None:
            raise FileNotFoundError(self._why_there_is_no_config())

    def _fetch(self, names: list[str]) -> None:
        self.folder = hub.download(self.name, self.revision, names)
        # The weights must come from the same commit.
        self.revision = self.folder.name

    def _version_of_config(self) -> tuple[int, int] | None:
        """What tells config.json from a successor. Every save removes that file first, and writes it last."""
        path = self.folder / CONFIG
        if not path.is_file():
            return None
        status = path.stat()
        return status.st_ino, status.st_mtime_ns

    def _why_there_is_no_config(self) -> str:
        if not staging.scratch_folders(self.folder):
            return f"{self.name} has no {CONFIG}, so it is not a checkpoint"
        ready = staging.files_left_to_move(self.folder)
        finish = f", or finish that save by moving the files of {ready} into it" if ready else ""
        return f"{self.name} has no {CONFIG}: a save into it is still running or was cut short; save it again{finish}"

    def text(self, name: str) -> str | None:
        """A file's text, or None if the checkpoint has no such file."""
        path = self.folder / name
        try:
            return path.read_text(encoding="utf-8-sig") if path.is_file() else None
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from error

    def json(self, name: str) -> dict[str, Any] | None:
        """The object in a JSON file, or None if the checkpoint has no such file."""
        text = self.text(name)
        try:
            fields = None if text is None else json.loads(text)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"{self.folder / name} is not valid JSON: {error}; mend it, or copy it again") from error
        if not isinstance(fields, dict | None):
            raise ValueError(f"{self.folder / name} must hold a JSON object")
        return fields

    @contextlib.contextmanager
    def weights(self) -> Iterator[Weights]:
        """Opens the weights, which belong to the same save as every file that was read before them."""
        names = self._weight_files()
        if not self.is_local:
            self._fetch(names)
        with contextlib.ExitStack() as stack:
            shards = [stack.enter_context(open_shard(self._weight_path(name))) for name in names]
            if self.is_local and self._version_of_config() != self._config_version:
                raise ValueError(f"{self.name} was saved to while it was being loaded; load it again")
            yield Weights(shards)

    def _weight_files(self) -> list[str]:
        index = None if (self.folder / WEIGHTS).is_file() else self.json(WEIGHTS_INDEX)
        if index is None:
            return [WEIGHTS]
        names = shard_names(index)
        if not names:
            raise ValueError(
                f"{self.folder / WEIGHTS_INDEX} needs a weight_map from tensors to file names, "
                f"got {json.dumps(index.get('weight_map')):.80}; download or copy it again"
            )
        return names

    def _weight_path(self, name: str) -> pathlib.Path:
        path = self.folder / name
        if pathlib.Path(name).name == name and path.is_file():
            return path
        if name == WEIGHTS:
            raise FileNotFoundError(
                f"{self.name} has no {WEIGHTS}, and decodax never unpickles weights such as pytorch_model.bin; "
                "if you trust them, convert them in transformers: from_pretrained(name).save_pretrained(folder)"
            )
        raise FileNotFoundError(f"{WEIGHTS_INDEX} lists {name}, which is not in {self.folder}; download or copy it")


def shard_names(index: Any) -> list[str]:
    """The files that a parsed index of weights names. A malformed one names none."""
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        return []
    return sorted(set(weight_map.values()))
