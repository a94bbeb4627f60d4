"""Rules for the names that users give to classes and files."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache


@lru_cache(maxsize=65_536)
def class_key(name: str) -> str:
    """Classes match whatever their letter case and word separators: `TV_monitor`, `tv monitor`."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFC", name).casefold())


def distinct_classes(names: Iterable[str]) -> tuple[str, ...]:
    """The first spelling of each class, in order."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(class_key(name), name)
    return tuple(spellings.values())


def printable(name: str) -> str:
    """File names need not be UTF-8, but table cells must be. Stray bytes become `\\xNN`."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def counted(number: int, noun: str) -> str:
    plural = "" if number == 1 else "es" if noun.endswith(("x", "s")) else "s"
    return f"{number:,} {noun}{plural}"


def first_few(names: Iterable[str], most: int = 5) -> str:
    listed = list(names)
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
