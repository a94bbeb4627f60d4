"""`lookonce show`: a page of chosen images, with their boxes and their true boxes."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from pipeline import storage
from pipeline.core.classes import find_class
from pipeline.core.errors import UsageError
from pipeline.core.kinds import as_path, suffix_of
from pipeline.core.names import counted, printable
from pipeline.core.progress import SILENT, Progress
from pipeline.core.records import TrueObject
from pipeline.core.threads import threaded_map
from pipeline.report.colours import Palette
from pipeline.report.galleries import large_photo
from pipeline.report.templates import template
from pipeline.results import Output
from pipeline.results.reading import LabelledImage, true_objects
from pipeline.storage.files import PathLike
from pipeline.storage.listing import matcher
from pipeline.workflows.box_filter import BoxFilter
from pipeline.workflows.export import with_originals
from pipeline.workflows.places import lasting_place

_MOST_COUNTED = 10_000  # matches beyond the page, so that a huge OUTPUT need not be read whole


@dataclass
class ShowResult:
    page: str
    images: int = 0
    more: int = 0  # images that match and are not on the page, counted up to 10,000
    remarks: Counter[str] = field(default_factory=Counter)

    @property
    def summary(self) -> str:
        if not self.more:
            return counted(self.images, "image") if self.images else "No image matches"
        over = "over " * (self.more == _MOST_COUNTED)
        return f"The first {self.images:,} of {over}{counted(self.images + self.more, 'image')}"


def show(
    output: PathLike,
    page: PathLike,
    *,
    classes: str | Sequence[str] | None = None,
    images: PathLike | Sequence[PathLike] = (),
    min_score: float | None = None,
    limit: int = 100,
    progress: Progress = SILENT,
) -> ShowResult:
    """Draw the first `limit` images of `output` that match onto one self-contained HTML page.

    With `classes` or `min_score`, an image must have such a box, and only such boxes are drawn.
    `images` are names, folders or globs.
    """
    if limit < 1:
        raise UsageError(f"--limit is {limit}. It must be at least 1.")
    result = ShowResult(lasting_place(page))
    if suffix_of(result.page) not in ("html", "htm"):
        raise UsageError(f"{page} is to be a web page. Give a name that ends in .html.")
    held = Output.finished(output)
    wanted = BoxFilter.of(held, classes, min_score)
    globs = [str(glob) for glob in ([images] if isinstance(images, str | os.PathLike) else images)]
    result.remarks.update(filter(None, [*wanted.remarks, held.describe_damage()]))

    matching = _matching(held.images(), wanted, globs)
    progress.start("Drawing", limit)
    shown = list(islice(matching, limit))
    result.more = sum(1 for _ in islice(matching, _MOST_COUNTED))
    truths = _truths(held, shown, wanted, result.remarks)
    boxes = Counter(label for image in shown for label in image.labels)
    palette = Palette(name for name, _ in boxes.most_common())
    photos = []
    for photo in threaded_map(
        lambda pair: large_photo(*pair, truths.get(pair[0].row["image"]), palette),
        with_originals(shown, result.remarks),
        threads=4,
    ):
        photos.append(photo)
        progress.advance(1, 1)
    if shown and not photos:
        raise UsageError(
            f"Nothing can be drawn: {shown[0].row['image']} and any others that match "
            "have vanished or changed. Restore them, or run `lookonce detect` again."
        )
    result.images = len(photos)

    html = template("show.html").render(
        result=result,
        output=printable(held.uri),
        models=sorted({image.row["model"] for image in shown}),
        wanted=wanted,
        globs=list(map(printable, globs)),
        photos=photos,
        has_truths=any(truths.values()),
    )
    storage.write(result.page, html.encode())
    return result


def _matching(
    images: Iterable[LabelledImage], wanted: BoxFilter, globs: Sequence[str]
) -> Iterator[LabelledImage]:
    tests = list(map(_name_test, globs))
    for image in images:
        if not tests or any(test(image.row["image"]) for test in tests):
            image = wanted.apply(image)
            if image.labels or not wanted.is_narrowing:
                yield image


def _name_test(glob: str) -> Callable[[str], object]:
    """A glob may be a path, or any run of folders and name. A shard counts as a folder."""
    is_at, inner = matcher(as_path(glob)), as_path(printable(glob)).strip("/")

    def test(image: str) -> object:
        path = f"/{as_path(image)}/"
        return f"/{inner}/" in path or fnmatchcase(path, f"*/{inner}/*") or is_at(path[1:-1])

    return test


def _truths(
    held: Output, shown: Sequence[LabelledImage], wanted: BoxFilter, remarks: Counter[str]
) -> dict[str, list[TrueObject]]:
    """The true objects of each labelled image among `shown`."""
    names = pa.array([image.row["image"] for image in shown], pa.string())
    sources, is_shown = {image.row["source"] for image in shown}, pc.field("image").isin(names)
    truths: dict[str, list[TrueObject]] = defaultdict(list)
    for unit in held.units:
        if not (unit.labelled and any(unit.first <= source <= unit.last for source in sources)):
            continue
        rows = held.table("images", unit, ("image", "has_labels"))
        labelled = rows.filter(is_shown & pc.field("has_labels"))["image"].to_pylist()
        if "truths" not in unit.tables:
            remarks["true boxes that an earlier release scored were not kept"] += len(labelled)
            continue
        objects = true_objects(held.table("truths", unit).filter(is_shown))
        for image in labelled:
            truths[image] = [
                found
                for found in objects[image]
                if not wanted.names_classes or find_class(found.class_name, list(wanted.classes))
            ]
    remarks += Counter()  # drops counts of zero
    return truths
