"""Finding the labels among a set of files, reading as few of them as possible."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from pipeline.annotations import yolo
from pipeline.annotations.coco import is_coco, parse_coco
from pipeline.annotations.label_studio import is_label_studio, parse_label_studio
from pipeline.annotations.parsing import load_json
from pipeline.annotations.paths import ancestors_of, anchor_of, folder_of
from pipeline.annotations.voc import parse_voc
from pipeline.core.digest import fingerprint
from pipeline.core.errors import LabelError
from pipeline.core.kinds import Kind, kind_of, suffix_of, without_image_suffix, without_suffix
from pipeline.core.limits import MAX_DATASET_LABEL_BYTES, MAX_IMAGE_LABEL_BYTES, MIB
from pipeline.core.records import Truth
from pipeline.storage import name_of
from pipeline.storage.archives import Member

_COCO_WITHOUT_OBJECTS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
_LABEL_FILE_NAME = re.compile(r"annot|coco|instances|label", re.IGNORECASE)


class ClassList(NamedTuple):
    names: dict[int, str]
    model_labelled: bool
    version: str


@dataclass(frozen=True, slots=True)
class LabelFile:
    """One image's VOC or YOLO file, not yet read."""

    where: str
    member: Member
    classes: ClassList | None = None  # set for YOLO

    @property
    def version(self) -> str:
        return self.member.version + (self.classes.version if self.classes else "")


Label = Truth | LabelFile


class Candidate(NamedTuple):
    """A label, and the image paths that it may describe, likeliest first."""

    label: Label
    origin: str  # the file that holds it
    targets: tuple[str, ...]
    rank: int  # where an image is labelled in several formats, the highest wins


def read_label(label: Label | None) -> Truth | None:
    if not isinstance(label, LabelFile):
        return label
    data = read_limited(label.member, label.where, MAX_IMAGE_LABEL_BYTES)
    if label.classes is None:
        return parse_voc(data, label.where)
    return yolo.parse_yolo(data, label.where, label.classes.names, label.classes.model_labelled)


def read_limited(member: Member, where: str, limit: int) -> bytes:
    if member.size > limit:
        raise LabelError(f"{where} is larger than {limit // MIB} MiB. Split it, or move it away.")
    return member.read()


class Discovery:
    """The labels among `files`. `prefix` turns one of their paths into a name for messages."""

    def __init__(self, files: Mapping[str, Member], prefix: str = "", named: bool = False) -> None:
        self.files, self.prefix = files, prefix
        self.remarks: Counter[str] = Counter()
        self.image_ids: dict[str, str] = {}
        self.categories: dict[str, str] = {}
        self._named = named  # the user said that these are labels, so doubts are errors
        self._images = {without_suffix(path) for path in files if kind_of(path) is Kind.IMAGE}
        self._class_lists: dict[str, list[str]] = {}
        for path in files:
            if yolo.may_list_classes(name_of(path)):
                self._class_lists.setdefault(folder_of(path), []).append(path)
        self._classes_in = cache(self._read_class_list)
        self.candidates = [*self._voc(), *self._yolo(), *self._json()]

    def _with_suffix(self, suffix: str) -> list[str]:
        return [path for path in self.files if suffix_of(path) == suffix]

    def _voc(self) -> Iterator[Candidate]:
        for path in self._with_suffix("xml"):
            label = LabelFile(self.prefix + path, self.files[path])
            yield Candidate(label, path, (without_suffix(path),), rank=2)

    def _yolo(self) -> Iterator[Candidate]:
        texts = [p for p in self._with_suffix("txt") if not yolo.may_list_classes(name_of(p))]
        anchors = {anchor_of(stem + ".jpg") for stem in self._images} if texts else set()
        for path in texts:
            target = without_suffix(path)
            has_image = anchor_of(target) in anchors
            if not has_image and (not self._named or _is_list_or_readme(path)):
                continue
            classes = next(filter(None, map(self._classes_in, ancestors_of(path))), None)
            if classes:
                label = LabelFile(self.prefix + path, self.files[path], classes)
                yield Candidate(label, path, (target,), rank=0)
            elif (
                "labels" in path.lower().split("/")[-3:-1]
                and without_image_suffix(target) not in self._images
            ):
                raise LabelError(
                    f"{self.prefix}{path} has no class list. "
                    "Put a data.yaml or classes.txt in its folder or one above."
                )
            else:  # most likely captions
                self.remarks[
                    "a .txt file was not read as YOLO labels, for want of a class list"
                ] += 1

    def _read_class_list(self, folder: str) -> ClassList | None:
        found = {}
        for path in self._class_lists.get(folder, []):
            data = read_limited(self.files[path], self.prefix + path, MAX_IMAGE_LABEL_BYTES)
            if names := yolo.parse_class_list(data, self.prefix + path):
                ours = yolo.is_our_export(data)
                found[path] = ClassList(names, ours, fingerprint(names, ours))
        if len({fingerprint(classes.names) for classes in found.values()}) > 1:
            paths = " and ".join(self.prefix + path for path in found)
            raise LabelError(f"{paths} list different classes. Keep one of them.")
        return max(found.values(), key=lambda classes: classes.model_labelled, default=None)

    def _json(self) -> Iterator[Candidate]:
        for path in self._with_suffix("json"):
            name = name_of(path).lower()
            is_metadata = without_image_suffix(without_suffix(path)) in self._images
            if is_metadata or (name.startswith(_COCO_WITHOUT_OBJECTS) and len(self.files) > 1):
                continue
            subset = without_suffix(name).removeprefix("instances_")
            for file_name, truth in self._read_json(path).items():
                places = [file_name, f"{subset}/{file_name}", name_of(file_name)]
                if self._named:
                    places = places[:1]
                folder = folder_of(path)
                targets = tuple(f"{folder}/{place}" if folder else place for place in places)
                yield Candidate(truth, path, targets, rank=1)

    def _read_json(self, path: str) -> dict[str, Truth]:
        where, member = self.prefix + path, self.files[path]
        expected = self._named or _LABEL_FILE_NAME.search(name_of(path))
        if member.size > MAX_DATASET_LABEL_BYTES and not expected:
            return {}
        data = read_limited(member, where, MAX_DATASET_LABEL_BYTES)
        if not expected and b'"annotations"' not in data and b'"predictions"' not in data:
            return {}
        content = load_json(data, where)
        if is_label_studio(content):
            return parse_label_studio(content, where)
        if not is_coco(content):
            return {}
        coco = parse_coco(content, where)
        self.image_ids |= coco.images
        self.categories |= coco.categories
        return coco.truths


def _is_list_or_readme(path: str) -> bool:
    name = name_of(path).lower()
    lists = ("train.txt", "val.txt", "valid.txt", "test.txt", "trainval.txt")
    return (
        name in lists
        or name.startswith(("readme", "license", "comp"))
        or "imagesets/" in path.lower()
    )
