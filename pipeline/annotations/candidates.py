"""One image's labels before they are paired with it, and reading them afterwards."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from pipeline.annotations.account import LabelAccount, Note
from pipeline.annotations.labelme import parse_labelme
from pipeline.annotations.voc import parse_voc
from pipeline.annotations.yolo import ClassList, parse_yolo
from pipeline.core.errors import DeniedError, LabelError
from pipeline.core.kinds import suffix_of
from pipeline.core.limits import MAX_IMAGE_BYTES, MAX_IMAGE_LABEL_BYTES, MIB
from pipeline.core.records import Truth
from pipeline.storage.archives import Member


class Rank(IntEnum):
    """Where an image is labelled in several formats, the highest wins."""

    DOUBTFUL = 0  # XML that is most likely a camera's or a catalogue's
    RAW_TEXT = 1  # text in annotations/, where converters to YOLO leave what they read
    CSV = 2
    HUGGING_FACE = 3
    LABELME = 4
    CVAT = 5
    YOLO = 6
    JSON = 7  # COCO and Label Studio
    VOC = 8


@dataclass(frozen=True, slots=True)
class LabelFile:
    """One image's VOC, YOLO or LabelMe file, not yet read."""

    where: str
    member: Member
    named: bool  # by the user, so a fault in it is an error
    classes: ClassList | None = None  # set for YOLO

    @property
    def version(self) -> str:
        return self.member.version + (self.classes.version if self.classes else "")


Label = Truth | LabelFile


class Candidate(NamedTuple):
    """One image's labels, and the image paths that they may describe, likeliest first."""

    label: Label
    origin: str  # the file that holds them
    targets: tuple[str, ...]
    rank: Rank


def read_label(label: Label | None, account: LabelAccount | None = None) -> Truth | None:
    """None if the file holds no labels, or is unreadable and was never named by the user."""
    if not isinstance(label, LabelFile):
        return label
    try:
        return _parse(label, account or LabelAccount())
    except (LabelError, DeniedError) as error:
        if label.named:
            raise
        if account:
            account.note(Note.UNREADABLE, str(error))
        return None


def read_limited(member: Member, where: str, limit: int) -> bytes:
    if member.size > limit:
        raise LabelError(f"{where} is larger than {limit // MIB} MiB. Split it, or move it away.")
    return member.read()


def _parse(file: LabelFile, account: LabelAccount) -> Truth | None:
    if suffix_of(file.where) == "json":  # LabelMe keeps a copy of the picture in it
        entry = parse_labelme(read_limited(file.member, file.where, MAX_IMAGE_BYTES), file.where)
        if entry:
            account.note_skipped(entry.skipped, file.where, entry.truth is None)
        return entry.truth if entry else None
    data = read_limited(file.member, file.where, MAX_IMAGE_LABEL_BYTES)
    if file.classes:
        return parse_yolo(data, file.where, file.classes)
    return parse_voc(data, file.where)
