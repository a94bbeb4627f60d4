"""What each command prints when it ends."""

from collections import Counter
from collections.abc import Sequence

from pipeline.cli.terminal import show
from pipeline.core.names import counted
from pipeline.metrics.ap import PROTOCOLS
from pipeline.results.runs import Run
from pipeline.yolov1.files import ModelFile


def show_table(rows: Sequence[Sequence[object]]) -> None:
    """The first column to the left, the rest to the right."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        cells = (str(cell).rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        show("  ".join([str(first).ljust(widths[0]), *cells]).rstrip())


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}"


def show_remarks(remarks: Counter[str]) -> None:
    for remark, count in remarks.most_common(10):
        show(f"note: {remark}" + (f" ({count:,} times)" if count > 1 else ""))


def show_run(run: Run) -> None:
    tally = run.tally
    if run.command == "evaluate":
        show(f"Scored {counted(tally.boxes.total(), 'box')} on {counted(tally.images, 'image')}.")
    elif tally.images:
        show(
            f"Labelled {counted(tally.images, 'image')} with {run.model}: "
            f"{counted(tally.boxes.total(), 'box')}, {tally.empty:,} empty, "
            f"{tally.errors:,} unreadable"
            + (f", {run.skipped_images:,} already done." if run.skipped_images else ".")
        )
        show(
            f"{run.images_per_second:,.1f} images/s after {run.startup_seconds:.0f} s of start-up "
            f"({counted(run.workers or 0, f'{run.device} worker')}, {run.precision})."
        )
    elif not run.problems:
        show(f"Nothing new: {counted(run.skipped_images, 'image')} already done.")
    if tally.rescored:
        show(f"Scored {counted(tally.rescored, 'image')} again from the boxes already kept.")
    _show_ap(run)
    if run.reference_map is not None:
        show(f"Reference mAP (VOC07): {percent(run.reference_map)}")
    show_remarks(tally.remarks)
    for note in run.notes:
        show(note)
    for flag in run.flags:
        show(f"flagged: {flag}")
    if tally.images or run.skipped_images:
        table = f"{run.output}/{'ap' if run.command == 'evaluate' else 'detections'}"
        show(f"\nimport pandas as pd; pd.read_parquet({table!r})")


def _show_ap(run: Run) -> None:
    rows = [row for row in run.ap.to_pylist() if row["model"] == run.model and row["truths"]]
    if not rows:
        return
    ap = {(row["label"], row["protocol"]): percent(row["ap"]) for row in rows}
    classes = [row for row in rows if row["protocol"] == PROTOCOLS[0]]
    show(f"\nAP on {counted(rows[0]['images'], 'labelled image')}")
    show_table(
        [
            ["class", "objects", *PROTOCOLS],
            *(
                [r["label"], f"{r['truths']:,}", *(ap[r["label"], p] for p in PROTOCOLS)]
                for r in classes
            ),
            [
                "mean",
                f"{sum(r['truths'] for r in classes):,}",
                *(percent(run.mean_ap(p)) for p in PROTOCOLS),
            ],
        ]
    )


def show_model(model: ModelFile, where: str) -> None:
    card = model.card
    show(f"Saved {model.id} to {where}")
    if card.accuracy:
        figures = ", ".join(
            f"{percent(value)} in {name}" for name, value in sorted(card.accuracy.items())
        )
        show(f"VOC07 mAP on {counted(card.validation_images, 'held-out image')}: {figures}.")
    if card.calibration and not card.int8_is_safe:
        why = (
            "lost more than 0.5 mAP on all the images that it was tried on"
            if card.accuracy or card.agreement
            else "could not be measured without labels"
        )
        show(f"int8 {why}, so CPUs use fp32 unless you pass --precision int8.")
