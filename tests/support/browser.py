"""Opening a page in a real browser."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

from tests.conftest import require

_QUIET = "--headless --disable-gpu --disable-background-networking --disable-component-update"


def chromium(profile, *arguments):
    program = shutil.which("chromium")
    require(program, "chromium is not installed")
    flags = [*_QUIET.split(), *["--no-sandbox"] * (os.geteuid() == 0), f"--user-data-dir={profile}"]
    return subprocess.run([program, *flags, *arguments], capture_output=True, text=True).stdout


def tags_of(html):
    """Each element's name and attributes."""
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(html)
    return tags
