"""Deciding which label belongs to which image."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from pipeline.annotations.discovery import Candidate
from pipeline.annotations.paths import Anchor, anchor_of, export_stem
from pipeline.core.digest import fingerprint
from pipeline.core.errors import LabelError
from pipeline.core.kinds import without_image_suffix
from pipeline.storage import name_of

Fit = tuple[int, ...]  # larger is closer


class LabelOwners:
    """Shards are paired one at a time, so only their results show that two took the same label."""

    def __init__(self) -> None:
        self._owners: dict[str, tuple[str, str]] = {}

    def claim(self, label_id: str | None, image: str, content_hash: str) -> None:
        if label_id:
            owner, content = self._owners.setdefault(label_id, (image, content_hash))
            if content != content_hash:
                raise LabelError(
                    f"One of the --labels fits both {owner} and {image}. "
                    "Keep each shard's labels in a folder named for it, such as 000.tar/a.xml."
                )


class LabelIndex:
    """Labels by the images that they may describe.

    Labels found with the images must lie where a usual layout puts them. Labels that the user
    named (`elsewhere`) need only agree with the end of an image's path.
    """

    def __init__(self, candidates: Iterable[Candidate], prefix: str, elsewhere: bool) -> None:
        self.candidates = list(candidates)
        self._prefix, self._elsewhere = prefix, elsewhere
        self._whole: dict[Anchor, list[int]] = defaultdict(list)
        self._endings: dict[Anchor, list[int]] = defaultdict(list)
        for index, candidate in enumerate(self.candidates):
            for anchor in dict.fromkeys(map(anchor_of, candidate.targets)):
                self._whole[anchor].append(index)
                for start in range(1, len(anchor) if elsewhere else 0):
                    self._endings[anchor[start:]].append(index)

    def pair(
        self, images: Mapping[str, str], names: Mapping[str, str] | None = None
    ) -> dict[str, int]:
        """Index into `candidates` by image.

        `images` maps each full path to its short one, and `names` to its name in tables, if a
        linked folder makes that another.
        """
        claims: dict[int, list[tuple[Fit, str]]] = defaultdict(list)
        for path, short in images.items() if self.candidates else ():
            if best := self._best(path, short, (names or {}).get(path, path)):
                claims[best[1]].append((best[0], path))
        paired = {}
        for index, claimants in claims.items():
            (fit, path), *others = sorted(claimants, reverse=True)
            if others and others[0][0] == fit:
                raise LabelError(
                    f"{self._prefix}{self.candidates[index].origin} fits both {others[0][1]} and "
                    f"{path}. Rename one of them, or give the labels the same "
                    "folders as the images."
                )
            paired[path] = index
        return paired

    def id_of(self, candidate: Candidate) -> str:
        """Identifies one label, so that two pictures that took it can be told later."""
        return fingerprint(
            self._prefix, candidate.origin, candidate.targets, candidate.label.version
        )

    def _best(self, path: str, short: str, name: str) -> tuple[Fit, int] | None:
        anchor = anchor_of(path)
        endings = (anchor[start:] for start in range(len(anchor) if self._elsewhere else 1))
        shared = next((ending for ending in endings if ending in self._whole), ())
        indices = self._whole[shared] if shared else self._endings.get(anchor_of(short), [])
        if self._elsewhere and not indices:  # corrections of an export carry its names
            for exported in {anchor_of(export_stem(spelling)) for spelling in (name, path)}:
                indices = indices or self._whole.get(exported) or self._endings.get(exported, [])
        if not indices:
            return None
        fits = sorted(((len(shared), *self._fit(path, i)), i) for i in indices)
        fit, index = fits[-1]
        if len(fits) > 1 and fits[-2][0] == fit:
            first, second = self.candidates[fits[-2][1]], self.candidates[index]
            if first.label != second.label:
                raise LabelError(
                    f"{path} is labelled twice, by {self._prefix}{first.origin} and by "
                    f"{self._prefix}{second.origin}. Name the right labels with --labels."
                )
        return fit, index

    def _fit(self, path: str, index: int) -> Fit:
        candidate = self.candidates[index]
        target, stem = candidate.targets[0], without_image_suffix(path)
        return (
            name_of(without_image_suffix(target)) == name_of(stem),
            candidate.rank,
            target in (path, stem),
            anchor_of(target) == anchor_of(path),
            name_of(target) == name_of(path),
        )
