"""Checks on the places that a command reads and writes."""

import os

from pipeline import storage
from pipeline.core.errors import UsageError
from pipeline.results import Output
from pipeline.storage.files import PathLike


def lasting_place(path: PathLike) -> str:
    if _is_uploaded(uri := storage.resolve(path)):
        raise UsageError(
            f"{path} is inside the temporary folder that Ray uploaded this job to, and would "
            "vanish with it. Give an absolute path or an s3:// address."
        )
    return uri


def require_lasting_input(path: PathLike) -> None:
    """Rows are named by path, and an uploaded job's folder has another on every submission."""
    if _is_uploaded(storage.resolve(path)):
        raise UsageError(
            f"The INPUT {path} is inside the temporary folder that Ray uploaded this job to, so "
            "the next job would label it again under another name. Give INPUT as an absolute "
            "path that every node mounts, or as an s3:// address."
        )


def lasting_folder(path: PathLike) -> str:
    uri = lasting_place(path)
    if os.path.isfile(uri):
        raise UsageError(f"{path} is a file. Give a folder.")
    return uri


def empty_folder(path: PathLike) -> str:
    uri = lasting_folder(path)
    if storage.list_files(uri):
        raise UsageError(f"{path} already holds files. Give a new or empty folder.")
    return uri


def whole_output(path: PathLike) -> Output:
    """Open an OUTPUT for a command whose result would pass for all of it."""
    held = Output.finished(path)
    if damage := held.describe_damage():
        raise UsageError(f"Part of {path} is missing. {damage}")
    return held


def _is_uploaded(uri: str) -> bool:
    return "/runtime_resources/working_dir_files/" in uri and not storage.is_remote(uri)
