"""A data.yaml given as INPUT, which stands for the images that it points to."""

import posixpath
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from pipeline import storage
from pipeline.annotations.candidates import read_limited
from pipeline.annotations.data_yaml import Layout
from pipeline.annotations.paths import shared_folder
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
    top = _join(folder, layout.top)
    if found := [uri for place in places if _exists(uri := _join(top, place))]:
        # Labels lie beside a folder called `images`, so the data set starts above that.
        sets = [f"{uri}/".rpartition("/images/")[0] or uri for uri in found]
        inside = all(f"{uri}/".startswith(f"{top}/") for uri in found)
        yield top if inside else shared_folder(f"{uri}/" for uri in sets)
    if any(_exists(f"{folder}/{end}") for place in places for end in layout.endings(place)):
        yield folder
    # Ultralytics keeps data sets in a folder of this name, and its `path` starts there.
    if layout.top != "." and not posixpath.isabs(layout.top):
        starts = (f"{folder}/datasets", f"{parent_of(folder)}/datasets")
        yield from filter(_exists, (_join(start, layout.top) for start in starts))


def _join(folder: str, path: str) -> str:
    """A path from a folder. From a folder in a bucket, every path stays in that bucket."""
    url = urlsplit(folder) if storage.is_remote(folder) else None
    store = f"{url.scheme}://{url.netloc}" if url else ""
    joined = posixpath.normpath(posixpath.join(folder.removeprefix(store) or "/", path))
    return store + joined.rstrip("/")


def _exists(uri: str) -> bool:
    return bool(list_if_allowed(uri, recursive=True) or storage.stat(uri))
