"""From a manifest's rows to the files and URLs that they name."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from unicodedata import normalize

import pyarrow as pa

from pipeline import storage
from pipeline.annotations.paths import shared_folder
from pipeline.annotations.surroundings import labels_around
from pipeline.core.errors import LookonceError, NothingFoundError, UsageError
from pipeline.core.kinds import Kind, kind_of
from pipeline.core.limits import MIB
from pipeline.core.names import printable
from pipeline.core.threads import threaded_map
from pipeline.inputs.manifests.columns import image_column
from pipeline.inputs.manifests.formats import read_manifest
from pipeline.storage import Entry
from pipeline.storage.addresses import is_url, url_name
from pipeline.storage.listing import Listing, is_excluded, list_if_allowed

_URL_BYTES = MIB // 2  # a guess, which puts 128 of them in a unit
_WORTH_A_LISTING = 8  # files in one folder


@dataclass(frozen=True)
class Manifest:
    entry: Entry
    rows: pa.Table  # the user's own columns
    files: pa.Array  # the identity of each row's file, or null for a row that names none


@dataclass
class Listed:
    """What a manifest names."""

    manifest: Manifest
    listing: Listing  # of its files in storage
    urls: dict[Entry, str] = field(default_factory=dict)  # the address at which to fetch each
    unreachable: dict[str, str] = field(default_factory=dict)  # why, by name


def list_manifest(entry: Entry, asked: str | None, exclude: Sequence[str]) -> Listed:
    rows, home = read_manifest(entry, asked), storage.parent_of(entry.uri)
    if not len(rows):
        raise NothingFoundError(f"{entry.uri} has no rows. List a path or a URL on each line.")
    places = _Places(home)
    column = rows[image_column(rows, asked, entry.uri)]
    names = [places.add(text) for chunk in column.chunks for text in chunk.to_pylist()]

    def is_kept(name: str) -> bool:
        return not is_excluded(name, name.removeprefix(home + "/"), exclude)

    chosen, nearby = [], []
    wanted = [
        (f, list(filter(is_kept, own) if exclude else own)) for f, own in places.by_folder.items()
    ]
    for found, beside in threaded_map(lambda job: _look_in(*job, places), wanted):
        chosen += found
        nearby += beside
    links = {found.uri: found.target for found in chosen if found.target}
    links |= places.respelt
    files = pa.array((name and printable(links.get(name, name)) for name in names), pa.string())
    root = shared_folder(folder + "/" for folder in places.by_folder).rstrip(":/") or home
    return Listed(
        Manifest(entry, rows, files),
        Listing(root if "/" in root else home, chosen, nearby, exclude=tuple(exclude)),
        {Entry(n, _URL_BYTES, "", 0): url for n, url in places.urls.items() if is_kept(n)},
        {
            name: f"{entry.uri} names {name}, {why}"
            for name, why in places.faults.items()
            if is_kept(name)
        },
    )


def may_have_labels(listing: Listing) -> bool:
    """Whether anything but images lies near the files. Pairing a million of them is dear."""
    if any(kind_of(entry.uri) is not Kind.IMAGE for entry in listing.nearby):
        return True
    return bool(listing.chosen and labels_around(listing))


class _Places:
    """Gives each row's text its one spelling, and sorts it by where it has to be looked for."""

    def __init__(self, home: str) -> None:
        self.by_folder: dict[str, dict[str, None]] = defaultdict(dict)
        self.urls: dict[str, str] = {}
        self.faults: dict[str, str] = {}
        self.respelt: dict[str, str] = {}  # the files whose accents are composed otherwise
        self._home, self._folder = home, cache(self._resolved)

    def add(self, text: str | None) -> str | None:
        if not (text := (text or "").strip()):
            return None
        try:
            return self._add_url(text) if is_url(text) else self._add_file(text)
        except (UsageError, ValueError) as error:
            name = storage.without_secrets(text)
            said = f" {error}" if isinstance(error, UsageError) else " Correct that row."
            self.faults[name] = f"which is not a usable path or URL.{said}"
            return name

    def _add_url(self, url: str) -> str:
        name = url_name(url)
        if kind_of(name.partition("?")[0]).has_parts:
            raise UsageError("Videos and shards are read from disks and buckets only.")
        self.urls[name] = url
        return name

    def _add_file(self, path: str) -> str:
        folder, slash, name = (path if "://" in path else path.replace("\\", "/")).rpartition("/")
        folder = self._folder(folder + slash)
        self.by_folder[folder][uri := f"{folder}/{name}"] = None
        return uri

    def _resolved(self, folder: str) -> str:
        if "://" in folder or folder.startswith(("/", "~/")):
            return storage.resolve(folder).rstrip("/")
        if not storage.is_remote(self._home):
            return os.path.realpath(f"{self._home}/{folder}").rstrip("/")
        scheme, _, key = self._home.partition("://")
        bucket, _, key = key.partition("/")
        return f"{scheme}://{bucket}{posixpath.normpath(posixpath.join('/', key, folder))}".rstrip(
            "/"
        )


def _look_in(folder: str, uris: Sequence[str], places: _Places) -> tuple[list[Entry], list[Entry]]:
    """Those of the files that are there, and all that was seen of their folder."""
    beside: list[Entry] = []
    if len(uris) >= _WORTH_A_LISTING or not storage.is_remote(folder):
        try:
            beside = list_if_allowed(folder)
        except LookonceError as error:
            places.faults |= dict.fromkeys(uris, f"which cannot be reached. {error}")
            return [], []
    seen = {entry.uri: entry for entry in beside}
    found = [seen[uri] for uri in uris if uri in seen]
    found += _looked_up([uri for uri in uris if uri not in seen], places)
    return found, beside or found


def _looked_up(uris: Sequence[str], places: _Places) -> Iterator[Entry]:
    """One by one, since a role may read files in a folder that it may not list."""

    def look(uri: str) -> Entry | None:
        try:
            # macOS writes an accent apart from its letter, and most other systems do not.
            spellings = dict.fromkeys([uri, normalize("NFC", uri), normalize("NFD", uri)])
            if not (entry := next(filter(None, map(storage.stat, spellings)), None)):
                places.faults[uri] = "which does not exist. Relative paths start at the manifest."
            elif entry.uri != uri:
                places.respelt[uri] = entry.target or entry.uri
            return entry
        except (LookonceError, ValueError) as error:
            places.faults[uri] = f"which cannot be reached. {error}"
            return None

    is_slow = len(uris) > 1 and storage.is_remote(uris[0])
    return filter(None, threaded_map(look, uris) if is_slow else map(look, uris))
