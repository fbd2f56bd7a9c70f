"""A run that ends early says why and how to go on. Signals end it between two steps, where it can be saved."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from lpm_nerfstudio.errors import UserError


@contextmanager
def deferred_signals() -> Iterator[list[signal.Signals]]:
    """Collects the requests to stop. A repeated one changes nothing, since launchers often send two."""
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
