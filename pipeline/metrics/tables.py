"""The schemas of `matches` and `ap`."""

import pyarrow as pa

from pipeline.storage.parquet import BOX, COUNT, FIGURE, SCORE, TEXT, schema_of

MATCHES = schema_of(
    image=TEXT,
    label=TEXT,
    score=FIGURE,
    outcome=TEXT,
    **BOX,
    iou=SCORE,
    true_label=TEXT,
    coco_hits=pa.int16(),
    coco_ignored=pa.int16(),
    model=TEXT,
    run=TEXT,
)
AP = schema_of(
    model=TEXT,
    protocol=TEXT,
    label=TEXT,
    ap=FIGURE,
    truths=COUNT,
    ap_low=FIGURE,
    ap_high=FIGURE,
    ap50=FIGURE,
    ap75=FIGURE,
    iou=TEXT,
    score_floor=FIGURE,
    images=COUNT,
)
