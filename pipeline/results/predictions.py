"""An OUTPUT's boxes, as predictions that `evaluate` can score against other labels."""

import pyarrow.compute as pc

from pipeline import storage
from pipeline.annotations.predictions import TABLE_COLUMNS, SavedPredictions
from pipeline.core.errors import UsageError
from pipeline.core.pictures import Geometry
from pipeline.results.tables import IMAGES
from pipeline.storage import parquet


def is_output(uri: str) -> bool:
    return all(storage.list_files(f"{uri}/{table}") for table in ("detections", "images"))


def saved_predictions(output: str) -> SavedPredictions:
    """Read every box, from `matches` where it covers an image: it reaches to the score floor."""
    saved = SavedPredictions()
    images = parquet.read_folder(f"{output}/images", IMAGES)
    images = images.filter(pc.equal(images["status"], "ok"))
    models = pc.unique(images["model"]).to_pylist()
    if len(models) != 1:
        raise UsageError(
            f"{output} holds the labels of {len(models)} models. Evaluate one model's OUTPUT."
        )
    saved.model = models[0]
    for row in images.select(["image", *Geometry._fields]).to_pylist():
        image = row.pop("image")
        saved.geometries[image] = Geometry(**row)
        saved.images[image] = len(saved.images)
    unmatched = images.filter(pc.invert(images["has_labels"]))["image"].combine_chunks()
    saved.cut_off = len(unmatched)
    for uri in parquet.table_files(f"{output}/matches"):
        saved.add_table(parquet.read_table(uri, TABLE_COLUMNS).drop_null())
    for uri in parquet.table_files(f"{output}/detections") if len(unmatched) else ():
        rows = parquet.read_table(uri, TABLE_COLUMNS)
        saved.add_table(rows.filter(pc.is_in(rows["image"], unmatched)))
    return saved
