"""The DEST of a `pack` while it is being written: its marker, and a receipt for each shard."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from pipeline import storage
from pipeline.annotations.account import LabelAccount, Note
from pipeline.core.errors import UsageError
from pipeline.core.progress import Progress
from pipeline.inputs.packs import UNFINISHED_PACK
from pipeline.storage.documents import read_document, write_document
from pipeline.storage.lease import STATE_FOLDER, check_held, exclusive
from pipeline.storage.local import PARTIAL_NAME

FORMAT_VERSION = 1
_SHARD = re.compile(r"shard-\d{6,}\.tar")
_SCRATCH = re.compile(r"\.shard-\d{6,}\.json|" + PARTIAL_NAME)
_BY_NOTE, _SETS = ("notes", "examples"), ("named_fitted", "named_outranked")  # of `LabelAccount`


@dataclass
class Receipt:
    """What one shard holds, which is all that a later run needs in order to go on after it."""

    last: tuple[int, int, int] = (0, 0, -1)  # its last image's group, slice and place in the slice
    names: list[str] = field(default_factory=list)
    image_bytes: int = 0
    labelled: int = 0
    claims: list[tuple[str, str, str]] = field(default_factory=list)  # for `LabelOwners`
    remarks: Counter[str] = field(default_factory=Counter)
    account: LabelAccount = field(default_factory=LabelAccount)  # of the slices that begin in it

    def stored(self) -> dict[str, Any]:
        account = vars(self.account).copy()
        account |= {name: {n.name: v for n, v in account[name].items()} for name in _BY_NOTE}
        return vars(self) | {"account": account | {n: sorted(account[n]) for n in _SETS}}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Receipt":
        account = stored["account"]
        account |= {name: {Note[n]: v for n, v in account[name].items()} for name in _BY_NOTE}
        account |= {name: set(account[name]) for name in _SETS}
        stored["account"] = LabelAccount(**account)
        return cls(**stored)


class PackFolder:
    def __init__(self, uri: str, lease: str) -> None:
        self.uri, self._lease = uri, lease
        self._marker = f"{uri}/{UNFINISHED_PACK}"

    def shard(self, number: int) -> str:
        return f"{self.uri}/shard-{number:06}.tar"

    def begin(self, input: str, plan: str) -> list[Receipt]:
        """Mark the folder, and return the receipts of the shards that need no writing again.

        `plan` changes with anything that decides what the shards hold.
        """
        earlier = read_document(self._marker, FORMAT_VERSION) if storage.stat(self._marker) else {}
        if earlier.get("input", input) != input:
            raise UsageError(
                f"{self.uri} holds an unfinished pack of {earlier['input']}. "
                "Finish that one, or give a new or empty folder."
            )
        files, receipts = set(self._files(_SHARD, _SCRATCH)), list[Receipt]()
        while earlier.get("plan") == plan:
            pair = {self.shard(len(receipts)), self._receipt(len(receipts))}
            if not pair <= files:
                break
            files -= pair
            stored = read_document(self._receipt(len(receipts)), FORMAT_VERSION)
            receipts.append(Receipt.restored(stored))
        storage.delete(sorted(files))
        write_document(self._marker, FORMAT_VERSION, {"input": input, "plan": plan})
        return receipts

    def record(self, number: int, receipt: Receipt) -> None:
        check_held(self._lease)
        write_document(self._receipt(number), FORMAT_VERSION, receipt.stored())

    def finish(self) -> None:
        check_held(self._lease)
        storage.delete(self._files(_SCRATCH))
        storage.delete([self._marker])

    def abandon(self) -> None:
        storage.delete(self._files(_SHARD))
        self.finish()

    def _receipt(self, number: int) -> str:
        return f"{self.uri}/.shard-{number:06}.json"

    def _files(self, *names: re.Pattern[str]) -> list[str]:
        uris = (entry.uri for entry in storage.list_files(self.uri, recursive=False))
        return [uri for uri in uris if any(name.fullmatch(storage.name_of(uri)) for name in names)]


def require_new_or_unfinished(uri: str) -> None:
    names = [entry.uri.removeprefix(f"{uri}/") for entry in storage.list_files(uri)]
    left_by_a_kill = (n.startswith(f"{STATE_FOLDER}/leases/") or _SCRATCH.match(n) for n in names)
    if UNFINISHED_PACK not in names and not all(left_by_a_kill):
        raise UsageError(f"{uri} already holds files. Give a new or empty folder.")


@contextmanager
def holding(uri: str, progress: Progress) -> Iterator[PackFolder]:
    """Wait for any other `pack` into this folder, then hold it."""
    try:
        with exclusive(uri, progress) as lease:
            require_new_or_unfinished(uri)
            yield PackFolder(uri, lease)
    finally:
        for folder in () if storage.is_remote(uri) else (f"{STATE_FOLDER}/leases", STATE_FOLDER):
            with suppress(OSError):
                os.rmdir(f"{uri}/{folder}")
