"""The command line's entry: it picks the command, and turns what goes wrong into one line and an exit status."""

import errno
import gc
import os
import signal
import sys
from collections.abc import Sequence

from absl.flags import Error as FlagError
from absl.flags import FlagValues, UnrecognizedFlagError

from ...configs.base import suggestion
from ...configs.extras import MissingExtra
from . import flags
from .evaluate import evaluate
from .generate import generate
from .inspect import inspect
from .terminal import tell
from .transcribe import transcribe

USAGE = """usage: decodax generate MODEL [TEXT...] [flags]
       decodax evaluate MODEL --source=FILE --reference=FILE [flags]
       decodax transcribe MODEL FILE... [--format=text|jsonl|srt|vtt] [flags]
       decodax inspect MODEL TEXT --output=FILE.png|FILE.svg [flags]

MODEL is a folder or a Hugging Face id. generate reads its TEXT arguments, or else --input or standard input.
Search flags that are not given come from the checkpoint. Put -- before a text that starts with a dash.
"""
COMMANDS = {"generate": generate, "evaluate": evaluate, "transcribe": transcribe, "inspect": inspect}
FAILED = 1
MISTAKE = 2
INTERRUPTED = 130
CLOSED = 141
TERMINATED = 143
_NOT_THE_USERS_FAULT = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a command as Ctrl-C does: with whole answers, and word of how many."""


def _terminate(*_: object) -> None:
    raise _Terminated


def _complain(message: str, error: BaseException) -> None:
    tell("; ".join([message, *getattr(error, "__notes__", ())]))


def _print_help(values: FlagValues) -> None:
    _module_heading, _, listing = values.get_help(include_special_flags=False).partition(":\n")
    print(USAGE, listing, sep="\n", flush=True)


def _dispatch(arguments: Sequence[str], values: FlagValues) -> int:
    _program, *words = values(["decodax", *arguments])
    if values.help:
        _print_help(values)
        return 0
    if words and words[0] not in COMMANDS:
        raise ValueError(f"there is no command {words[0]!r}; {suggestion(words[0], COMMANDS)}")
    if len(words) < 2:
        raise ValueError(f"usage: decodax {'|'.join(words or COMMANDS)} MODEL ...; see --help")
    command, model, *texts = words
    flags.check_command(command, values)
    return COMMANDS[command](model, texts, values)


def run(arguments: Sequence[str]) -> int:
    """Runs the command that the arguments name, and returns its exit status."""
    values = flags.define()
    try:
        return _dispatch(arguments, values)
    except UnrecognizedFlagError as error:
        _complain(f"there is no flag --{error.flagname}; {suggestion(error.flagname, values)}", error)
        return MISTAKE
    except BrokenPipeError:
        # Python would otherwise complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CLOSED
    except (FlagError, ValueError, OSError, MissingExtra) as error:
        _complain(str(error), error)
        return FAILED if getattr(error, "errno", None) in _NOT_THE_USERS_FAULT else MISTAKE
    except KeyboardInterrupt as error:
        _complain("interrupted", error)
        return TERMINATED if isinstance(error, _Terminated) else INTERRUPTED


def main() -> None:
    # The hub's client logs every retry, and a download that fails has a line of ours.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # Importing and tracing make a million objects that stay. Searching them for cycles, at exit too, costs a fifth.
    gc.set_threshold(100_000)
    signal.signal(signal.SIGTERM, _terminate)
    status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
