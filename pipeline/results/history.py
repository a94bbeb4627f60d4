"""Reading the `runs` table, which even an OUTPUT with no images, or one in mid-commit, has."""

from typing import Any

from pipeline.results.tables import RUNS
from pipeline.storage import parquet


def recent_runs(output: str, most: int) -> list[dict[str, Any]]:
    """The rows of the last `most` runs, oldest first."""
    return parquet.read_tables(parquet.table_files(f"{output}/runs")[-most:], RUNS).to_pylist()
