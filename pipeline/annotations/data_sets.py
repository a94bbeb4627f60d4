"""Reading a file that may hold the labels of many images, in whichever format it is."""

import re
from dataclasses import dataclass, field

from pipeline.annotations import csv_boxes, hugging_face
from pipeline.annotations.account import Note
from pipeline.annotations.candidates import Rank, read_limited
from pipeline.annotations.class_lists import ClassLists
from pipeline.annotations.coco import CocoFile, is_coco, parse_coco
from pipeline.annotations.cvat import parse_cvat
from pipeline.annotations.label_studio import is_label_studio, parse_label_studio
from pipeline.annotations.labelme import is_labelme
from pipeline.annotations.parsing import load_json, speaks_of_shapes
from pipeline.annotations.shapes import LabelEntry
from pipeline.core.kinds import suffix_of
from pipeline.core.limits import MAX_DATASET_LABEL_BYTES, MIB
from pipeline.storage import name_of
from pipeline.storage.archives import Member

TABLE_SUFFIXES = ("csv", "tsv", "jsonl", "ndjson")
_LABEL_FILE_NAME = re.compile(r"annot|coco|instances|label", re.IGNORECASE)
_LABEL_TABLE_NAME = re.compile(r"annot|label|box|detect|metadata|train|val|test", re.IGNORECASE)
_LARGE_TABLE = 16 * MIB  # one of another name and above this size is not even looked at


@dataclass(frozen=True)
class DataSetFile:
    rank: Rank | None  # None for labels in a format that is not read
    entries: list[LabelEntry] = field(default_factory=list)
    coco: CocoFile | None = None
    note: Note | None = None


FOREIGN = DataSetFile(None, note=Note.FOREIGN)
LABELME = DataSetFile(Rank.LABELME)  # of one image after all, and read when that image is


def read_data_set(
    path: str, member: Member, where: str, named: bool, class_lists: ClassLists
) -> DataSetFile | None:
    """None for a file that has nothing to do with labels."""
    suffix, name = suffix_of(path), name_of(path)
    is_table = suffix in TABLE_SUFFIXES
    expected = named or bool((_LABEL_TABLE_NAME if is_table else _LABEL_FILE_NAME).search(name))
    if not expected and member.size > (_LARGE_TABLE if is_table else MAX_DATASET_LABEL_BYTES):
        return None
    data = read_limited(member, where, MAX_DATASET_LABEL_BYTES)
    if suffix == "xml":
        entries = parse_cvat(data, where)
        return DataSetFile(Rank.CVAT, entries) if entries else FOREIGN
    if suffix == "json":
        return _read_json(data, where, expected)
    if suffix in ("csv", "tsv"):
        return _read_csv(data, where, class_lists)
    plain = data.replace(b"\0", b"")
    if b'"objects"' not in plain or b'"file_name"' not in plain:
        return FOREIGN if speaks_of_shapes(data) else None
    names = class_lists.for_metadata(path)
    entries = hugging_face.parse_metadata(data, where, names)
    return DataSetFile(Rank.HUGGING_FACE, entries, note=numbered(entries) if not names else None)


def numbered(entries: list[LabelEntry]) -> Note | None:
    """A note, if the classes are bare numbers."""
    objects = (found for entry in entries if entry.truth for found in entry.truth.objects)
    return Note.NUMBERED if any(found.class_name.isdigit() for found in objects) else None


def _read_csv(data: bytes, where: str, class_lists: ClassLists) -> DataSetFile | None:
    if not csv_boxes.may_hold_boxes(data):
        return None
    try:
        entries = csv_boxes.parse_csv(data, where, class_lists.codes() if b"/m/" in data else {})
    except csv_boxes.ScoredError:
        return DataSetFile(None, note=Note.SCORED)
    return DataSetFile(Rank.CSV, entries) if entries else FOREIGN


def _read_json(data: bytes, where: str, expected: bool) -> DataSetFile | None:
    if is_labelme(data):
        return LABELME
    has_shapes = speaks_of_shapes(data)
    if not (expected or has_shapes or b'"annotations"' in data or b'"predictions"' in data):
        return None
    content = load_json(data, where)
    if is_label_studio(content):
        return DataSetFile(Rank.JSON, parse_label_studio(content, where))
    if is_coco(content):
        coco = parse_coco(content, where)
        return DataSetFile(Rank.JSON, coco.entries, coco)
    return FOREIGN if has_shapes else None
