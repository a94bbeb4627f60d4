"""Small JSON files that carry a format version."""

import json
from typing import Any

from pipeline.core.errors import LookonceError, UsageError
from pipeline.storage import files


def check_version(uri: str, found: int, supported: int) -> None:
    if found > supported:
        raise UsageError(
            f"{uri} has format version {found}, and this lookonce reads up to {supported}. "
            "Upgrade lookonce."
        )


def write_document(uri: str, version: int, content: dict[str, Any]) -> None:
    files.write(uri, json.dumps({"format_version": version, **content}, indent=1).encode() + b"\n")


def read_document(uri: str, version: int) -> dict[str, Any]:
    try:
        content = json.loads(files.read(uri))
        check_version(uri, content.pop("format_version"), version)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise LookonceError(
            f"{uri} is damaged, or is not the file that lookonce wrote. Restore or remake it."
        ) from error
    return content
