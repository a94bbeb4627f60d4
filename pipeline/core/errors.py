"""Errors that a user can act on. The command prints them as one line, with no traceback."""


class LookonceError(Exception):
    """The work failed. The message names the object and the remedy."""

    exit_status = 1


class UsageError(LookonceError):
    """The request is wrong, or is refused because it would lose or mix data."""

    exit_status = 2


class NothingFoundError(UsageError):
    """An input names no images."""


class StorageError(LookonceError):
    """A read or write failed. It may work next time, so the work stays unfinished."""


class DeniedError(StorageError):
    """The store refuses access."""


class ShardError(LookonceError):
    """A shard is cut short, damaged or past a limit."""


class LabelError(LookonceError):
    """A label file cannot be read, or does not say clearly which image it describes."""


class ImageError(LookonceError):
    """An image's own bytes are at fault. This is the only error that becomes a finished row."""


def require_share(option: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise UsageError(f"{option} is {value}. It must be from 0 to 1.")
