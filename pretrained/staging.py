"""Puts a set of files into a folder so that no crash leaves a mixture of old and new that could be loaded.

The files are written to a hidden scratch folder, whose lock file their process holds for as long as it lives. A new
folder then appears in one rename. An existing one loses its key file first and gets the new one last.
"""

import contextlib
import fcntl
import os
import pathlib
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator

_PREFIX = ".saving-"
_LOCK = "lock"
# The new files' folder, while they are written and then once they are all that the target lacks.
_STAGED = "checkpoint"
_READY = "ready"


@contextlib.contextmanager
def _opened(path: pathlib.Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _locked(path: pathlib.Path, flags: int = os.O_RDONLY) -> Iterator[None]:
    """Waits for a file's or folder's lock, and holds it. A file system without locks can still be saved to."""
    with _opened(path, flags) as descriptor:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _flush(path: pathlib.Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


def _flush_names(folder: pathlib.Path) -> None:
    # Some file systems cannot flush a folder.
    with contextlib.suppress(OSError):
        _flush(folder)


def scratch_folders(place: pathlib.Path) -> list[pathlib.Path]:
    """The scratch folders of saves that are running in a folder, or that were killed there."""
    found = []
    for path in sorted(place.glob(f"{_PREFIX}*")):
        with contextlib.suppress(OSError):
            if set(os.listdir(path)) <= {_LOCK, _STAGED, _READY}:
                found.append(path)
    return found


def files_left_to_move(folder: pathlib.Path) -> pathlib.Path | None:
    """Where the files are that would finish an interrupted save into the folder, if moving them is all it takes."""
    ready = [scratch / _READY for scratch in scratch_folders(folder) if (scratch / _READY).is_dir()]
    return ready[0] if len(ready) == 1 else None


def _remove_if_abandoned(scratch: pathlib.Path) -> None:
    # Its lock cannot be had while its save runs, nor on a file system that has no locks to tell by.
    with contextlib.suppress(OSError), _opened(scratch / _LOCK, os.O_RDWR | os.O_CREAT) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(scratch)


def _remove_leftovers(place: pathlib.Path, *, keep_ready: bool) -> None:
    """Removes what killed saves left in a folder. The caller holds the folder's lock."""
    for scratch in scratch_folders(place):
        if not (keep_ready and (scratch / _READY).exists()):
            _remove_if_abandoned(scratch)


def _swap(
    staged: pathlib.Path, folder: pathlib.Path, key: str, replaced: Callable[[pathlib.Path], Iterable[str]]
) -> None:
    """Replaces the folder's files one by one, so that whatever else the user keeps there stays."""
    old = list(replaced(folder))
    # From here on, moving what an earlier save left would make a mixture.
    _remove_leftovers(folder, keep_ready=False)
    (folder / key).unlink(missing_ok=True)
    _flush_names(folder)
    for name in old:
        (folder / name).unlink(missing_ok=True)
    ready = staged.rename(staged.with_name(_READY))
    for path in sorted(ready.iterdir()):
        if path.name != key:
            path.replace(folder / path.name)
    _flush_names(folder)
    (ready / key).replace(folder / key)


@contextlib.contextmanager
def _scratch_in(place: pathlib.Path) -> Iterator[pathlib.Path]:
    """A new scratch folder, locked against removal by other saves."""
    with contextlib.ExitStack() as stack:
        with _locked(place):
            # Files that are ready to move may be the only checkpoint there is, until this save has its own.
            _remove_leftovers(place, keep_ready=True)
            scratch = pathlib.Path(tempfile.mkdtemp(prefix=_PREFIX, dir=place))
            stack.enter_context(_locked(scratch / _LOCK, os.O_RDWR | os.O_CREAT))
        yield scratch


def publish(
    folder: pathlib.Path,
    write: Callable[[pathlib.Path], None],
    *,
    key: str,
    replaced: Callable[[pathlib.Path], Iterable[str]],
) -> None:
    """Gives a folder the files that `write` makes. If `write` fails, the folder stays as it was.

    Args:
        write: Fills the empty folder that it is given.
        key: The file without which readers refuse the folder. `write` must make it.
        replaced: Lists the files of an existing folder that must go, in the order to remove them.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _scratch_in(folder if folder.exists() else folder.parent) as scratch:
        staged = scratch / _STAGED
        is_only_copy = False
        try:
            staged.mkdir()
            write(staged)
            for path in staged.rglob("*"):
                _flush(path)
            if not _rename_if_new(staged, folder):
                with _locked(folder):
                    try:
                        _swap(staged, folder, key, replaced)
                    finally:
                        is_only_copy = not (folder / key).exists()
        finally:
            if not is_only_copy:
                # Once its lock file is gone, another save would take the scratch folder for abandoned.
                with _locked(scratch.parent):
                    shutil.rmtree(scratch, ignore_errors=True)
    # NFS keeps a removed file's name, and so its folder, until the file is closed.
    with contextlib.suppress(OSError):
        scratch.rmdir()


def _rename_if_new(staged: pathlib.Path, folder: pathlib.Path) -> bool:
    """Makes the staged files the folder, unless it exists: another save may have made it meanwhile."""
    if folder.exists():
        return False
    try:
        staged.rename(folder)
    except OSError:
        if folder.exists():
            return False
        raise
    return True
