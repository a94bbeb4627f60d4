"""AP over everything that an OUTPUT holds."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from pipeline import storage
from pipeline.annotations.pairing import LabelOwners
from pipeline.core.digest import fingerprint
from pipeline.core.threads import threaded_map
from pipeline.metrics.ap import ap_table
from pipeline.metrics.matching import SCORE_FLOOR
from pipeline.metrics.ranking import MATCH_COLUMNS, MatchRows, Ranking, content_order, rank
from pipeline.metrics.tables import AP, MATCHES
from pipeline.results.model_records import read_model_record
from pipeline.results.units import Unit, table_file
from pipeline.storage import parquet

_SCORED_KEY = b"lookonce.scored"
_IMAGE_COLUMNS = ("image", "key", "content_hash", "status", "has_labels", "label_id")


def rank_units(
    output: str, units: Sequence[Unit], classes: Sequence[str], without: Collection[str] = ()
) -> Ranking:
    """The units' matches, less the images with a hash in `without`, and exported copies of them."""
    left_out = pa.array(list(without), pa.string())

    def read(unit: Unit) -> tuple[pa.Table, MatchRows]:
        images = parquet.read_table(table_file(output, "images", unit), _IMAGE_COLUMNS)
        images = images.filter(
            pc.and_not(images["has_labels"], pc.is_in(images["content_hash"], left_out))
        )
        if without and "originals" in unit.tables:
            copies = parquet.read_table(table_file(output, "originals", unit))
            seen = copies.filter(pc.is_in(copies["original_hash"], left_out))["image"]
            images = images.filter(pc.invert(pc.is_in(images["image"], seen.combine_chunks())))
        matches = parquet.read_table(table_file(output, "matches", unit), MATCH_COLUMNS)
        return images, MatchRows.of(matches, images["image"].to_pylist(), classes)

    owners = LabelOwners()  # a run that died may have left a contested label unnoticed
    hashes: list[str] = []
    keys: list[str] = []
    parts = [MatchRows.of(MATCHES.empty_table(), [], classes)]
    for images, rows in threaded_map(read, units, 8):
        for claim in images.select(["label_id", "image", "content_hash"]).drop_null().to_pylist():
            owners.claim(**claim)
        parts.append(rows._replace(image=rows.image + len(hashes)))
        hashes += images["content_hash"].to_pylist()
        keys += images["key"].to_pylist()
    rows = MatchRows.join(parts)
    return rank(rows._replace(image=content_order(hashes, keys)[rows.image]), classes, len(hashes))


def contests(output: str, units: Sequence[Unit]) -> list[dict[str, Unit | None]]:
    """For each label that different pictures took: their names, with the unit if it scores them."""
    claiming = [unit for unit in units if unit.claims]
    files = (table_file(output, "images", unit) for unit in claiming)
    claims: dict[str, list[tuple[str, str, Unit | None]]] = defaultdict(list)
    tables = threaded_map(lambda uri: parquet.read_table(uri, _IMAGE_COLUMNS), files, 8)
    for unit, images in zip(claiming, tables, strict=True):
        for row in images.filter(pc.field("status") == "ok").drop_null().to_pylist():
            claim = row["content_hash"], row["image"], unit if row["has_labels"] else None
            claims[row["label_id"]].append(claim)
    return [
        {image: unit for _, image, unit in rivals}
        for rivals in claims.values()
        if len({content for content, _, _ in rivals}) > 1 and any(unit for _, _, unit in rivals)
    ]


def current_ap(output: str, units: Sequence[Unit]) -> pa.Table | None:
    """The `ap` table, if it was computed from these very units."""
    if not storage.stat(ap_uri(output)):
        return None
    held = parquet.read_table(ap_uri(output))
    return held if held.schema.metadata.get(_SCORED_KEY) == _version(units) else None


def write_ap(output: str, units: Sequence[Unit]) -> pa.Table:
    parts = [AP.empty_table()]
    for model in sorted({unit.model for unit in units if unit.labelled}):
        own = [unit for unit in units if unit.labelled and unit.model == model]
        ranking = rank_units(output, own, read_model_record(output, model).classes)
        parts.append(ap_table(ranking, model, SCORE_FLOOR))
    ap = pa.concat_tables(parts)
    metadata = ap.schema.metadata | {_SCORED_KEY: _version(units)}
    parquet.write_table(ap_uri(output), ap.replace_schema_metadata(metadata))
    return ap


def ap_uri(output: str) -> str:
    return f"{output}/ap/ap.parquet"


def _version(units: Sequence[Unit]) -> bytes:
    return fingerprint(sorted(unit.stamp for unit in units if unit.labelled)).encode()
