"""How long work tells whoever is watching."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Advance = Callable[[int], None]
Tracker = Callable[[str, int], AbstractContextManager[Advance]]  # given a task's name and bytes


@contextmanager
def untracked(task: str, total_bytes: int) -> Iterator[Advance]:
    yield lambda count: None
