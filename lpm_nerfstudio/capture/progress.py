"""Long work, shown as it goes and spread over as many threads as torch may use."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

from lpm_nerfstudio.render.threads import most_threads

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextmanager
def counting(title: str, total: int | None) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and what moves it on by one."""
    console = Console()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(title, total=total)
        yield lambda: progress.advance(task)


def shown(items: Iterable[Item], title: str, total: int | None) -> Iterator[Item]:
    with counting(title, total) as advance:
        for item in items:
            yield item
            advance()


def in_parallel(work: Callable[[Item], Result], items: Sequence[Item], title: str) -> list[Result]:
    pool = ThreadPoolExecutor(most_threads())
    try:
        return list(shown(pool.map(work, items), title, len(items)))
    finally:
        pool.shutdown(cancel_futures=True)  # An error or Ctrl-C does not wait for the rest.
