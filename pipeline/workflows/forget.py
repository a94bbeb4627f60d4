"""`lookonce forget`: removing the rows of some inputs from an OUTPUT."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline import storage
from pipeline.core.errors import UsageError
from pipeline.core.names import printable
from pipeline.core.progress import SILENT, Progress
from pipeline.results import Output, writing
from pipeline.results.input_tables import InputTables
from pipeline.results.runs import Run
from pipeline.storage.addresses import is_url
from pipeline.storage.files import PathLike
from pipeline.storage.listing import matcher


@dataclass(frozen=True)
class Forgotten:
    sources: list[str]
    images: int


def forget(
    output: PathLike,
    glob: PathLike | Sequence[PathLike],
    *,
    dry_run: bool = False,
    progress: Progress = SILENT,
) -> Forgotten:
    """Remove every row of the files that a path or glob names, whether or not they still exist.

    A manifest stands for every file that it has named.
    """
    globs = [glob] if isinstance(glob, str | os.PathLike) else list(glob)
    uri = storage.resolve(output)
    if not Output.is_at(uri):
        raise UsageError(f"{output} holds no results. Give the OUTPUT folder of `lookonce detect`.")
    if dry_run:
        return _choose(Output(uri), InputTables(uri), globs)[0]

    with writing(uri, progress) as held:
        inputs = InputTables(uri)
        forgotten, names, manifests = _choose(held, inputs, globs)
        run = Run(
            command="forget", output=uri, settings={"glob": globs, "images": forgotten.images}
        )
        held.remove_sources(names)
        inputs.forget([*map(printable, forgotten.sources), *manifests])
        run.model = held.latest_model() if held.units else ""
        run.ap, _ = held.update_ap()
        run.record()
    return forgotten


def _choose(
    output: Output, inputs: InputTables, globs: Sequence[PathLike]
) -> tuple[Forgotten, dict[str, set[str]], list[str]]:
    """The sources that match, the same by unit id, and the manifests. Each glob must match."""
    matchers = {os.fspath(glob): matcher(glob) for glob in globs}
    unused, images = set(matchers), 0
    names: dict[str, set[str]] = {}
    # Only by its own path: a glob or a folder that happens to hold one must not reach further.
    paths = {storage.resolve(g): g for g in matchers if not is_url(g)}
    manifests = [name for name in inputs.manifests() if name in paths]
    listed = {file for name in manifests for file in inputs.files_named_by(name)}
    unused -= {paths[name] for name in manifests}
    for unit in output.ledger.units.values():
        for source in unit.covered:
            spellings = {source.name, printable(source.name), source.identity}
            fitting = {g for g, matches in matchers.items() if any(map(matches, spellings))}
            if fitting or not listed.isdisjoint(spellings):
                names.setdefault(unit.id, set()).add(source.name)
                images += source.images
                unused -= fitting
    if unused:
        example = next((f", such as {unit.first}" for unit in output.ledger.units.values()), "")
        raise UsageError(
            f"{min(unused)} matches no input of {output.uri}. Give whole files or folders, as the "
            f"`source` column names them{example}. A glob that starts with * matches anywhere."
        )
    return Forgotten(sorted(set().union(*names.values())), images), names, manifests
