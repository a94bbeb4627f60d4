"""Replacing files of an OUTPUT all or not at all, whenever the driver dies.

Everything new is first written aside, the next ledger too. Then `_lookonce/swap.json` lists the
moves and deletions that are left. From there on, whoever holds the lease finishes them.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain

from pipeline import storage
from pipeline.core.threads import chunks, threaded_map
from pipeline.results.journal import FORMAT_VERSION
from pipeline.results.ledger import Ledger, write_ledger
from pipeline.results.staging import staging_folder
from pipeline.results.units import Unit
from pipeline.storage.documents import read_document, write_document
from pipeline.storage.lease import STATE_FOLDER, check_held

Move = tuple[str, str]
_CHANGES_AT_ONCE = 16  # only these lack rows at any moment


@dataclass
class Change:
    """One source's or one unit's share of a swap. Old rows go before new ones come."""

    shrink: list[Move] = field(default_factory=list)  # files that gain no image
    remove: list[str] = field(default_factory=list)
    add: list[Move] = field(default_factory=list)
    units: dict[str, Unit | None] = field(default_factory=dict)  # as they will be; None if gone

    def extend(self, other: "Change") -> None:
        self.shrink += other.shrink
        self.remove += other.remove
        self.add += other.add
        self.units |= other.units


def swap(ledger: Ledger, lease: str, changes: Sequence[Change]) -> None:
    """Make the changes. The ledger must be settled."""
    if not changes:
        return
    output, after = ledger.output, dict[str, Unit | None](ledger.units)
    for change in changes:
        after |= change.units
    units = {unit.id: unit for unit in after.values() if unit}
    next_ledger = f"{aside(output)}/ledger.parquet"
    write_ledger(next_ledger, units.values())

    def relative(uris: Iterable[str]) -> list[str]:
        return [uri.removeprefix(output + "/") for uri in uris]

    steps = [
        {
            "shrink": [relative(move) for change in some for move in change.shrink],
            "remove": relative(chain.from_iterable(change.remove for change in some)),
            "add": [relative(move) for change in some for move in change.add],
        }
        for some in [*chunks(changes, _CHANGES_AT_ONCE), [Change(add=[(next_ledger, ledger.uri)])]]
    ]
    check_held(lease)
    write_document(_record(output), FORMAT_VERSION, {"steps": steps})
    finish_swap(output, lease)
    ledger.units = units


def finish_swap(output: str, lease: str) -> None:
    """Take the steps of a swap that is on record. Safe to interrupt and to repeat."""
    if not is_swapping(output):
        return
    waiting = {entry.uri for entry in storage.list_files(staging_folder(output))}
    for step in read_document(_record(output), FORMAT_VERSION)["steps"]:
        check_held(lease)
        _move(output, step["shrink"], waiting)
        storage.delete([f"{output}/{path}" for path in step["remove"]])
        _move(output, step["add"], waiting)
    storage.delete([_record(output)])


def is_swapping(output: str) -> bool:
    return storage.stat(_record(output)) is not None


def aside(output: str) -> str:
    """Where the driver prepares a swap's files."""
    return f"{staging_folder(output)}/swap"


def _move(output: str, moves: Iterable[Sequence[str]], waiting: Collection[str]) -> None:
    whole = [(f"{output}/{source}", f"{output}/{destination}") for source, destination in moves]
    list(threaded_map(lambda move: storage.move(*move), (m for m in whole if m[0] in waiting)))


def _record(output: str) -> str:
    return f"{output}/{STATE_FOLDER}/swap.json"
