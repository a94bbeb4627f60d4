"""The command that trains."""

import shlex
from typing import TYPE_CHECKING, Annotated, Literal

from pipeline.cli import options as o
from pipeline.cli.options import given, option
from pipeline.cli.terminal import show, showing_progress
from pipeline.core.names import counted

if TYPE_CHECKING:
    from pipeline.workflows.train import TrainResult


def train(
    input: o.Input,
    dest: o.Dest,
    labels: o.Labels = None,
    split: o.Split = None,
    val: Annotated[
        str | None, option("Validation images; by default a tenth of INPUT.", "INPUT")
    ] = None,
    val_labels: Annotated[
        str | None, option("Their labels, if --labels lacks them.", "PATH")
    ] = None,
    val_split: Annotated[str | None, option("The data set's list to validate on.", "NAME")] = None,
    find: Annotated[
        list[str], option("Learn these with no labels: names, or name=description.", "NAMES")
    ] = [],
    teacher: Annotated[str | None, option("Learn from this model's boxes.", "M")] = None,
    classes: Annotated[list[str], option("Learn only these of the teacher's.", "NAMES")] = [],
    sample: Annotated[int, option("How many images the teacher labels, at most.", "N")] = 1000,
    fps: o.Fps = 1.0,
    image_column: o.ImageColumn = None,
    from_model: Annotated[
        str | None, option("Fine-tune this model, keeping its classes.", "M", "--from")
    ] = None,
    recipe: Annotated[
        Literal["tuned", "paper"] | None, option("By default tuned, or that of --from.")
    ] = None,
    architecture: Annotated[
        str | None, option("detr (default), yolov1, yolov1-tiny or a timm name.", "NAME")
    ] = None,
    input_size: Annotated[
        int | None, option("The side of the input; by default it suits the objects.", "PIXELS")
    ] = None,
    stride: Annotated[
        int | None, option("A cell's side: 32, or 16. By default it suits the objects.", "PIXELS")
    ] = None,
    head: Annotated[
        Literal["plain", "pyramid"] | None, option("By default, pyramid at --stride 16.")
    ] = None,
    ensemble: Annotated[
        int | None, option("Heads to train and average: more accurate, and slower.", "N")
    ] = None,
    tile: Annotated[
        int | None, option("Learn from tiles of this size. The model remembers it.", "PIXELS")
    ] = None,
    epochs: Annotated[int | None, option("By default, more for fewer images.", "N")] = None,
    batch_size: Annotated[int | None, option("Over all workers.", "N")] = None,
    learning_rate: Annotated[float | None, option("The schedule's peak.", "RATE")] = None,
    unfreeze: Annotated[
        int | None, option("Also train the trunk's last N stages; on GPUs, 4.", "N")
    ] = None,
    views: Annotated[int | None, option("Augmented views to cache per image.", "N")] = None,
    cache_gb: Annotated[
        float, option("Disk for cached features. Past it, training streams.", "GB")
    ] = 20,
    pretrained: Annotated[bool, option("Start from the trunk's published weights.")] = True,
    accept_model_labels: Annotated[
        bool, option("Train on unreviewed exports.", None, "--accept-model-labels")
    ] = False,
    name: Annotated[str | None, option("The model's name; by default DEST's.", "TEXT")] = None,
    head_only: Annotated[
        bool, option("Leave the published trunk out of the file.", None, "--head-only")
    ] = False,
    seed: Annotated[int, option("For the first weights and the order of images.", "N")] = 0,
    device: o.Device = "auto",
    workers: o.Workers = None,
    verbose: o.Verbose = False,
    config: o.Config = None,
) -> None:
    """Train a YOLOv1 on INPUT's labels, or on a teacher's boxes. Run it again to resume."""
    arguments = given(locals())
    from pipeline.cli.summaries import show_model, show_remarks
    from pipeline.workflows.train import train

    with showing_progress() as progress:
        result = train(**arguments, progress=progress)
    show_model(result.model, result.dest)
    _show_teaching(result)
    show_remarks(result.remarks)
    source, output = (input, f"{dest.rstrip('/')}-labels") if result.page else ("INPUT", "OUTPUT")
    show(f"\n{shlex.join(['lookonce', 'detect', source, output, '--model', result.dest])}")


def _show_teaching(result: "TrainResult") -> None:
    from pipeline.cli.summaries import percent, show_table

    card = result.model.card
    if card.agreement:
        figures = ", ".join(f"{percent(x)} in {name}" for name, x in sorted(card.agreement.items()))
        show(
            f"Agreement with {'the teacher' if card.teacher else 'model-made labels'} on "
            f"{counted(card.validation_images, 'held-out image')}: {figures}. "
            "To score it against people's labels, give some as --val."
        )
    if result.comparison:
        rows = [
            [role, percent(own.mean_ap), f"{own.images_per_second or 0:,.1f}"]
            for role, own in result.comparison.items()
        ]
        show_table([["", "VOC07 mAP", "images/s"], *rows])
    if result.page:
        show(f"See its boxes in {result.page}")
