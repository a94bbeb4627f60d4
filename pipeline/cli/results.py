"""The commands that work on labels and results, and run no network."""

from typing import Annotated, Literal

from pipeline.cli import options as o
from pipeline.cli.options import argument, given, option
from pipeline.cli.terminal import show, showing_progress
from pipeline.core.names import counted

MinScore = Annotated[float | None, option("Only boxes that score at least this.", "SCORE")]


def evaluate(
    predictions: Annotated[
        str,
        argument(
            "An OUTPUT, COCO results, Ultralytics' or MegaDetector's output, or VOC text files.",
            "PREDICTIONS",
        ),
    ],
    output: o.Output,
    labels: Annotated[str, option("The true boxes.", "PATH")],
    class_names: o.ClassNames = [],
    iou: Annotated[float, option("The overlap that the VOC protocols ask for.", "SHARE")] = 0.5,
    config: o.Config = None,
) -> None:
    """Score any detector's saved predictions. No images are needed."""
    arguments = given(locals())
    from pipeline.cli.summaries import show_run
    from pipeline.workflows.evaluate import evaluate

    with showing_progress() as progress:
        run = evaluate(**arguments, progress=progress)
    show_run(run)


def pack(
    input: o.Input,
    dest: o.Dest,
    labels: o.Labels = None,
    split: o.Split = None,
    exclude: o.Exclude = [],
    fps: o.Fps = 1.0,
    image_column: o.ImageColumn = None,
    shard_mb: Annotated[float, option("The most megabytes of images in a shard.", "MB")] = 60,
    config: o.Config = None,
) -> None:
    """Turn images and their labels into evenly sized tar shards. Run it again to resume."""
    arguments = given(locals())
    from pipeline.cli.summaries import show_remarks
    from pipeline.workflows.pack import pack

    with showing_progress() as progress:
        packed = pack(**arguments, progress=progress)
    shards = counted(len(packed.shards), "shard")
    show(
        f"Packed {counted(packed.images, 'image')} ({packed.labelled:,} "
        f"labelled) into {shards} in {packed.dest}"
    )
    show_remarks(packed.remarks)
    for note in packed.notes:
        show(note)


def calibrate(
    output: o.Output,
    file: Annotated[str, argument("Where to save the thresholds, as JSON.", "FILE")],
    target_precision: Annotated[
        float, option("The share of accepted boxes that must be right.", "P")
    ] = 0.9,
    config: o.Config = None,
) -> None:
    """Fit a threshold per class on OUTPUT's labelled images."""
    from pipeline.cli.review_summaries import show_thresholds
    from pipeline.workflows.calibrate import calibrate

    show_thresholds(calibrate(output, file, target_precision=target_precision))
    show(f"Saved. Use it with: lookonce detect --thresholds {file}")


def export(
    output: o.Output,
    dest: o.Dest,
    format: Annotated[
        Literal["coco", "yolo", "voc", "label-studio", "crops", "drawn"],
        option("The form to write."),
    ],
    classes: o.Classes = [],
    min_score: MinScore = None,
    review: Annotated[
        int | None, option("Only the N images most worth a person's time.", "N")
    ] = None,
    accepted_only: Annotated[bool, option("Only accepted boxes.", None, "--accepted-only")] = False,
    images: Annotated[bool, option("Copy the images too, upright.")] = True,
    config: o.Config = None,
) -> None:
    """Write OUTPUT's boxes as label files, as crops, or drawn on the pictures."""
    arguments = given(locals())
    from pipeline.cli.summaries import show_remarks
    from pipeline.workflows.export import export

    with showing_progress() as progress:
        result = export(**arguments, progress=progress)
    show(
        f"Exported {counted(result.boxes, 'model-labelled box')} on "
        f"{counted(result.images, 'image')} to {result.dest}"
    )
    show_remarks(result.remarks)


def show_images(
    output: o.Output,
    page: Annotated[str, argument("The HTML file to write.", "PAGE")],
    classes: Annotated[
        list[str], option("Only these classes, and images with them.", "NAMES")
    ] = [],
    images: Annotated[list[str], option("Only these images. May be repeated.", "GLOB")] = [],
    min_score: MinScore = None,
    limit: Annotated[int, option("The most images to draw.", "N")] = 100,
    config: o.Config = None,
) -> None:
    """Draw images with their boxes, and any true boxes, on one page."""
    arguments = given(locals())
    from pipeline.cli.summaries import show_remarks
    from pipeline.workflows.show import show as draw_page

    with showing_progress() as progress:
        result = draw_page(**arguments, progress=progress)
    show(f"{result.summary}: {result.page}")
    if result.more:
        show("For others, raise --limit, or narrow --classes, --images or --min-score.")
    show_remarks(result.remarks)


def compare(
    output: o.Output,
    other_output: Annotated[str, argument("Another model's, on the same images.", "OTHER_OUTPUT")],
    config: o.Config = None,
) -> None:
    """Compare two OUTPUTs: by AP where they have labels, or else by where they disagree."""
    from pipeline.cli.review_summaries import show_comparison
    from pipeline.workflows.compare import compare

    show_comparison(compare(output, other_output))


def report(output: o.Output, config: o.Config = None) -> None:
    """Write OUTPUT/report.html: one page on how the last run went."""
    from pipeline.report.page import write_report

    show(f"Report: {write_report(output)}")
