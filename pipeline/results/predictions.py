"""An OUTPUT's boxes, as predictions that `evaluate` can score against other labels."""

import pyarrow.compute as pc

from pipeline.annotations.predictions import TABLE_COLUMNS, SavedPredictions
from pipeline.core.errors import UsageError
from pipeline.core.pictures import Geometry
from pipeline.results.output import Output


def saved_predictions(output: Output) -> SavedPredictions:
    """Read every box, from `matches` where it covers an image: it reaches to the score floor."""
    saved, units = SavedPredictions(), output.units
    images = output.read("images", units)
    images = images.filter(pc.equal(images["status"], "ok"))
    models = pc.unique(images["model"]).to_pylist()
    if len(models) != 1:
        raise UsageError(
            f"{output.uri} holds the labels of {len(models)} models. Evaluate one model's OUTPUT."
        )
    saved.model = models[0]
    for row in images.select(["image", *Geometry._fields]).to_pylist():
        image = row.pop("image")
        saved.geometries[image] = Geometry(**row)
        saved.images[image] = len(saved.images)
    unmatched = images.filter(pc.invert(images["has_labels"]))["image"].combine_chunks()
    saved.cut_off = len(unmatched)
    for unit in units:
        saved.add_table(output.table("matches", unit, TABLE_COLUMNS).drop_null())
        if unit.labelled < unit.images:
            rows = output.table("detections", unit, TABLE_COLUMNS)
            saved.add_table(rows.filter(pc.is_in(rows["image"], unmatched)))
    return saved
