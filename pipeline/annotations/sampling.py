"""Telling what a folder's XML, JSON or text files are from a few, since there may be millions."""

import re
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from enum import Enum, auto

from pipeline.annotations import cvat, voc
from pipeline.annotations.labelme import is_labelme
from pipeline.annotations.parsing import speaks_of_shapes, xml_root
from pipeline.core.errors import StorageError
from pipeline.core.kinds import suffix_of
from pipeline.core.limits import MAX_IMAGE_BYTES
from pipeline.core.threads import threaded_map
from pipeline.storage.archives import Member

_SAMPLE = 8


class Form(Enum):
    DATA_SET = auto()  # the labels of many images
    ONE_IMAGE = auto()
    FOREIGN = auto()  # labels in a format that is not read
    OTHER = auto()


def forms_of(
    paths: Sequence[str], files: Mapping[str, Member], group_of: Callable[[str], Hashable]
) -> dict[str, Form]:
    """Each file's form. Those not looked at are taken to be like the others of their group."""

    def look_at(some: Iterable[str]) -> dict[str, Form]:
        chosen = list(some)
        # A shard's members, which have no version, share one open file and so one thread.
        threads = threaded_map if any(files[path].version for path in chosen) else map
        return dict(zip(chosen, threads(lambda p: _form_of(p, files[p]), chosen), strict=True))

    groups = defaultdict(list)
    for path in paths:
        groups[group_of(path)].append(path)
    forms = look_at(path for group in groups.values() for path in _spread(group, files))
    for group in groups.values():
        seen = {forms[path] for path in group if path in forms}
        rest = [path for path in group if path not in forms]
        likeliest = next(form for form in Form if form in seen)
        forms |= look_at(rest) if likeliest is Form.DATA_SET else dict.fromkeys(rest, likeliest)
    return {path: forms[path] for path in paths}


def _spread(paths: list[str], files: Mapping[str, Member]) -> set[str]:
    """The smallest, the largest and some between: files of two kinds seldom have one size."""
    by_size = sorted(paths, key=lambda path: files[path].size)
    return {by_size[step * (len(paths) - 1) // (_SAMPLE - 1)] for step in range(_SAMPLE)}


def _form_of(path: str, member: Member) -> Form:
    if member.size > MAX_IMAGE_BYTES:
        return Form.DATA_SET
    try:
        data = member.read()
    except StorageError:
        return Form.ONE_IMAGE  # so that whoever reads it for its image meets the fault
    if suffix_of(path) == "txt":
        return _form_of_text(data)
    if suffix_of(path) == "xml":
        root = xml_root(data)
        if root in (voc.ROOT, cvat.ROOT, ""):
            return Form.DATA_SET if root == cvat.ROOT else Form.ONE_IMAGE
    elif is_labelme(data):
        return Form.ONE_IMAGE
    elif b'"images"' in data and b'"annotations"' in data:
        return Form.DATA_SET
    return Form.FOREIGN if speaks_of_shapes(data) else Form.OTHER


def _form_of_text(data: bytes) -> Form:
    """YOLO's rows, rows of other numbers, or words such as a caption."""
    fields = re.split(rb"[\s,;]+", data.removeprefix(BOM_UTF8).strip().partition(b"\n")[0].strip())
    numbers = [float(field) for field in fields if re.fullmatch(rb"-?\d*\.?\d+", field)]
    if len(numbers) < max(4, len(fields) - 2):
        return Form.OTHER
    return Form.ONE_IMAGE if fields[0].isdigit() and max(numbers[1:]) <= 2 else Form.FOREIGN
