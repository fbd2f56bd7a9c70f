"""What is printed to the user's shell: commands to paste, and text that it may be unable to encode."""

import io
import re
import shlex
import sys
from collections.abc import Iterable


def command_line(words: Iterable[object]) -> str:
    """Quoted for this platform's shell. On Windows, double quotes are what cmd and PowerShell both understand."""
    if sys.platform != "win32":
        return shlex.join(map(str, words))
    return " ".join(word if re.fullmatch(r"[\w./\\:=+-]+", word) else f'"{word}"' for word in map(str, words))


def pip_command(*arguments: str) -> str:
    return command_line([sys.executable, "-m", "pip", *arguments])


def escape_unprintable() -> None:
    """Output that Windows sends to a file or a pipe has no emoji, and a file's name need not be Unicode."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
