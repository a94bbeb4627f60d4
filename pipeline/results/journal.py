"""What a run leaves behind as it goes, so that the next can carry on from wherever it died.

Under `OUTPUT/_lookonce/journal`, in the order of writing:

    run-<run>.json              this run writes to this night's partition
    done-<unit>-<run>.json      the marker: this unit's files are all in place
"""

from dataclasses import asdict, dataclass, field

from pipeline import storage
from pipeline.core.threads import threaded_map
from pipeline.results.units import Unit
from pipeline.results.version1 import Eviction
from pipeline.storage.documents import read_document, write_document
from pipeline.storage.lease import STATE_FOLDER

FORMAT_VERSION = 2


@dataclass
class Journal:
    files: list[str] = field(default_factory=list)
    nights: dict[str, str] = field(default_factory=dict)  # by run
    done: list[Unit] = field(default_factory=list)
    evictions: list[Eviction] = field(default_factory=list)  # only version 1 wrote these


def read_journal(output: str) -> Journal:
    journal = Journal([entry.uri for entry in storage.list_files(_folder(output))])
    whole = [uri for uri in journal.files if uri.endswith(".json")]
    for record in threaded_map(lambda uri: read_document(uri, FORMAT_VERSION), whole):
        if "evictions" in record:
            journal.evictions += [Eviction(*fields) for fields in record["evictions"]]
        elif "unit" in record:
            journal.done.append(Unit(**record["unit"]))
        else:
            journal.nights[record["run"]] = record["night"]
    return journal


def mark_started(output: str, run: str, night: str) -> None:
    uri = f"{_folder(output)}/run-{run}.json"
    write_document(uri, FORMAT_VERSION, {"run": run, "night": night})


def mark_done(output: str, unit: Unit) -> None:
    uri = f"{_folder(output)}/done-{unit.id}-{unit.run}.json"
    write_document(uri, FORMAT_VERSION, {"unit": asdict(unit)})


def _folder(output: str) -> str:
    return f"{output}/{STATE_FOLDER}/journal"
