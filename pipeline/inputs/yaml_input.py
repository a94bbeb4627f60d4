"""A data.yaml given as INPUT, which stands for the images that it points to."""

import os
import posixpath
from collections.abc import Iterator, Sequence

from pipeline import storage
from pipeline.annotations.candidates import read_limited
from pipeline.annotations.data_yaml import Layout
from pipeline.annotations.yolo import parse_dataset_yaml
from pipeline.core.errors import UsageError
from pipeline.core.limits import MAX_IMAGE_LABEL_BYTES
from pipeline.storage import Entry, parent_of
from pipeline.storage.archives import Member
from pipeline.storage.listing import Listing, list_if_allowed, list_input


def list_data_set(
    file: Entry, skip: str | None, exclude: Sequence[str]
) -> tuple[Listing, list[str]]:
    """The data set's folder, and the names of its splits."""
    data = read_limited(Member.of(file), file.uri, MAX_IMAGE_LABEL_BYTES)
    layout = Layout.of(parse_dataset_yaml(data, file.uri))
    places = [place for split in layout.main_splits for place in layout.places_of(split)]
    if not places:
        raise UsageError(
            f"{file.uri} lacks `names`, or a `train`, `val` or `test` folder. "
            "Give a data set's data.yaml, or the folder of images."
        )
    top = next(_tops(layout, places, parent_of(file.uri)), None)
    if top is None:
        raise UsageError(
            f"{file.uri} points to {places[0]}, which is not there. Correct its `path`."
        )
    return list_input(top + "/", skip=skip, exclude=exclude), layout.main_splits


def _tops(layout: Layout, places: Sequence[str], folder: str) -> Iterator[str]:
    """Folders that hold the data set, the one that is meant most literally first."""
    scheme, _, home = folder.rpartition("://")

    def exists(path: str) -> bool:
        uri = f"{scheme}://{path}" if scheme else path
        return bool(storage.stat(uri) or list_if_allowed(uri, recursive=True))

    if not (scheme and posixpath.isabs(layout.top)):
        top = posixpath.normpath(posixpath.join(home, layout.top))
        exact = [posixpath.normpath(posixpath.join(top, place)) for place in places]
        if found := [
            path for path in exact if posixpath.isabs(path) != bool(scheme) and exists(path)
        ]:
            inside = all(f"{path}/".startswith(f"{top}/") for path in found)
            above = (f"{path}/".rpartition("/images/")[0] or path for path in found)
            common = top if inside else os.path.commonpath(list(above))
            yield f"{scheme}://{common}" if scheme else common
    if any(exists(f"{home}/{ending}") for place in places for ending in layout.endings(place)):
        yield folder
    # Ultralytics keeps data sets in a folder of this name, and its `path` starts there.
    for start in (home, posixpath.dirname(home)):
        top = posixpath.normpath(posixpath.join(start, "datasets", layout.top))
        if layout.top != "." and not posixpath.isabs(layout.top) and exists(top):
            yield f"{scheme}://{top}" if scheme else top
