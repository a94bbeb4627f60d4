"""The schemas of the tables under OUTPUT."""

import pyarrow as pa

from pipeline.metrics.tables import AP, MATCHES
from pipeline.storage.parquet import BOX, COUNT, FIGURE, FLAG, SCORE, TEXT, TIME, schema_of

_ORIGIN = {"model": TEXT, "run": TEXT, "labelled_at": TIME}

DETECTIONS = schema_of(image=TEXT, label=TEXT, score=SCORE, **BOX, verdict=TEXT, **_ORIGIN)
IMAGES = schema_of(
    image=TEXT,
    source=TEXT,
    key=TEXT,
    width=pa.int32(),
    height=pa.int32(),
    orientation=pa.int8(),
    status=TEXT,
    error=TEXT,
    detections=pa.int32(),
    has_labels=FLAG,
    label_id=TEXT,
    content_hash=TEXT,
    remarks=TEXT,
    **_ORIGIN,
)
AP_HISTORY = AP.append(pa.field("run", TEXT))
RUNS = schema_of(
    run=TEXT,
    command=TEXT,
    status=TEXT,
    started_at=TIME,
    finished_at=TIME,
    seconds=FIGURE,
    startup_seconds=FIGURE,
    images=COUNT,
    errors=COUNT,
    empty_images=COUNT,
    detections=COUNT,
    units=COUNT,
    skipped_images=COUNT,
    images_per_second=FIGURE,
    model=TEXT,
    device=TEXT,
    precision=TEXT,
    workers=COUNT,
    boxes_per_class=TEXT,
    mean_score=FIGURE,
    reference_map=FIGURE,
    problems=pa.list_(TEXT),
    flags=pa.list_(TEXT),
    settings=TEXT,
    versions=TEXT,
    statistics=TEXT,
)

TRUTHS = schema_of(
    image=TEXT, label=TEXT, **dict.fromkeys(BOX, FIGURE), difficult=FLAG, crowd=FLAG, run=TEXT
)
ORIGINALS = schema_of(image=TEXT, original_hash=TEXT, run=TEXT)
FRAMES = schema_of(image=TEXT, video=TEXT, frame=COUNT, seconds=FIGURE)

#: The tables to which a unit of work adds one file. Each has an `image` column.
UNIT_TABLES = {
    "detections": DETECTIONS,
    "matches": MATCHES,
    "truths": TRUTHS,
    "originals": ORIGINALS,
    "frames": FRAMES,
    "images": IMAGES,
}
TABLES = UNIT_TABLES | {"ap": AP, "ap_history": AP_HISTORY, "runs": RUNS}
