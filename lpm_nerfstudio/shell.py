"""Commands that are printed for the user to paste."""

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
