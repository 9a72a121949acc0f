"""The command line's entry: it picks the command, and turns what goes wrong into one line and an exit status."""

import errno
import os
import sys
from collections.abc import Sequence

from absl.flags import Error as FlagError
from absl.flags import UnrecognizedFlagError

from ...configs.base import suggestion
from ...configs.extras import MissingExtra
from . import flags
from .commands import COMMANDS

USAGE = """usage: decodax generate MODEL [TEXT...] [flags]
       decodax evaluate MODEL --source=FILE --reference=FILE [flags]
       decodax inspect MODEL TEXT --output=FILE.png|FILE.svg [flags]

MODEL is a folder or a Hugging Face id. generate reads its TEXT arguments, or else --input or standard input.
Search flags that are not given come from the checkpoint. Put -- before a text that starts with a dash.
"""
FAILED, MISTAKE, INTERRUPTED, CLOSED = 1, 2, 130, 141
_NOT_THE_USERS_FAULT = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


def _complain(message: object, error: BaseException, status: int) -> int:
    line = "; ".join([str(message), *getattr(error, "__notes__", ())])
    print("decodax:", *line.split("\n"), file=sys.stderr)
    return status


def run(arguments: Sequence[str]) -> int:
    """The exit status."""
    values = flags.define()
    try:
        _, *words = values(["decodax", *arguments])
        if values.help:
            print(USAGE, values.get_help(include_special_flags=False).partition(":\n")[2], sep="\n", flush=True)
            return 0
        if words and words[0] not in COMMANDS:
            raise ValueError(f"there is no command {words[0]!r}; {suggestion(words[0], COMMANDS)}")
        if len(words) < 2:
            raise ValueError(f"usage: decodax {'|'.join(words or COMMANDS)} MODEL ...; see --help")
        flags.check_command(words[0], values)
        return COMMANDS[words[0]](words[1], words[2:], values)
    except UnrecognizedFlagError as error:
        return _complain(f"there is no flag --{error.flagname}; {suggestion(error.flagname, values)}", error, MISTAKE)
    except BrokenPipeError:
        # Python would otherwise complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CLOSED
    except (FlagError, ValueError, OSError, MissingExtra) as error:
        return _complain(error, error, FAILED if getattr(error, "errno", None) in _NOT_THE_USERS_FAULT else MISTAKE)
    except KeyboardInterrupt as error:
        return _complain("interrupted", error, INTERRUPTED)


def main() -> None:
    sys.exit(run(sys.argv[1:]))
