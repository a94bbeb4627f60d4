"""What the label parsers share."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from pipeline.core.errors import LabelError

#: Our exports carry this text, by which they are refused as truth.
MODEL_LABELLED = "model-labelled by lookonce"

_MALFORMED = (ValueError, TypeError, AttributeError, LookupError, SyntaxError, ArithmeticError)
_GLANCE = 1 << 18
_SHAPE_WORDS = re.compile(
    rb"""["<](annotations?|bbox(es)?|b_box|box(es|2d)?|bounding_?box(es)?|bndbox|x_?min|"""
    rb"""polygons?|shapes|shape_attributes|exterior|rectanglelabels|keypoints)("\s*:|[ >])""",
    re.IGNORECASE,
)


@contextmanager
def parsing(where: str, expected: str) -> Iterator[None]:
    """Turn whatever a malformed file raises into a message that names it."""
    try:
        yield
    except UnicodeError as error:
        raise LabelError(f"{where} is not UTF-8 text. Save it as UTF-8.") from error
    except KeyError as error:
        raise LabelError(f"{where} lacks {error}. It should be {expected}.") from error
    except RecursionError as error:
        raise LabelError(f"{where} is nested too deeply. It should be {expected}.") from error
    except _MALFORMED as error:
        raise LabelError(f"{where}: {error}. It should be {expected}.") from error


def lines_of(data: bytes, where: str) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped and numbered from 1."""
    with parsing(where, "text"):
        lines = enumerate(data.decode("utf-8-sig").splitlines(), 1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


def load_json(data: bytes, where: str) -> Any:
    with parsing(where, "valid JSON"):
        return json.loads(data)


def parse_xml(data: bytes, where: str) -> Element:
    """Parse with names in lower case. Entities are refused, since they can expand without end."""

    def refuse_entities(*_declaration: object) -> None:
        raise LabelError(f"{where} declares XML entities. Remove its <!DOCTYPE> section.")

    def start(tag: str, attributes: dict[str, str]) -> None:
        builder.start(tag.lower(), attributes and {k.lower(): v for k, v in attributes.items()})

    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler = start
    parser.EndElementHandler = lambda tag: builder.end(tag.lower())
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = refuse_entities
    try:
        parser.Parse(data.lstrip(), True)
    except expat.ExpatError as error:
        data.decode()  # an old code page is the likeliest cause, and has a message of its own
        raise ValueError(str(error)) from error
    except (ValueError, LookupError) as error:
        raise LabelError(
            f"{where} declares an encoding that cannot be read. Save and declare it as UTF-8."
        ) from error
    return builder.close()


def xml_root(data: bytes) -> str:
    """The first tag in lower case, even of a damaged file. Empty if there is none."""
    start = re.sub(rb"<!--.*?-->", b"", data[:8192].replace(b"\0", b""), flags=re.DOTALL)
    tag = re.search(rb"<([A-Za-z_][\w.:-]*)", start)
    return tag[1].decode().lower() if tag else ""


def speaks_of_shapes(data: bytes) -> bool:
    """Whether JSON or XML has a key or tag that label files have, near its start or its end."""
    return bool(_SHAPE_WORDS.search((data[:_GLANCE] + data[-_GLANCE:]).replace(b"\0", b"")))


def class_name_of(value: object) -> str:
    if name := "" if value is None else str(value).replace("\0", "").strip():
        return name
    raise ValueError("a shape has no class")


def number(value: Any) -> float:
    parsed = float(value)
    if not math.isfinite(parsed):
        raise ValueError(f"{value!r} is not a finite number")
    return parsed


def flag(value: object) -> bool:
    text = str(value or "0").strip().lower()
    if text in ("1", "1.0", "true", "yes"):
        return True
    if text in ("0", "0.0", "false", "no", "", "unspecified"):
        return False
    raise ValueError(f"{value!r} is neither 0 nor 1")
