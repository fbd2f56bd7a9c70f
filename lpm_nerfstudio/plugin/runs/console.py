"""A run and its terminal: all that it prints is logged, and when it ends early it says why and how to go on."""

import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import NoReturn, TextIO

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.shell import escape_unprintable

_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@contextmanager
def logged_to(path: Path) -> Iterator[None]:
    escape_unprintable()
    with redirect_stdout(_Tee(sys.stdout, path)):  # type: ignore[type-var]
        try:
            yield
        except UserError as error:
            _append(path, f"Error: {error}\n")
            raise
        except Exception:
            _append(path, traceback.format_exc())
            raise


def _append(path: Path, text: str) -> None:
    # A full disk is reported by the next checkpoint, and the log must not hide that message.
    with suppress(OSError), path.open("a", encoding="utf8", errors="backslashreplace") as file:
        file.write(text)


class _Tee:
    def __init__(self, terminal: TextIO, path: Path) -> None:
        self._terminal, self._path, self._unfinished = terminal, path, ""

    def write(self, text: str) -> int:
        with suppress(OSError):  # A run outlives its terminal, or the reader of its pipe.
            self._terminal.write(text)
            self._terminal.flush()
        # A progress bar rewrites its line many times. Only what is left of each line is kept.
        *lines, self._unfinished = (line.rpartition("\r")[2] for line in (self._unfinished + text).split("\n"))
        if lines:
            _append(self._path, "".join(_TERMINAL_CODES.sub("", line) + "\n" for line in lines))
        return len(text)

    def flush(self) -> None:
        """Every write has been flushed."""

    def __getattr__(self, name: str) -> object:
        return getattr(self._terminal, name)


@contextmanager
def deferred_signals() -> Iterator[list[signal.Signals]]:
    """Collects requests to stop, so that the run can end between two steps. Launchers often send the same one twice."""
    received: list[signal.Signals] = []
    # Windows has SIGBREAK in place of SIGHUP, which `nohup` asks to have ignored.
    hang_ups = [kind for kind in signal.Signals if kind.name in ("SIGHUP", "SIGBREAK")]
    kinds = [signal.SIGINT, signal.SIGTERM, *(kind for kind in hang_ups if signal.getsignal(kind) != signal.SIG_IGN)]
    usual = {kind: signal.signal(kind, lambda number, _: received.append(signal.Signals(number))) for kind in kinds}
    try:
        yield received
    finally:
        for kind, handler in usual.items():
            signal.signal(kind, handler)


def stop(kind: signal.Signals, how_to_resume: str) -> NoReturn:
    """With the status that a shell reports for a process that this signal ended."""
    print(f"Stopped by {kind.name}. {how_to_resume}".strip())
    raise SystemExit(128 + kind) from None


@contextmanager
def explained_endings(run: Path, how_to_resume: Callable[[], str] = str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        stop(signal.SIGINT, how_to_resume())
    except OSError as error:
        raise UserError(
            f"Cannot write the run in {run}: {error}. Free some space there, or choose another --output-dir. "
            f"{how_to_resume()}".strip()
        ) from None
    except UserError as error:
        raise UserError(f"{error} {how_to_resume()}".strip()) from None
