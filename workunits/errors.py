"""Errors meant for a person. Each message says what happened, where, and what to do."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

KeyPath = tuple[str | int, ...]


class MlcrunchError(Exception):
    """The work failed. A command that meets one exits with status 1."""


class InputError(MlcrunchError):
    """The input is wrong. A command that meets one exits with status 2."""


class FormatError(InputError):
    """A file is damaged, or is not of a format and version that this program reads."""


class SettingError(InputError, ValueError):
    """One value in a sweep or in the preferences is wrong.

    It knows the value's keys but no line: `Document.locating` adds that, where there is a file.
    """

    def __init__(self, path: KeyPath, problem: str) -> None:
        keys = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
        super().__init__(f"{keys.removeprefix('.')}: {problem}" if path else problem)
        self.path = path
        self.problem = problem


@contextmanager
def under(*keys: str | int) -> Iterator[None]:
    """Place any input error from the block under these keys."""
    try:
        yield
    except SettingError as error:
        raise SettingError(keys + error.path, error.problem) from None
    except InputError as error:
        raise SettingError(keys, str(error)) from None


def suggest(word: object, choices: Iterable[str]) -> str:
    """The remedy for a word that is not among the choices."""
    choices = sorted(choices)
    if ":" in str(word) and str(word).partition(":")[0] in choices:
        return "Put a space after the colon."
    if close := difflib.get_close_matches(str(word), choices, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(choices[:30])}." if choices else "There is none to choose."
