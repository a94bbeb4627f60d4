"""The labels that a Parquet shard keeps beside its images."""

from collections.abc import Sequence

import pyarrow.parquet as pq

from pipeline.annotations import hugging_face
from pipeline.annotations.account import LabelAccount, Note
from pipeline.annotations.candidates import Candidate, Rank
from pipeline.annotations.data_sets import numbered
from pipeline.core.errors import LabelError


def labels_in_parquet(
    table: pq.ParquetFile, images: Sequence[str], uri: str, account: LabelAccount
) -> dict[str, Candidate]:
    """By image. `images` names every row, in order."""
    leaves = [table.schema.column(i).path.split(".") for i in range(len(table.schema))]
    boxes = {leaf[0] for leaf in leaves if not set(leaf).isdisjoint(hugging_face.BOX_KEYS)}
    if not images or "objects" not in boxes:
        if boxes or any(leaf[0] in ("objects", "annotations") for leaf in leaves):
            account.note(Note.FOREIGN, uri)
        return {}
    columns = [
        ".".join(leaf)
        for leaf in leaves
        if leaf in (["width"], ["height"])
        or (leaf[0] == "objects" and not set(leaf).isdisjoint(hugging_face.FIELDS))
    ]
    rows = table.read(columns, use_threads=False).to_pylist()
    features = (table.schema_arrow.metadata or {}).get(b"huggingface", b"{}")
    try:
        names = hugging_face.class_names_in_schema(features, uri)
        entries = hugging_face.parse_rows(list(zip(images, rows, strict=True)), uri, names)
    except LabelError as error:
        account.note(Note.UNREADABLE, str(error))
        return {}
    if not names and (note := numbered(entries)):
        account.note(note, uri)
    account.add(LabelAccount(files=1, entries=len(entries), fitted=len(entries)))
    return {
        entry.image: Candidate(entry.truth, "", (entry.image,), Rank.HUGGING_FACE)
        for entry in entries
        if entry.truth
    }
