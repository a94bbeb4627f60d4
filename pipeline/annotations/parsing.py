"""What the label parsers share."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pipeline.core.errors import LabelError

#: Our exports carry this text, by which they are refused as truth.
MODEL_LABELLED = "model-labelled by lookonce"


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
    except (ValueError, TypeError, AttributeError, LookupError, SyntaxError) as error:
        raise LabelError(f"{where}: {error}. It should be {expected}.") from error


def lines_of(data: bytes, where: str) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped and numbered from 1."""
    with parsing(where, "text"):
        lines = enumerate(data.decode("utf-8-sig").splitlines(), 1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


def load_json(data: bytes, where: str) -> Any:
    with parsing(where, "valid JSON"):
        return json.loads(data)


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
