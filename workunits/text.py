"""Which characters are safe to show, in text that comes from a peer or a file."""

import re
import unicodedata

# Controls, invisible formatting such as right-to-left overrides, surrogates and line separators.
_UNSAFE_CATEGORIES = {"Cc", "Cf", "Cs", "Zl", "Zp"}
_JOINERS = "\u200c\u200d"  # Persian words and composed emoji need these.
_NOT_IN_XML = "\ufffe\uffff"
# A region's flag, such as Scotland's, is a black flag followed by invisible letters.
_FLAG_OR_UNUSUAL = re.compile("(\U0001f3f4[\U000e0030-\U000e007a]{1,7}\U000e007f)|[^ -~]")


def is_unsafe(letter: str) -> bool:
    unsafe = unicodedata.category(letter) in _UNSAFE_CATEGORIES or letter in _NOT_IN_XML
    return unsafe and letter not in _JOINERS


def printable(text: str) -> str:
    """Blank out unsafe characters: a peer's text reaches terminals, logs and databases."""
    return _FLAG_OR_UNUSUAL.sub(lambda m: " " if not m[1] and is_unsafe(m[0]) else m[0], text)
