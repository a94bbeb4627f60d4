"""The tree of commands."""

from collections.abc import Callable
from typing import Annotated

import typer

import pipeline
from pipeline.cli import labelling, models, results, training
from pipeline.cli.nightly import NightlyCommand
from pipeline.cli.options import SETTINGS


def _group(help: str, commands: dict[str, Callable[..., None]]) -> typer.Typer:
    # Plain help, since importing rich would double the time that it takes.
    group = typer.Typer(
        help=help,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    for name, command in commands.items():
        kind = NightlyCommand if name == "nightly" else None
        group.command(name, context_settings=SETTINGS, cls=kind)(command)
    return group


app = _group(
    "Label image collections with YOLOv1 or any other detector. Paths may be in a cloud.",
    {
        "detect": labelling.detect,
        "nightly": labelling.nightly,
        "forget": labelling.forget,
        "report": results.report,
        "show": results.show_images,
        "compare": results.compare,
        "evaluate": results.evaluate,
        "calibrate": results.calibrate,
        "export": results.export,
        "pack": results.pack,
        "train": training.train,
    },
)
app.add_typer(
    _group(
        "List, fetch, import, promote and roll back models.",
        {
            "list": models.list_models,
            "fetch": models.fetch,
            "import": models.import_model,
            "promote": models.promote,
            "rollback": models.rollback,
        },
    ),
    name="models",
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"lookonce {pipeline.__version__}")
        raise typer.Exit


@app.callback()
def _top_level(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass
