"""Arguments and options that several commands share."""

import os
from typing import Annotated, Any, Literal

import typer

from pipeline.cli.config import apply_config, name_pairs

#: Gives every option a LOOKONCE_* variable.
SETTINGS = {"auto_envvar_prefix": "LOOKONCE"}


def option(help: str, metavar: str | None = None, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_envvar=False, **more)


def names_option(help: str, metavar: str) -> Any:
    """A repeatable option whose variable is taken whole. Otherwise spaces would split it."""

    def unsplit(context: typer.Context, param: typer.CallbackParam, values: list[str]) -> list[str]:
        source = context.get_parameter_source(param.name or "")
        if source is not None and source.name == "ENVIRONMENT":
            return [os.environ[f"LOOKONCE_{param.name}".upper()]]
        return values

    return option(help, metavar, callback=unsplit)


def argument(help: str, name: str) -> Any:
    return typer.Argument(help=help, metavar=name, envvar=f"LOOKONCE_{name}", show_envvar=False)


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's `locals()` as keywords for the function behind it."""
    keywords = {k: value for k, value in arguments.items() if k not in ("config", "context")}
    for name in keywords.keys() & {"find", "classes"}:
        if isinstance(keywords[name], list):
            keywords[name] = ",".join(keywords[name]) if keywords[name] else None
    if "class_names" in keywords:
        keywords["class_names"] = name_pairs(keywords["class_names"])
    return keywords


Config = Annotated[
    str | None,
    option(
        "Settings file; lookonce.toml if there is one.",
        "FILE",
        callback=apply_config,
        is_eager=True,
    ),
]
Input = Annotated[str, argument("What to read: a file, folder, glob or manifest.", "INPUT")]
Output = Annotated[str, argument("The folder of result tables.", "OUTPUT")]
Dest = Annotated[str, argument("The folder to write.", "DEST")]
Model = Annotated[
    str | None,
    option(
        "voc (the default), voc-fast, coco, hf:OWNER/NAME, a model file or folder, or a registry.",
        "M",
    ),
]
Find = Annotated[
    list[str], names_option('Find these by name: "raccoon, van=a white delivery van".', "NAMES")
]
Classes = Annotated[list[str], names_option("Keep only these classes: dog,cat.", "NAMES")]
Tile = Annotated[int | None, option("Also look at overlapping tiles of this size.", "PIXELS")]
Fps = Annotated[float, option("Take this many frames a second from videos.", "RATE")]
KeptFps = Annotated[
    float | None,
    option("Frames a second from videos. Without it: 1, or the rate that OUTPUT has.", "RATE"),
]
ImageColumn = Annotated[str | None, option("The column of a manifest that names images.", "NAME")]
ClassNames = Annotated[
    list[str], names_option("Score labels called NAME as the model's CLASS.", "NAME=CLASS")
]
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
RetryErrors = Annotated[bool, option("Try unreadable images again.", None, "--retry-errors")]
MaxErrorShare = Annotated[float, option("Fail above this share of unreadable images.", "SHARE")]
Verbose = Annotated[bool, option("Show Ray's own logs.", None, "--verbose")]
