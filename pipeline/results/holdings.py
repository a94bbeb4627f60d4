"""Finding the rows that an OUTPUT holds for a source, by whatever path either was reached."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.core.names import printable
from pipeline.inputs.sources import Source
from pipeline.results.output import Output
from pipeline.results.units import Covered, Unit

Held = list[tuple[Unit, Covered]]


class Alias(NamedTuple):
    """Rows under a second name for a source, which go once that source's own are up to date."""

    source: str  # its path in this run's input
    held: Held


class Holdings:
    def __init__(self, output: Output, sources: Sequence[Source]) -> None:
        self.aliases: list[Alias] = []
        self._owners = {source.name: source.identity for source in sources}
        self._by_name: dict[str, Held] = defaultdict(list)
        self._names_of: dict[str, set[str]] = defaultdict(set)  # of links, by their target
        paths = [printable(path) for s in sources for path in {s.entry.uri, s.name, s.identity}]
        first, last = min(paths, default=""), max(paths, default="")
        for unit in output.ledger.units.values():
            if unit.links or (unit.first <= last and unit.last >= first):
                for covered in unit.covered:
                    self._by_name[covered.name].append((unit, covered))
                    if covered.target:
                        self._names_of[covered.target].add(covered.name)

    def find(self, source: Source) -> tuple[Source, Held]:
        """The source under the name that its rows have, and the units that hold them."""
        identity = source.identity
        # A link that now leads elsewhere has handed its name to that other file.
        links = sorted(self._names_of.get(identity, ()))
        same_file = [
            name
            for name in (identity, *links)
            if self._identity_of(name) == identity and self._owners.get(name, identity) == identity
        ]
        same_file.sort(key=lambda name: -sum(c.labelled for _, c in self._by_name[name]))
        # Format version 1 named a source by the path that its listing took.
        seen_as = (
            [source.entry.uri] if self._identity_of(source.entry.uri) == source.entry.uri else []
        )
        names = [
            n for n in dict.fromkeys([*same_file, source.name, *seen_as]) if n in self._by_name
        ]
        if not names:
            return source, []
        name, *others = names
        self.aliases += [Alias(source.entry.uri, self._by_name[other]) for other in others]
        if name != source.name:
            entry = source.entry._replace(target=identity if identity != name else "")
            source = source._replace(entry=entry, real_name=name)
        return source, self._by_name[name]

    def _identity_of(self, name: str) -> str | None:
        held = self._by_name.get(name)
        return held[0][1].identity if held else None
