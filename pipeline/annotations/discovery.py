"""Finding the labels among a set of files, reading as few of them as possible."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property

from pipeline.annotations import yolo
from pipeline.annotations.account import LabelAccount, Note
from pipeline.annotations.candidates import Candidate, LabelFile, Rank
from pipeline.annotations.class_lists import ClassLists
from pipeline.annotations.data_sets import LABELME, TABLE_SUFFIXES, DataSetFile, read_data_set
from pipeline.annotations.paths import Anchor, anchor_of, folder_of, places_beside, places_of
from pipeline.annotations.sampling import Form, forms_of
from pipeline.core.errors import LabelError, StorageError
from pipeline.core.kinds import Kind, kind_of, suffix_of, without_image_suffix, without_suffix
from pipeline.storage import name_of
from pipeline.storage.archives import Member

_COCO_WITHOUT_OBJECTS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
_FOREIGN_SUFFIXES = ("tfrecord", "tfrecords", "record", "odgt", "geojson")
_TEXT_FOLDER = re.compile(r"labels?(_2|txt)?|obj_.+_data")  # YOLO's, KITTI's, DOTA's and CVAT's
_IMAGE_LISTS = ("train", "val", "valid", "validation", "test", "trainval", "default")


class Discovery:
    """The labels among `files`. `prefix` turns one of their paths into a name for messages.

    If the user `named` them as labels, a file that cannot be read is an error. Otherwise it is
    noted in `account`. `shard` is the name of the one shard that they all came from, if any.
    """

    def __init__(
        self, files: Mapping[str, Member], prefix: str = "", named: bool = False, shard: str = ""
    ) -> None:
        self.files, self.prefix = files, prefix
        self.account = LabelAccount()
        self.candidates: list[Candidate] = []
        self.image_ids: dict[str, str] = {}
        self.categories: dict[str, str] = {}
        self.class_lists = ClassLists(files, prefix)
        self._named, self._shard = named, shard
        self._by_suffix: dict[str, list[str]] = {}
        for path in files:
            self._by_suffix.setdefault(suffix_of(path), []).append(path)
        self._find_xml()
        self._find_yolo()
        self._find_json()
        for path in self._with_suffix(*TABLE_SUFFIXES):
            self._read(path)
        for path in self._with_suffix(*_FOREIGN_SUFFIXES):
            self.account.note(Note.FOREIGN, prefix + path)

    def _add_entries(self, path: str, file: DataSetFile) -> None:
        if file.note:
            self.account.note(file.note, self.prefix + path)
        if file.rank is None:
            return
        self.account.files += 1
        self.account.entries += len(file.entries)
        if file.coco:
            self.image_ids |= file.coco.images
            self.categories |= file.coco.categories
        name = without_suffix(name_of(path)).lower()
        subset = name.removeprefix("instances_") if name.startswith("instances_") else ""
        subset = subset if self._named else subset or name
        folder = folder_of(path)
        for entry in file.entries:
            where = f"{entry.image} in {self.prefix}{path}"
            self.account.note_skipped(entry.skipped, where, entry.truth is None)
            if entry.truth is not None:
                targets = places_of(entry.image, entry.subset or subset, folder, self._named)
                if self._shard:
                    targets += tuple(t.removeprefix(self._shard + "/") for t in targets)
                self.candidates.append(Candidate(entry.truth, path, targets, file.rank))

    @cached_property
    def _image_stems(self) -> set[str]:
        return {without_suffix(path) for path in self.files if kind_of(path) is Kind.IMAGE}

    @cached_property
    def _image_anchors(self) -> set[Anchor]:
        return {anchor_of(stem + ".jpg") for stem in self._image_stems}

    @cached_property
    def _image_names(self) -> set[str]:
        return {anchor[-1] for anchor in self._image_anchors}

    def _lies_beside_image(self, path: str) -> bool:
        return without_image_suffix(without_suffix(path)) in self._image_stems

    def _with_suffix(self, *suffixes: str) -> Iterator[str]:
        return (path for suffix in suffixes for path in self._by_suffix.get(suffix, []))

    def _find_xml(self) -> None:
        paths = list(self._with_suffix("xml"))
        forms = forms_of(paths, self.files, lambda p: (folder_of(p), self._lies_beside_image(p)))
        for path, form in forms.items():
            if form is Form.DATA_SET:
                self._read(path)
            elif form is Form.FOREIGN:
                self.account.note(Note.FOREIGN, self.prefix + path)
            else:
                self._add_file(path, Rank.VOC if form is Form.ONE_IMAGE else Rank.DOUBTFUL)

    def _find_json(self) -> None:
        paths = list(self._with_suffix("json"))
        forms = forms_of(list(filter(self._lies_beside_image, paths)), self.files, folder_of)
        has_instances = any(name_of(path).lower().startswith("instances_") for path in paths)
        for path in paths:
            form = forms.get(path, Form.DATA_SET)
            if name_of(path).lower().startswith(_COCO_WITHOUT_OBJECTS) and len(self.files) > 1:
                form = Form.OTHER if has_instances else Form.FOREIGN
            if form is Form.DATA_SET:
                self._read(path)
            elif form is Form.ONE_IMAGE:
                self._add_file(path, Rank.LABELME)
            elif form is Form.FOREIGN:
                self.account.note(Note.FOREIGN, self.prefix + path)

    def _find_yolo(self) -> None:
        unlisted = []
        for path in self._with_suffix("txt"):
            if yolo.may_list_classes(name_of(path)):
                continue
            folders = path.lower().split("/")[-3:-1]
            in_labels = any(_TEXT_FOLDER.fullmatch(folder) for folder in folders)
            if not self._has_image(path) and (
                _is_list_or_readme(path) or not (self._named or in_labels or self._may_stray(path))
            ):
                continue
            try:
                classes = self.class_lists.nearest(path)
                if not classes and "labels" in folders and not self._lies_beside_image(path):
                    raise self._no_class_list(path)
            except (LabelError, StorageError) as error:
                self._cannot_read(error)
                continue
            if classes:
                is_raw = "annotations" in folders and not in_labels
                self._add_file(path, Rank.RAW_TEXT if is_raw else Rank.YOLO, classes)
            else:
                unlisted.append(path)
        for path, form in forms_of(unlisted, self.files, folder_of).items():
            if form is Form.ONE_IMAGE:
                self.account.note(Note.UNREADABLE, str(self._no_class_list(path)))
            elif form is Form.FOREIGN:
                self.account.note(Note.FOREIGN, self.prefix + path)

    def _has_image(self, path: str) -> bool:
        return any(anchor_of(place) in self._image_anchors for place in places_beside(path))

    def _may_stray(self, path: str) -> bool:
        """Whether text that no layout gives an image may still be labels, to tell the user of."""
        name = anchor_of(without_suffix(path))[-1]
        return "annot" in name or name in self._image_names

    def _no_class_list(self, path: str) -> LabelError:
        return LabelError(
            f"{self.prefix}{path} has no class list. "
            "Put a data.yaml or classes.txt in its folder or one above."
        )

    def _add_file(self, path: str, rank: Rank, classes: yolo.ClassList | None = None) -> None:
        label = LabelFile(self.prefix + path, self.files[path], self._named, classes)
        self.candidates.append(Candidate(label, path, places_beside(path, self._shard), rank))
        if rank is not Rank.DOUBTFUL:
            self.account.files += 1
            self.account.entries += 1

    def _read(self, path: str) -> None:
        where, member = self.prefix + path, self.files[path]
        try:
            file = read_data_set(path, member, where, self._named, self.class_lists)
        except (LabelError, StorageError) as error:
            self._cannot_read(error)
        else:
            if file is LABELME:
                self._add_file(path, Rank.LABELME)
            elif file:
                self._add_entries(path, file)

    def _cannot_read(self, error: Exception) -> None:
        if self._named:
            raise error
        self.account.note(Note.UNREADABLE, str(error))


def _is_list_or_readme(path: str) -> bool:
    name = name_of(path).lower()
    return (
        without_suffix(name) in _IMAGE_LISTS
        or name.startswith(("readme", "license", "comp"))
        or "imagesets/" in path.lower()
    )
