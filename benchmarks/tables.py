"""Planning, exporting, reporting and reading, on OUTPUTs grown by copying one real unit."""

import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow.compute as pc

from benchmarks.harness import lookonce, show
from benchmarks.inputs import add_latency, s3_server
from pipeline import storage
from pipeline.core.digest import fingerprint
from pipeline.core.threads import threaded_map
from pipeline.results import Output
from pipeline.results.units import describe, table_file
from pipeline.storage import parquet
from tests.support.models import save_colour_model
from tests.support.scenes import put, scene, shard, tar_bytes

_NAMES_A_FILE = 50_000  # file systems limit hard links


def grown(seed: Path, folder: Path, units: int, with_rows: bool = True) -> Path:
    """An OUTPUT as if the seed's one shard had been labelled under `units` names."""
    ledger = Output(shutil.copytree(seed, folder / "out")).ledger
    [unit] = [unit for unit in ledger.units.values() if not unit.labelled]
    [covered] = unit.covered
    rows = {name: parquet.read_table(table_file(ledger.output, name, unit)) for name in unit.tables}
    (folder / "in").mkdir()
    for number in range(units - 1):
        uri = f"{folder}/in/{number:06}.tar"
        if number % _NAMES_A_FILE:
            os.link(f"{folder}/in/{number - 1:06}.tar", uri)
        else:
            shutil.copy2(covered.name, uri)
        copy = replace(unit, id=fingerprint(number), **describe([covered._replace(name=uri)]))
        ledger.units[copy.id] = copy
        for name, table in rows.items():
            if not with_rows:  # a rerun only looks whether the files are there
                Path(table_file(ledger.output, name, copy)).touch()
                continue
            for column in {"image", "source"} & set(table.column_names):
                renamed = pc.replace_substring(table[column], covered.name, uri)
                table = table.set_column(table.column_names.index(column), column, renamed)
            parquet.write_table(table_file(ledger.output, name, copy), table)
    ledger.save()
    return folder / "out"


def run(_photos: Path, scratch: Path) -> None:
    model, seed = save_colour_model(scratch / "model"), scratch / "seed"
    unlabelled = tar_bytes({f"{n}.png": scene(n, 7).png() for n in range(1000)})
    put(scratch / "in", {"a.tar": unlabelled, "b.tar": shard(range(500), 3)})
    lookonce("detect", scratch / "in", seed, "--model", model)

    output = grown(seed, scratch / "plan", 100_000, with_rows=False)
    rerun = lookonce("detect", scratch / "plan/in", output, "--model", model)
    show("a rerun over 100,000 finished units", f"{rerun.seconds:.1f} s, {rerun.driver_mb:.0f} MB")

    for units in (10, 100):
        output = grown(seed, scratch / f"export{units}", units)
        for format in ("coco", "yolo", "voc", "label-studio") if units == 100 else ("coco",):
            done = lookonce(
                "export", output, output.parent / format, "--format", format, "--no-images"
            )
            show(
                f"export, {10_000 * units:,} boxes, {format}",
                f"{done.seconds:.1f} s, {done.driver_mb:.0f} MB",
            )

    for name, output in (("1,500", seed), ("a million", grown(seed, scratch / "report", 1000))):
        seconds = lookonce("report", output).seconds
        show(
            f"report, {name} images",
            f"{seconds:.1f} s, {(output / 'report.html').stat().st_size / 1e6:.2f} MB",
        )

    with s3_server(scratch) as server:
        folder, nights = (
            f"{server.new_bucket()}/detections",
            pd.date_range("2026-01-01", periods=365),
        )
        data = storage.read(parquet.table_files(f"{seed}/detections")[0])
        uris = (f"{folder}/night={night:%F}/{n}.parquet" for night in nights for n in range(20))
        list(threaded_map(lambda uri: storage.write(uri, data), uris, 4))
        add_latency(server)
        ways = {
            "by its folder": lambda: pd.read_parquet(f"{folder}/night=2026-06-01"),
            "by a filter": lambda: pd.read_parquet(folder, filters=[("night", "=", "2026-06-01")]),
        }
        for way, read in ways.items():
            started, rows = time.perf_counter(), len(read())
            show(
                f"pandas, a night of 365 on S3, {way}",
                f"{time.perf_counter() - started:.1f} s, {rows:,} rows",
            )
