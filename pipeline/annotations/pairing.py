"""Deciding which labels belong to which image."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from pipeline.annotations.account import LabelAccount, Note
from pipeline.annotations.candidates import Candidate, LabelFile, Rank, read_label
from pipeline.annotations.paths import (
    Anchor,
    anchor_of,
    as_uploaded,
    export_stem,
    folder_of,
    upload_name,
)
from pipeline.core.digest import fingerprint
from pipeline.core.errors import LabelError
from pipeline.core.kinds import without_image_suffix
from pipeline.core.names import printable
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
        self._uploads: dict[Anchor, list[int]] = defaultdict(list)
        for index, candidate in enumerate(self.candidates):
            anchors = set(map(anchor_of, candidate.targets))
            for anchor in anchors:
                self._whole[anchor].append(index)
            for ending in {a[i:] for a in anchors if elsewhere for i in range(1, len(a))}:
                self._endings[ending].append(index)
            if name := upload_name(candidate.targets[0]):
                self._uploads[self._upload_key(candidate.origin, name)].append(index)

    def pair(
        self,
        images: Mapping[str, str],
        names: Mapping[str, str] | None = None,
        outranked: set[int] | None = None,
    ) -> dict[str, int]:
        """Index into `candidates` by image.

        `images` maps each full path to its short one, and `names` to its name in tables, if a
        linked folder makes that another. Candidates that gave way to others join `outranked`.
        """
        claims: dict[int, list[tuple[Fit, str]]] = defaultdict(list)
        for path, short in images.items() if self.candidates else ():
            shared, indices = self._offers(path, short, (names or {}).get(path, path))
            if indices:
                fit, index = self._best(path, shared, indices)
                claims[index].append((fit, path))
                if outranked is not None and len(indices) > 1:
                    origin = self.candidates[index].origin
                    outranked.update(i for i in indices if self.candidates[i].origin != origin)
        owners = ((self._owner(index, claimants), index) for index, claimants in claims.items())
        return {path: index for path, index in owners if path}

    def id_of(self, candidate: Candidate) -> str:
        """Identifies one image's labels, so that two pictures that took them can be told later."""
        return fingerprint(
            self._prefix, candidate.origin, candidate.targets, candidate.label.version
        )

    def tally(self, fitted: set[int], outranked: set[int], account: LabelAccount) -> None:
        """Record what became of each candidate, once every image has been paired."""
        for index, candidate in enumerate(self.candidates):
            if candidate.rank is Rank.DOUBTFUL:
                continue
            if index in fitted:
                account.fitted += 1
            elif index in outranked:
                account.outranked += 1
            else:
                where = self._prefix + candidate.origin
                image = candidate.targets[0].removeprefix(folder_of(candidate.origin) + "/")
                is_file = isinstance(candidate.label, LabelFile)
                account.note(Note.STRAY, where if is_file else f"{image} in {where}")

    def _offers(self, path: str, short: str, name: str) -> tuple[Anchor, list[int]]:
        """The candidates for an image, and how much of its path they share."""
        anchor = anchor_of(path)
        for start in range(len(anchor) if self._elsewhere else 1):
            if anchor[start:] in self._whole:
                return anchor[start:], self._whole[anchor[start:]]
        # Corrections of an export carry its names.
        exported = [export_stem(s) for s in dict.fromkeys((name, path))] if self._elsewhere else []
        found = [self._endings.get(anchor_of(short))]
        found += [
            table.get(anchor_of(e)) for e in exported for table in (self._whole, self._endings)
        ]
        if self._uploads:
            found += [self._uploads.get(self._upload_key(path, n)) for n in (path, *exported)]
        return (), next(filter(None, found), [])

    def _upload_key(self, near: str, name: str) -> Anchor:
        """An upload loses its folders, so labels found unasked must lie with their originals."""
        return (*(() if self._elsewhere else anchor_of(near)[:-1]), as_uploaded(name))

    def _best(self, path: str, shared: Anchor, indices: list[int]) -> tuple[Fit, int]:
        fits = {index: (len(shared), *self._fit(path, shared, index)) for index in indices}
        fit = max(fits.values())
        *rivals, index = (index for index in indices if fits[index] == fit)
        if rivals:  # only those that hold labels, and other labels, are at odds
            truths = {i: read_label(self.candidates[i].label) for i in (*rivals, index)}
            *rivals, index = [i for i, truth in truths.items() if truth] or [index]
            for rival in (rival for rival in rivals if truths[rival] != truths[index]):
                first, second = (self._prefix + self.candidates[i].origin for i in (rival, index))
                raise LabelError(
                    f"{path} is labelled twice, by {first} and by {second}. "
                    "Name the right labels with --labels."
                )
        return fit, index

    def _fit(self, path: str, shared: Anchor, index: int) -> Fit:
        candidate = self.candidates[index]
        target, stem = candidate.targets[0], without_image_suffix(path)
        anchors = enumerate(map(anchor_of, candidate.targets))
        return (
            name_of(without_image_suffix(target)) == name_of(stem),
            candidate.rank,
            target in (path, stem),
            -next((place for place, anchor in anchors if anchor == shared), 0),
            name_of(target) == name_of(path),
        )

    def _owner(self, index: int, claimants: list[tuple[Fit, str]]) -> str | None:
        """Which of the images that want a candidate gets it."""
        best = max(claimants)[0]
        paths = sorted(path for fit, path in claimants if fit == best)
        label = self.candidates[index].label
        if len(paths) > 1 and isinstance(label, LabelFile):
            if read_label(label) is None:
                return None
            text = label.member.read()  # VOC and LabelMe state the image's name
            paths = [path for path in paths if printable(name_of(path)).encode() in text] or paths
        if len(paths) > 1:
            raise LabelError(
                f"{self._prefix}{self.candidates[index].origin} fits both {paths[0]} and "
                f"{paths[1]}. Rename one, or give the labels the same folders as the images."
            )
        return paths[0]
