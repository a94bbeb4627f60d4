"""Finding the names behind class numbers and codes, in files near those that use them."""

from collections import defaultdict
from collections.abc import Mapping

from pipeline.annotations import csv_boxes, hugging_face, yolo
from pipeline.annotations.candidates import read_limited
from pipeline.annotations.paths import ancestors_of, folder_of
from pipeline.core.errors import LabelError, StorageError
from pipeline.core.limits import MAX_IMAGE_LABEL_BYTES
from pipeline.storage import name_of
from pipeline.storage.archives import Member


class ClassLists:
    def __init__(self, files: Mapping[str, Member], prefix: str) -> None:
        self._files, self._prefix = files, prefix
        self._paths: dict[str, list[str]] = defaultdict(list)
        self._read: dict[str, yolo.ClassList | Exception | None] = {}
        self.used: set[str] = set()  # the cards and tables that gave names
        for path in files:
            if yolo.may_list_classes(name_of(path)):
                self._paths[folder_of(path)].append(path)

    def nearest(self, path: str) -> yolo.ClassList | None:
        """The data.yaml, classes.txt or the like in a file's folder, or the nearest above."""
        for folder in ancestors_of(path):
            if folder not in self._read:
                try:
                    self._read[folder] = self._in(folder)
                except (LabelError, StorageError) as error:
                    self._read[folder] = error
            if isinstance(found := self._read[folder], Exception):
                raise found.with_traceback(None)
            if found:
                return found
        return None

    def for_metadata(self, path: str) -> dict[int, str]:
        """From a Hugging Face data set's card, or else from a class list."""
        for folder in ancestors_of(path):
            card = f"{folder}/README.md" if folder else "README.md"
            if card in self._files:
                names = hugging_face.class_names_in_card(self._text(card), self._prefix + card)
                if names:
                    self.used.add(card)
                    return names
        found = self.nearest(path)
        return found.names if found else {}

    def codes(self) -> dict[str, str]:
        """Open Images' class names by code."""
        names: dict[str, str] = {}
        for path in self._files:
            if csv_boxes.is_class_table(name_of(path)):
                names |= csv_boxes.parse_class_table(self._text(path), self._prefix + path)
                self.used.add(path)
        return names

    def _in(self, folder: str) -> yolo.ClassList | None:
        found = {
            path: classes
            for path in self._paths.get(folder, [])
            if (classes := yolo.read_class_list(self._text(path), self._prefix + path))
        }
        lists = list(found.values())
        if any(classes.names != lists[0].names for classes in lists):
            paths = " and ".join(self._prefix + path for path in found)
            raise LabelError(f"{paths} list different classes. Keep one of them.")
        return max(lists, key=lambda c: (c.model_labelled, c.keypoint_values), default=None)

    def _text(self, path: str) -> bytes:
        return read_limited(self._files[path], self._prefix + path, MAX_IMAGE_LABEL_BYTES)
