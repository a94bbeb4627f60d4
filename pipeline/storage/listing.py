"""From what the user typed (a file, a folder, a prefix or a glob) to the files it names."""

import fnmatch
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pipeline.core.errors import DeniedError, NothingFoundError
from pipeline.storage import files
from pipeline.storage.addresses import is_url, url_name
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
    exclude: tuple[str, ...] = ()

    def relative(self, uri: str) -> str:
        return uri.removeprefix(self.root + "/")


def is_clutter(path: str) -> bool:
    """What operating systems and tools leave among data, such as `._a.jpg` and `.git/`."""
    return any(
        part in ("__MACOSX", "@eaDir", "lost+found", STATE_FOLDER)
        or (part[:1] == "." and part.strip("."))
        for part in path.split("/")
    )


def list_input(path: PathLike, *, skip: str | None = None, exclude: Sequence[str] = ()) -> Listing:
    """List `path`, less whatever lies under `skip` or matches an `exclude` glob."""
    listing = _list(files.resolve(path), os.fspath(path).endswith("/"), skip)
    if not listing.chosen:
        is_folder = os.path.isdir(path)
        problem = "holds no files" if is_folder else "does not exist, or matches no files"
        raise NothingFoundError(f"{os.fspath(path)} {problem}. Check the path.")
    kept = [e for e in listing.chosen if not is_excluded(e.uri, listing.relative(e.uri), exclude)]
    return Listing(listing.root, kept, listing.nearby, listing.is_file, tuple(exclude))


def matcher(pattern: PathLike) -> Callable[[str], object]:
    """Tells whether a URI is what a path or glob names, or lies under it.

    The pattern starts in the working folder, as an INPUT does, unless it starts with `*`.
    """
    text = os.fspath(pattern)
    if text.startswith("*"):
        spellings = {f"**/{text.rstrip('/')}"}
    elif is_url(text):
        spellings = {url_name(text.rstrip("/"))}
    else:
        spellings = {files.resolve(text)}
        spellings |= set() if "://" in text else {os.path.abspath(text)}
    forms = [form for s in spellings for form in (re.escape(s), _compile_glob(s).pattern)]
    return re.compile(f"(?:{'|'.join(forms)})(?:/.*)?", re.DOTALL).fullmatch


def list_if_allowed(folder: str, *, recursive: bool = False) -> list[Entry]:
    """For looking around an input. The user named only the input, and may not see beside it."""
    try:
        found = files.list_files(folder, recursive=recursive, keep_going=True)
        return [entry for entry in found if not entry.fault]
    except DeniedError:
        return []


def _list(uri: str, is_folder: bool, skip: str | None) -> Listing:
    root = files.parent_of(uri)
    if not is_folder and (entry := files.stat(uri)):
        return Listing(root, [entry], list_if_allowed(root) or [entry], is_file=True)
    # A real folder wins over a pattern: "photos [2024]" is a common name.
    if found := files.list_files(uri, skip=skip, keep_going=True):
        return Listing(uri, found, found)
    if wildcard := _WILDCARD.search(uri):
        root = files.parent_of(uri[: wildcard.start()] + "_")
        return _list_glob(root, uri[len(root) + 1 :], skip)
    if is_folder or not files.is_remote(uri) or root == uri:
        return Listing(uri, [], [])
    # As in S3 itself, "shards/dev-" is a prefix. But a name that could be an empty folder's takes
    # no folder beside it, or a quiet `incoming` would stand for `incoming-archive/`.
    if uri.endswith(("-", "_", ".", "=")):
        return _list_glob(root, files.name_of(uri) + "**", skip)
    beside = list_if_allowed(root)
    return Listing(root, [entry for entry in beside if entry.uri.startswith(uri)], beside)


def _list_glob(root: str, pattern: str, skip: str | None) -> Listing:
    # If it matches no file, the pattern may name folders, as "2027-01-*" does.
    for glob in (pattern, pattern + "/**"):
        recursive, matches = "/" in glob or "**" in glob, _compile_glob(glob).fullmatch
        found = files.list_files(root, recursive=recursive, skip=skip, keep_going=True)
        if chosen := [entry for entry in found if matches(entry.uri[len(root) + 1 :])]:
            break
    shut = [e for e in found if e.fault and _may_match_under(e.uri[len(root) + 1 :], glob)]
    return Listing(root, sorted({*chosen, *shut}), found)


def _may_match_under(folder: str, glob: str) -> bool:
    for name, part in zip(folder.split("/"), glob.split("/"), strict=False):
        if "**" in part:
            return True
        if not _compile_glob(part).fullmatch(name):
            return False
    return folder.count("/") < glob.count("/")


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


def is_excluded(uri: str, relative: str, patterns: Sequence[str]) -> bool:
    """A pattern may give the whole URI, or any run of folders and name below the input."""
    return any(
        pattern in (uri, relative, files.name_of(uri))
        or fnmatch.fnmatchcase(uri, pattern)
        or fnmatch.fnmatchcase(f"/{relative}/", f"*/{pattern.strip('/')}/*")
        or (os.path.exists(pattern) and f"{uri}/".startswith(files.resolve(pattern) + "/"))
        for pattern in patterns
    )
