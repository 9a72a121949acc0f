"""Keeps compiled programs on disk from one command to the next, within a size, and replaces damaged ones."""

import contextlib
import pathlib
import re
import warnings
from typing import Any

import platformdirs

MOST_BYTES = 500 * 10**6
_UNREADABLE = r"Error reading persistent compilation cache entry for '([\w.-]+)'"


def prune(folder: pathlib.Path) -> None:
    """Deletes the entries that were used longest ago, until the rest are within the size."""
    # JAX's own bound takes a lock and lists the folder for every program.
    entries = []
    for path in folder.glob("*-cache"):
        # Another command may be pruning too.
        with contextlib.suppress(OSError):
            status = path.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MOST_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()


def _replace_damaged_entries(folder: pathlib.Path) -> None:
    """JAX warns of such an entry and compiles again, but writes the new one only if the old is gone."""
    show = warnings.showwarning

    def delete_or_show(message: Warning | str, *arguments: Any, **options: Any) -> None:
        found = re.match(_UNREADABLE, str(message))
        if found is None:
            show(message, *arguments, **options)
            return
        # The warning names the function, but not which of its programs.
        for path in folder.glob(f"{found[1]}-*"):
            with contextlib.suppress(OSError):
                path.unlink()

    warnings.filterwarnings("always", _UNREADABLE)
    warnings.showwarning = delete_or_show


def keep_compiled_programs() -> None:
    """Points JAX's compilation cache at the user's cache folder, unless it already has one."""
    import jax

    if jax.config.jax_compilation_cache_dir is None:  # pyright: ignore[reportAttributeAccessIssue]
        folder = platformdirs.user_cache_path("decodax") / "jax"
        prune(folder)
        _replace_damaged_entries(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
