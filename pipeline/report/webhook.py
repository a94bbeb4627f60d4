"""Posting a night's summary in a form that chat tools show."""

import json
import re
import urllib.request
from http.client import HTTPException
from typing import Any

from pipeline import storage
from pipeline.core.errors import LookonceError, UsageError
from pipeline.core.names import counted, printable
from pipeline.results.runs import Run

_COLUMNS = (
    *("run", "status", "model", "images", "errors", "detections"),
    *("reference_map", "problems", "flags"),
)
_MOST_LINES, _LONGEST_LINE = 5, 400
_MARKUP = re.compile(r"(?<=@)|(?<=\])(?=\()")  # where a mention or a Markdown link begins to work


def check_address(webhook: str) -> None:
    if not webhook.lower().startswith(("http://", "https://")):
        raise UsageError("--webhook must start with https:// or http://.")


def without_secrets(message: str, webhook: str | None) -> str:
    """The message less any keys and signatures, and less the webhook, whose path is its key."""
    message = message.replace(webhook, "the webhook") if webhook else message
    return printable(storage.without_secrets(message))


def post_summary(webhook: str, run: Run, kept_report: str | None = None) -> None:
    """Post the run as JSON. `kept_report` is its page, if one was written."""
    lines, row = _lines(run, kept_report), run.row()
    summary = {
        "text": "\n".join(map(_as_plain_text, lines)),
        "report": kept_report and f"{printable(run.output)}/report.html",
        "kept_report": kept_report and printable(kept_report),
        **{name: row[name] for name in _COLUMNS},
        **_teams_message(lines),
    }
    try:
        body, headers = json.dumps(summary).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(webhook, body, headers)
        with urllib.request.urlopen(request, timeout=20) as answer:
            # urllib follows a redirect with a GET, and drops the summary.
            cause = None if answer.url == request.full_url else "it redirects"
    except (OSError, HTTPException, ValueError) as error:  # their text may quote the address
        cause = getattr(error, "code", type(error).__name__)
    if cause:
        raise LookonceError(f"The webhook did not take the summary ({cause}). Check its address.")


def _lines(run: Run, report: str | None) -> list[str]:
    counts = f"{counted(run.tally.images, 'new image')}, {run.tally.errors:,} unreadable"
    lines = [f"lookonce night {run.night}: {run.status}. {counts}."]
    for heading, messages in (("Failed", run.problems), ("Flagged", run.flags)):
        for message in messages[:_MOST_LINES]:
            line = " ".join(message.split())
            lines.append(f"{heading}: {line[:_LONGEST_LINE]}{'…' * (len(line) > _LONGEST_LINE)}")
        if more := messages[_MOST_LINES:]:
            lines.append(f"{heading}: and {len(more):,} more.")
    return list(map(printable, [*lines, f"Report: {report}"] if report else lines))


def _as_plain_text(line: str) -> str:
    """Keep a file's or class's name from becoming a link or a mention, as in `<!channel>`."""
    line = line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _MARKUP.sub("\N{ZERO WIDTH SPACE}", line)


def _teams_message(lines: list[str]) -> dict[str, Any]:
    """The Adaptive Card that Teams' workflows need. A `TextRun` is never read as Markdown."""
    runs = [{"type": "TextRun", "text": line} for line in lines]
    runs[0]["weight"] = "Bolder"
    card = {
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": [{"type": "RichTextBlock", "inlines": [run]} for run in runs],
    }
    kind = "application/vnd.microsoft.card.adaptive"
    return {
        "type": "message",
        "attachments": [{"contentType": kind, "contentUrl": None, "content": card}],
    }
