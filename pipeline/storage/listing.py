"""From what the user typed (a file, a folder, a prefix or a glob) to the files it names."""

import fnmatch
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.core.errors import DeniedError, NothingFoundError
from pipeline.storage import files
from pipeline.storage.files import PathLike
from pipeline.storage.lease import STATE_FOLDER
from pipeline.storage.store import Entry

_WILDCARD = re.compile(r"[*?\[]|\{\d+\.\.\d+\}")
_GLOB_TOKEN = re.compile(r"\*\*/|\*\*|\[!?[^\]]+\]|\{\d+\.\.\d+\}|.", re.DOTALL)
_MAX_RANGE = 1_000_000


@dataclass(frozen=True)
class Listing:
    root: str
    chosen: list[Entry]
    nearby: list[Entry]  # everything that was seen, among which labels are looked for
    is_file: bool = False

    def relative(self, uri: str) -> str:
        return uri.removeprefix(self.root + "/")


def is_clutter(path: str) -> bool:
    """What operating systems and tools leave among data, such as `._a.jpg` and `.git/`."""
    return any(
        part in ("__MACOSX", "@eaDir", STATE_FOLDER) or (part[:1] == "." and part.strip("."))
        for part in path.split("/")
    )


def list_input(path: PathLike, *, skip: str | None = None, exclude: Sequence[str] = ()) -> Listing:
    """List `path`, less whatever lies under `skip` or matches an `exclude` glob."""
    listing = _list(files.resolve(path), skip)
    if not listing.chosen:
        is_folder = os.path.isdir(path)
        problem = "holds no files" if is_folder else "does not exist, or matches no files"
        raise NothingFoundError(f"{os.fspath(path)} {problem}. Check the path.")
    kept = [e for e in listing.chosen if not _excluded(e.uri, listing.relative(e.uri), exclude)]
    return Listing(listing.root, kept, listing.nearby, listing.is_file)


def list_if_allowed(folder: str, *, recursive: bool = False) -> list[Entry]:
    """For looking around an input. The user named only the input, and may not see beside it."""
    try:
        return files.list_files(folder, recursive=recursive)
    except DeniedError:
        return []


def _list(uri: str, skip: str | None) -> Listing:
    root = files.parent_of(uri)
    if entry := files.stat(uri):
        return Listing(root, [entry], list_if_allowed(root) or [entry], is_file=True)
    # A real folder wins over a pattern: "photos [2024]" is a common name.
    if found := files.list_files(uri, skip=skip):
        return Listing(uri, found, found)
    if wildcard := _WILDCARD.search(uri):
        root = files.parent_of(uri[: wildcard.start()] + "_")
        pattern = uri[len(root) + 1 :]
    elif files.is_remote(uri) and root != uri:  # as in S3 itself, "shards/dev-" is a prefix
        pattern = files.name_of(uri) + "**"
    else:
        return Listing(uri, [], [])
    found = files.list_files(root, recursive="/" in pattern or "**" in pattern, skip=skip)
    matches = _compile_glob(pattern).fullmatch
    chosen = [entry for entry in found if matches(entry.uri[len(root) + 1 :])]
    if not chosen:  # the pattern may name folders, as "2027-01-*" does
        found = files.list_files(root, skip=skip)
        matches = _compile_glob(pattern + "/**").fullmatch
        chosen = [entry for entry in found if matches(entry.uri[len(root) + 1 :])]
    return Listing(root, chosen, found)


def _compile_glob(pattern: str) -> re.Pattern[str]:
    """A shell glob, with `**` for any depth and WebDataset's `{000..123}`."""

    def translate(token: str) -> str:
        if len(token) > 1 and token[0] == "{":
            first, last = token[1:-1].split("..")
            numbers = range(int(first), min(int(last), int(first) + _MAX_RANGE) + 1)
            return "(?:" + "|".join(str(n).zfill(len(first)) for n in numbers) + ")"
        if len(token) > 1 and token[0] == "[":
            return fnmatch.translate(token).removesuffix(r"\Z").removesuffix(r"\z")
        wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
        return wildcards.get(token, re.escape(token))

    return re.compile("".join(map(translate, _GLOB_TOKEN.findall(pattern))), re.DOTALL)


def _excluded(uri: str, relative: str, patterns: Sequence[str]) -> bool:
    """A pattern may give the whole URI, or any run of folders and name below the input."""
    return any(
        pattern in (uri, relative, files.name_of(uri))
        or fnmatch.fnmatchcase(uri, pattern)
        or fnmatch.fnmatchcase(f"/{relative}/", f"*/{pattern.strip('/')}/*")
        or (os.path.exists(pattern) and f"{uri}/".startswith(files.resolve(pattern) + "/"))
        for pattern in patterns
    )
