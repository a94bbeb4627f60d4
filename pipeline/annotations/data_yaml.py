"""Where an Ultralytics data.yaml says that each split's images are.

Its paths are those of its author's machine, and Roboflow's start with a `../` that is not meant.
So as much of each path's end is used as can be found.
"""

import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pipeline.annotations.paths import shared_folder, spellings_of

_NOT_SPLITS = ("path", "names", "nc", "download", "description", "kpt_shape", "flip_idx")
_USUAL_SPLITS = ("train", *spellings_of("val"), "test")


@dataclass(frozen=True)
class Layout:
    top: str  # the `path` that the others start from
    splits: dict[str, list[str]]  # folders and lists of images, by name in lower case

    @classmethod
    def of(cls, settings: dict) -> "Layout":
        splits = {
            name.lower(): [_tidy(p) for p in ([places] if isinstance(places, str) else places)]
            for name, places in settings.items()
            if name not in _NOT_SPLITS and _are_paths(places)
        }
        top = settings.get("path")
        return cls(_tidy(top) if top and isinstance(top, str) else ".", splits)

    @property
    def main_splits(self) -> list[str]:
        """Those that make up the data set. CVAT calls its splits anything."""
        return [name for name in self.splits if name in _USUAL_SPLITS] or list(self.splits)

    def places_of(self, split: str) -> list[str]:
        return next((self.splits[name] for name in spellings_of(split) if name in self.splits), [])

    def find(self, place: str, folder: str, paths: Iterable[str]) -> set[str]:
        """The `paths` that lie at or under a place, for a file that is in `folder`."""
        folded = {path: f"/{path.casefold()}/" for path in paths}
        home = f"/{folder.casefold()}/" if folder else "/"
        exact = _tidy(posixpath.join(folder, self.top, place)).casefold()
        starts = ["/" if exact == "." else f"/{exact.replace(':/', '://', 1)}/"]
        endings = [ending.casefold() for ending in self.endings(place)]
        for start in [*starts, *(f"{home}{ending}/" for ending in endings)]:
            if found := {path for path, text in folded.items() if text.startswith(start)}:
                return found
        # The file may lie above its data set, or beside it.
        shared = len(shared_folder([home, *folded.values()]))
        for ending in endings:
            if found := {path for path, text in folded.items() if f"/{ending}/" in text[shared:]}:
                return found
        return set()

    def endings(self, place: str) -> Iterator[str]:
        """Ends of a place, longest first, down to the shortest that is no other split's too."""
        others = {p for places in self.splits.values() for p in places} - {place}
        parts = [p for p in posixpath.join(self.top, place).split("/") if p not in ("", ".", "..")]
        for start in range(len(parts)):
            ending = "/".join(parts[start:])
            if len(ending) < len(place) and any(f"/{o}".endswith(f"/{ending}") for o in others):
                return
            yield ending


def _are_paths(value: object) -> bool:
    values = value if isinstance(value, list) else [value]
    return bool(value) and all(isinstance(item, str) and item.strip() for item in values)


def _tidy(path: str) -> str:
    return posixpath.normpath(path.strip().replace("\\", "/"))
