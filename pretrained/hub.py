"""Downloads from the Hugging Face hub, and says in one line why one failed."""

import errno
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import huggingface_hub
import tqdm.auto
from huggingface_hub import errors

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EACCES, errno.EROFS, errno.ENOTDIR)
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class _Bar(tqdm.auto.tqdm):
    """Shows only on a terminal, and only for a download that takes a while."""

    def __init__(self, *arguments: Any, name: str = "", **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": None, "delay": 1, "leave": False})

    def refresh(self, *arguments: Any, **options: Any) -> Any:
        """The client redraws its bars when it is done, which would show them even if nothing was fetched."""
        if not self.disable and self.n and self.format_dict["elapsed"] >= self.delay:
            super().refresh(*arguments, **options)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{lines[0]:.200}" if lines else type(error).__name__


def _explain_status(status: int) -> str:
    if status == 401:
        return f"the hub did not accept your login (401); check the name, and {_LOG_IN}"
    if status == 403:
        return "access was refused (403); check that your token may read it, and that no proxy or firewall blocks it"
    if status == 407:
        return "your proxy wants a login (407); put it in HTTPS_PROXY"
    if status == 429:
        return f"the hub is limiting your requests (429); wait and try again, or {_LOG_IN}"
    return f"the hub answered with the error {status}; try again later"


def _explain(error: BaseException, revision: str | None) -> str | None:
    """The cause and the way out, if the error is of a kind that has its own."""
    if isinstance(error, errors.GatedRepoError):
        return f"it is gated; ask for access on its page on the hub, then {_LOG_IN}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision {revision!r}; name one of its branches, tags or commits"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"the hub has no such model, or it is private; check the name, or {_LOG_IN}"
    if isinstance(error, errors.HFValidationError):
        return "it is not an id such as owner/model either; check the path"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it has not been downloaded in full, and HF_HUB_OFFLINE is set; unset it"
    if isinstance(error, errors.HfHubHTTPError):
        return _explain_status(error.response.status_code)
    # By name, because the HTTP library differs between versions of the hub's client.
    kind = type(error).__name__
    if kind == "ProxyError":
        return (
            f"your proxy refused the connection ({_first_line(error)}); check HTTPS_PROXY and NO_PROXY, "
            "or set HF_HUB_OFFLINE=1 to use an earlier download"
        )
    if kind in ("ConnectError", "ConnectTimeout"):
        return f"the hub could not be reached ({_first_line(error)}); check your connection and any proxy (HTTPS_PROXY)"
    return None


def _failure(error: Exception, name: str, revision: str | None) -> OSError:
    for cause in _causes(error):
        if explanation := _explain(cause, revision):
            return FileNotFoundError(f"{name!r} is not a folder, and could not be downloaded: {explanation}")
        if isinstance(cause, OSError) and cause.errno in _DISK_ERRORS:
            way_out = "make room there, or point HF_HOME at a folder that you can write to"
            return OSError(cause.errno, f"{name!r} could not be stored in the hub's cache ({cause}); {way_out}")
    return FileNotFoundError(
        f"the download of {name!r} broke off ({_first_line(error)}); "
        "check your connection and try again, which keeps the files that arrived whole"
    )


def download(name: str, revision: str | None, patterns: Sequence[str]) -> pathlib.Path:
    """Fetches a model's files that match the patterns. Returns their folder, which is named after its commit."""
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=list(patterns), tqdm_class=_Bar
        )
    except Exception as error:  # The client lets through the errors of its HTTP library and of its Rust downloader.
        raise _failure(error, name, revision) from error
    return pathlib.Path(folder)
