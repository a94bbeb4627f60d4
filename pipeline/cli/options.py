"""Arguments and options that several commands share."""

from typing import Annotated, Any, Literal

import typer

from pipeline.cli.config import apply_config

#: Gives every option a LOOKONCE_* variable.
SETTINGS = {"auto_envvar_prefix": "LOOKONCE"}


def option(help: str, metavar: str | None = None, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_envvar=False, **more)


def argument(help: str, name: str) -> Any:
    return typer.Argument(help=help, metavar=name, envvar=f"LOOKONCE_{name}", show_envvar=False)


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's `locals()` as keywords for the function behind it."""
    return {name: value for name, value in arguments.items() if name not in ("config", "context")}


Config = Annotated[
    str | None,
    option(
        "Settings file; lookonce.toml if there is one.",
        "FILE",
        callback=apply_config,
        is_eager=True,
    ),
]
Input = Annotated[str, argument("Shards or images: a file, folder, prefix or glob.", "INPUT")]
Output = Annotated[str, argument("The folder of result tables.", "OUTPUT")]
Dest = Annotated[str, argument("The folder to write.", "DEST")]
Model = Annotated[str, option("voc, voc-fast, a model file, a training folder or a registry.", "M")]
Labels = Annotated[str | None, option("Labels that are not with the images.", "PATH")]
Split = Annotated[str | None, option("Take only this list of the data set.", "NAME")]
Exclude = Annotated[list[str], option("Skip files that match. May be repeated.", "GLOB")]
MinScore = Annotated[float, option("Keep boxes that score at least this.", "SCORE")]
Thresholds = Annotated[str | None, option("Give verdicts by a file from `calibrate`.", "FILE")]
Device = Annotated[Literal["auto", "cpu", "cuda"], option("auto uses GPUs if the cluster has any.")]
Precision = Annotated[
    Literal["auto", "fp32", "bf16", "fp16", "int8"],
    option("auto is fp16 on GPUs, and int8 on CPUs where that is measured to be safe."),
]
Workers = Annotated[
    int | None, option("How many workers; by default, what fills the cluster.", "N")
]
MaxErrorShare = Annotated[float, option("Fail above this share of unreadable images.", "SHARE")]
Verbose = Annotated[bool, option("Show Ray's own logs.", None, "--verbose")]
