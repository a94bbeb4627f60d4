"""AP over everything that an OUTPUT holds, and verdicts brought up to date."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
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
from pipeline.metrics.thresholds import Thresholds
from pipeline.results.ledger import Ledger
from pipeline.results.units import Unit, table_file
from pipeline.storage import parquet

_SCORED_KEY = b"lookonce.scored"


def labelled_units(ledger: Ledger, model: str) -> list[Unit]:
    return [unit for unit in ledger.in_input_order() if unit.labelled and unit.model == model]


def stored_ranking(ledger: Ledger, model: str, without: Collection[str] = ()) -> Ranking:
    """One model's matches, less the images whose content hashes are in `without`."""
    classes = ledger.described_model(model)["classes"]
    left_out = pa.array(list(without), pa.string())

    def read(unit: Unit) -> tuple[pa.Table, MatchRows]:
        columns = ("image", "key", "content_hash", "has_labels", "label_id")
        images = parquet.read_table(table_file(ledger.output, "images", unit), columns)
        images = images.filter(
            pc.and_not(images["has_labels"], pc.is_in(images["content_hash"], left_out))
        )
        matches = parquet.read_table(table_file(ledger.output, "matches", unit), MATCH_COLUMNS)
        return images, MatchRows.of(matches, images["image"].to_pylist(), classes)

    owners = LabelOwners()
    hashes: list[str] = []
    keys: list[str] = []
    parts = [MatchRows.of(MATCHES.empty_table(), [], classes)]
    for images, rows in threaded_map(read, labelled_units(ledger, model), 8):
        for claim in images.select(["label_id", "image", "content_hash"]).drop_null().to_pylist():
            owners.claim(**claim)
        parts.append(rows._replace(image=rows.image + len(hashes)))
        hashes += images["content_hash"].to_pylist()
        keys += images["key"].to_pylist()
    rows = MatchRows.join(parts)
    return rank(rows._replace(image=content_order(hashes, keys)[rows.image]), classes, len(hashes))


def update_ap(ledger: Ledger) -> pa.Table:
    """Rewrite `ap`, unless it was computed from these very units."""
    uri = ap_uri(ledger.output)
    scored = sorted((u.model, u.id, u.labelled) for u in ledger.units.values() if u.labelled)
    version = fingerprint(scored).encode()
    if (
        storage.stat(uri)
        and (held := parquet.read_table(uri)).schema.metadata.get(_SCORED_KEY) == version
    ):
        return held
    models = dict.fromkeys(model for model, _, _ in scored)
    parts = [ap_table(stored_ranking(ledger, model), model, SCORE_FLOOR) for model in models]
    ap = pa.concat_tables([AP.empty_table(), *parts])
    parquet.write_table(
        uri, ap.replace_schema_metadata(ap.schema.metadata | {_SCORED_KEY: version})
    )
    return ap


def ap_uri(output: str) -> str:
    return f"{output}/ap/ap.parquet"


def rewrite_verdicts(ledger: Ledger, thresholds: Thresholds) -> int:
    """Give the thresholds' own model's detections new verdicts. Returns how many images that is."""
    stale = stale_verdicts(ledger, thresholds)

    def mark(version: str) -> None:
        ledger.units |= {unit.id: replace(unit, thresholds=version) for unit in stale}
        ledger.save()

    def rewrite(uri: str) -> None:
        rows = parquet.read_table(uri)
        verdicts = thresholds.verdicts(rows["label"], np.asarray(rows["score"]))
        parquet.write_table(
            uri, rows.set_column(rows.schema.get_field_index("verdict"), "verdict", verdicts)
        )

    if stale:
        mark("being rewritten")  # so that an interruption leaves none of them looking current
        list(threaded_map(rewrite, ledger.files("detections", stale)))
        mark(thresholds.version)
    return sum(unit.images for unit in stale)


def stale_verdicts(ledger: Ledger, thresholds: Thresholds) -> list[Unit]:
    version = thresholds.version
    return [
        u for u in ledger.units.values() if u.model == thresholds.model and u.thresholds != version
    ]
