"""Telling which of a manifest's columns names the images."""

import re
from collections.abc import Sequence

import pyarrow as pa

from pipeline.core.errors import UsageError
from pipeline.core.kinds import Kind, kind_of
from pipeline.core.names import first_few
from pipeline.storage.addresses import is_url

_USUAL_NAME = re.compile(
    r"(image|img|photo|picture|video|file)(url|uri|path|link|file|filename|name|location)?s?"
    r"|(url|uri|path|sourceref)s?"
)
_GLANCE = 200  # values


def is_usual_name(name: str) -> bool:
    return bool(_USUAL_NAME.fullmatch(_plain(name)))


def is_called(name: str, wanted: str) -> bool:
    return _plain(name) == _plain(wanted)


def looks_like_place(text: str) -> bool:
    return is_url(text.strip()) or _has_known_suffix(text)


def image_column(table: pa.Table, asked: str | None, where: str) -> str:
    """A column whose name and values both fit is best, then one whose values do."""
    names = table.column_names
    values = {
        n: table[n].drop_null()[:_GLANCE].to_pylist() for n in names if is_text(table[n].type)
    }
    if asked is not None:
        found = [asked] if asked in names else [n for n in names if is_called(n, asked)]
        if len(found) != 1:
            raise UsageError(f"{where} has no column `{asked}`. It has {first_few(names, 20)}.")
        if found[0] not in values:
            raise UsageError(f"The column `{asked}` of {where} does not hold paths or URLs.")
        return found[0]

    def mostly(fits: Sequence[bool]) -> bool:
        return sum(fits) > len(fits) / 2

    places = [n for n, own in values.items() if mostly([looks_like_place(v) for v in own if v])]
    files = [n for n in places if mostly([_has_known_suffix(v) for v in values[n] if v])]
    usual = [name for name in values if is_usual_name(name)]
    fitting = [name for name in places if name in usual] or places or usual
    if set(fitting).isdisjoint(files):  # such as a page's `url` beside a `thumbnail`
        fitting = fitting + files
    if not fitting:
        raise UsageError(
            f"No column of {where} looks like paths or URLs of images. "
            f"Name one with --image-column: it has {first_few(names, 20)}."
        )
    if len(fitting) > 1:
        raise UsageError(
            f"In {where}, any of the columns {', '.join(fitting)} may name the images. "
            "Pick one with --image-column."
        )
    return fitting[0]


def is_text(kind: pa.DataType) -> bool:
    plain = kind.value_type if pa.types.is_dictionary(kind) else kind
    return plain in (pa.string(), pa.large_string(), pa.string_view())


def _has_known_suffix(text: str) -> bool:
    path = text.strip().partition("?")[0] if "://" in text else text.strip()
    return kind_of(path) not in (Kind.OTHER, Kind.UNNAMED)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()
