"""The command that trains."""

import shlex
from typing import Annotated, Literal

from pipeline.cli import options as o
from pipeline.cli.options import given, option
from pipeline.cli.terminal import show, showing_progress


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
        int | None, option("The side of the input; by default 448.", "PIXELS")
    ] = None,
    stride: Annotated[
        int | None, option("A cell's side: 32, or 16. By default it suits the objects.", "PIXELS")
    ] = None,
    epochs: Annotated[int | None, option("By default, more for fewer images.", "N")] = None,
    batch_size: Annotated[int | None, option("Over all workers.", "N")] = None,
    learning_rate: Annotated[float | None, option("The schedule's peak.", "RATE")] = None,
    unfreeze: Annotated[int | None, option("Also train the trunk's last N stages.", "N")] = None,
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
    """Train a model on the labelled images of INPUT. Run it again to resume."""
    arguments = given(locals())
    from pipeline.cli.summaries import show_model, show_remarks
    from pipeline.workflows.train import train

    with showing_progress() as progress:
        result = train(**arguments, progress=progress)
    show_model(result.model, result.dest)
    show_remarks(result.remarks)
    show(f"\nlookonce detect INPUT OUTPUT --model {shlex.quote(result.dest)}")
