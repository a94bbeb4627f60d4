"""Finding the files of any detector's saved predictions, and reading each in its form."""

from pipeline.annotations import json_results, text_results, yolo
from pipeline.annotations.candidates import read_limited
from pipeline.annotations.class_lists import ClassLists
from pipeline.annotations.named import NamedLabels, text_members
from pipeline.annotations.parsing import parsing
from pipeline.annotations.saved import TABLE_COLUMNS, SavedPredictions
from pipeline.annotations.surroundings import class_lists_around
from pipeline.core.errors import UsageError
from pipeline.core.kinds import Kind, as_path, kind_of, suffix_of
from pipeline.core.limits import MAX_DATASET_LABEL_BYTES
from pipeline.storage import name_of, parquet
from pipeline.storage.archives import Member
from pipeline.storage.files import PathLike
from pipeline.storage.listing import Listing, is_clutter, list_input

__all__ = ["TABLE_COLUMNS", "SavedPredictions", "read_predictions"]

_FORMS = (
    "a lookonce OUTPUT, COCO results, Ultralytics' or MegaDetector's output, "
    "or VOC text files such as comp4_det_test_dog.txt"
)


def read_predictions(path: PathLike, labels: NamedLabels) -> SavedPredictions:
    listing = list_input(path)
    files = _files(listing)
    results = [
        where
        for where in files
        if suffix_of(where) in ("parquet", "json", "txt")
        and not yolo.may_list_classes(name_of(as_path(where)))
    ]
    # A VOC kit keeps its image lists near its results. Ultralytics saves one run in two forms.
    results = (
        [where for where in results if text_results.class_of_file(where)]
        or [where for where in results if where == f"{listing.root}/predictions.json"]
        or results
    )
    if not results:
        raise UsageError(f"{path} holds no predictions. Give {_FORMS}.")
    saved = SavedPredictions()
    for where in results:
        if suffix_of(where) == "parquet":
            with parsing(where, f"a table with the columns {', '.join(TABLE_COLUMNS)}"):
                saved.add_table(parquet.read_table(where, TABLE_COLUMNS))
            continue
        data = read_limited(files[where], where, MAX_DATASET_LABEL_BYTES)
        if suffix_of(where) == "json":
            json_results.read_json(data, where, labels, saved)
        else:
            text_results.read_text(data, where, saved)
    if any(name.isdigit() for name in saved.classes):
        near = {as_path(where): member for where, member in files.items()}
        near |= {entry.uri: Member.of(entry) for entry in class_lists_around(listing)}
        if classes := ClassLists(near, "").nearest(as_path(results[0])):
            saved.class_list = classes.names
    return saved


def _files(listing: Listing) -> dict[str, Member]:
    files: dict[str, Member] = {}
    for entry in listing.chosen:
        if kind_of(entry.uri) is Kind.SHARD and suffix_of(entry.uri) != "parquet":
            files |= {f"{entry.uri}#{name}": member for name, member in text_members(entry).items()}
        elif not is_clutter(listing.relative(entry.uri)):
            files[entry.uri] = Member.of(entry)
    return files
