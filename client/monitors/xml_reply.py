"""Writes XML as BOINC's parser needs it: one tag a line, and no space within an empty tag."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias
from xml.sax.saxutils import escape

from workunits.text import printable

# A list repeats its tag. True is an empty tag, and False or None leaves the tag out.
Content: TypeAlias = Mapping[str, "Value"] | tuple[Mapping[str, "Value"], ...]
Value: TypeAlias = str | float | bool | Content | Sequence[Mapping[str, "Value"]] | None

_MOST_TEXT_BYTES = 2000


def encode(content: Content) -> bytes:
    return "".join(f"{line}\n" for line in _lines(content)).encode()


def _lines(content: Content) -> Iterator[str]:
    """A tuple of mappings keeps its order, for a reply in which tags of several kinds alternate."""
    for part in [content] if isinstance(content, Mapping) else content:
        for tag, value in part.items():
            for one in value if isinstance(value, list) else [value]:
                yield from _element(tag, one)


def _element(tag: str, value: Value) -> Iterator[str]:
    if value is True:
        yield f"<{tag}/>"
    elif isinstance(value, str):
        text = printable(value).encode()[:_MOST_TEXT_BYTES].decode(errors="ignore")
        yield f"<{tag}>{escape(text)}</{tag}>"
    elif isinstance(value, int | float) and value is not False:
        yield f"<{tag}>{value:{'f' if isinstance(value, float) else 'd'}}</{tag}>"
    elif isinstance(value, Mapping | tuple):
        yield from (f"<{tag}>", *_lines(value), f"</{tag}>")
