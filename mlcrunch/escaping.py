"""Escapes all that the command line prints, so that no file or server can control the terminal.

Commands need not escape anything themselves: standard output and standard error are wrapped.
"""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO, cast

from workunits.text import is_unsafe

_UNUSUAL = re.compile(r"[^ -~\n\t]")


def escaped(text: str) -> str:
    """The escapes are JSON's, so that printed JSON and quoted YAML keep their meaning."""
    return _UNUSUAL.sub(lambda found: _escape(found) if is_unsafe(found[0]) else found[0], text)


def one_line(text: str) -> str:
    """Escape line breaks too, in text that has none of its own, such as an error or a cell."""
    return escaped(text).replace("\n", r"\n")


def _escape(found: re.Match[str]) -> str:
    return json.dumps(found[0])[1:-1]


class _EscapingStream:
    """It has no `buffer`, through which click would write around it."""

    def __init__(self, stream: TextIO) -> None:
        self.unescaped, self.encoding = stream, stream.encoding
        self.flush, self.isatty, self.fileno = stream.flush, stream.isatty, stream.fileno

    def write(self, text: str) -> int:
        try:
            self.unescaped.write(escaped(text))
        except UnicodeEncodeError:
            self.unescaped.write(_UNUSUAL.sub(_escape, text))
        return len(text)


@contextmanager
def escaping_output() -> Iterator[None]:
    # A stream is None if the program was started without it.
    out, err = (cast(TextIO, s and _EscapingStream(s)) for s in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        yield


def unescaped_stdout() -> TextIO:
    """For the console that draws colours and bars. It must escape the text between them."""
    return getattr(sys.stdout, "unescaped", sys.stdout)
