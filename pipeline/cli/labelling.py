"""The commands that label images."""

from typing import Annotated

import typer

from pipeline.cli import options as o
from pipeline.cli.options import given, option
from pipeline.cli.terminal import complain, show, showing_progress


def detect(
    context: typer.Context,
    input: o.Input,
    output: o.Output,
    model: o.Model = None,
    find: o.Find = [],
    classes: o.Classes = [],
    tile: o.Tile = None,
    fps: o.KeptFps = None,
    image_column: o.ImageColumn = None,
    labels: o.Labels = None,
    class_names: o.ClassNames = [],
    min_score: o.MinScore = 0.2,
    thresholds: o.Thresholds = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    workers: o.Workers = None,
    relabel: Annotated[bool, option("Replace another model's labels.", None, "--relabel")] = False,
    keep_existing: Annotated[
        bool, option("Keep another model's labels.", None, "--keep-existing")
    ] = False,
    split: o.Split = None,
    exclude: o.Exclude = [],
    retry_errors: o.RetryErrors = False,
    max_error_share: o.MaxErrorShare = 0.1,
    dry_run: Annotated[bool, option("Only say what would be done.", None, "--dry-run")] = False,
    verbose: o.Verbose = False,
    config: o.Config = None,
) -> None:
    """Label the images of INPUT that OUTPUT does not hold yet."""
    arguments = given(locals())
    from pipeline.cli.summaries import show_run
    from pipeline.workflows.detect import UnfinishedError, detect

    typed = [name for name in ("relabel", "keep_existing") if _was_typed(context, name)]
    if len(typed) == 1:  # a flag overrules the opposite choice in the settings
        arguments |= {"relabel": False, "keep_existing": False, typed[0]: True}
    try:
        with showing_progress() as progress:
            run = detect(**arguments, progress=progress)
    except UnfinishedError as error:
        show_run(error.run)
        raise
    if dry_run:
        show("\n".join(run.notes))
    else:
        show_run(run)


def nightly(
    input: Annotated[list[str], option("Where images arrive. May be repeated.", "PATH")],
    output: Annotated[str, option("The folder of result tables.", "PATH")],
    model: o.Model = None,
    find: o.Find = [],
    classes: o.Classes = [],
    tile: o.Tile = None,
    fps: o.KeptFps = None,
    image_column: o.ImageColumn = None,
    reference: Annotated[
        str | None, option("Labelled images to score the model on.", "PATH")
    ] = None,
    reference_labels: Annotated[str | None, option("Their labels, if elsewhere.", "PATH")] = None,
    webhook: Annotated[str | None, option("Post the night's summary here as JSON.", "URL")] = None,
    labels: o.Labels = None,
    class_names: o.ClassNames = [],
    min_score: o.MinScore = 0.2,
    thresholds: o.Thresholds = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    workers: o.Workers = None,
    split: o.Split = None,
    exclude: o.Exclude = [],
    retry_errors: o.RetryErrors = False,
    max_error_share: o.MaxErrorShare = 0.1,
    verbose: o.Verbose = False,
    config: o.Config = None,
) -> None:
    """Label what is new, write the report, and exit 1 if a person should look."""
    arguments = given(locals())
    from pipeline.cli.summaries import show_run
    from pipeline.workflows.nightly import nightly

    with showing_progress() as progress:
        run = nightly(arguments.pop("input"), **arguments, progress=progress)
    show_run(run)
    complain("\n".join(run.problems))
    raise typer.Exit(int(run.status != "ok"))


def forget(
    output: o.Output,
    glob: Annotated[list[str], o.argument("Files, folders or globs, as given to detect.", "GLOB")],
    dry_run: Annotated[bool, option("Only say what would be done.", None, "--dry-run")] = False,
) -> None:
    """Remove the rows of some inputs from OUTPUT. The inputs themselves stay."""
    from pipeline.core.names import counted, first_few
    from pipeline.workflows.forget import forget

    with showing_progress() as progress:
        gone = forget(output, glob, dry_run=dry_run, progress=progress)
    show(
        f"{'Would forget' if dry_run else 'Forgot'} {counted(gone.images, 'image')} of "
        f"{counted(len(gone.sources), 'file')}: {first_few(gone.sources, 3)}"
    )


def _was_typed(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"
