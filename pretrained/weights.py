"""Tensors in safetensors files, read one at a time."""

import pathlib
from typing import Any

import numpy as np
import safetensors

_LFS_POINTER = b"version https://git-lfs"


def open_shard(path: pathlib.Path) -> Any:
    """A safetensors file, as a context manager."""
    # Opening it here also gives a missing permission its own error, which safetensors reports as a missing file.
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder")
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
        shard = self._shards[name]
        try:
            return shard.get_tensor(name)
        except (safetensors.SafetensorError, AttributeError, TypeError) as error:
            raise ValueError(
                f"{name}, stored as {shard.get_slice(name).get_dtype()}, cannot be read ({error}); "
                "decodax reads whole files of float32, float16 and bfloat16 weights"
            ) from error

    def equal(self, first: str, second: str) -> bool:
        return np.array_equal(self.read(first), self.read(second))
