"""Telling the webhook of a night whose flags or settings file were refused."""

import os
from typing import Any

import typer
from typer.core import TyperCommand

from pipeline.cli.config import name_pairs
from pipeline.cli.terminal import Lines


class NightlyCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed = list(args)
        try:
            rest = super().parse_args(ctx, args)
            name_pairs(ctx.params["class_names"] or ())
        except typer.Exit:  # --help
            raise
        except Exception as error:
            from pipeline.workflows.nightly import announce_refusal

            reason = error.format_message() if hasattr(error, "format_message") else str(error)
            announce_refusal(reason, _webhook(typed, ctx.default_map or {}), Lines())
            raise
        return rest


def _webhook(typed: list[str], settings: dict[str, Any]) -> str | None:
    words = [
        part for word in typed for part in (word.split("=", 1) if word[:2] == "--" else [word])
    ]
    if "--webhook" in words[:-1]:
        return words[words.index("--webhook") + 1]
    return os.environ.get("LOOKONCE_WEBHOOK") or settings.get("webhook")
