"""Files on disks and in clouds behind one set of functions, and the records kept in them."""

from pipeline.storage.files import (
    delete,
    is_remote,
    list_files,
    move,
    name_of,
    open_in_part,
    open_seekable,
    parent_of,
    read,
    resolve,
    stat,
    without_secrets,
    write,
    write_many,
    writing,
)
from pipeline.storage.store import Entry

__all__ = [
    "Entry",
    "delete",
    "is_remote",
    "list_files",
    "move",
    "name_of",
    "open_in_part",
    "open_seekable",
    "parent_of",
    "read",
    "resolve",
    "stat",
    "without_secrets",
    "write",
    "write_many",
    "writing",
]
