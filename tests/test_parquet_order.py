"""A Parquet shard of several slices is read again in the order of the tables, not of its rows."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.inputs.originals import Originals
from pipeline.report.page import write_report
from tests.support.results import table
from tests.support.scenes import scene


@pytest.mark.slow
def test_report_on_a_shard_of_2200_photos(detect, tmp_path):
    photos = [scene(seed).png() for seed in range(2200)]
    pq.write_table(pa.table({"image": photos}), tmp_path / "a.parquet")
    detect(tmp_path / "a.parquet")
    write_report(tmp_path / "out")
    assert "data:image/" in (tmp_path / "out/report.html").read_text()

    rows = table(tmp_path / "out", "images").set_index("key", drop=False)
    with Originals() as originals:
        backwards = [originals.read(rows.loc[f"row-{n}"].to_dict()) for n in range(2199, -1, -1)]
    assert backwards == photos[::-1]
