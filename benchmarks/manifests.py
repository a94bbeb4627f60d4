"""A manifest of URLs against a local tar, and planning a million rows."""

import os
from pathlib import Path

from benchmarks.harness import detect, lookonce, photos_in, show
from benchmarks.inputs import DELAY
from pipeline.core.threads import chunks
from tests.support.scenes import put, tar_bytes
from tests.support.web import website

URLS, ROWS = 2000, 1_000_000


def against_tar(photos: Path, scratch: Path) -> None:
    originals = [sample.data for sample in photos_in(photos, URLS)]
    files = {f"{n}.jpg": originals[n % len(originals)] for n in range(URLS)}
    shards = {f"{n}.tar": tar_bytes(part) for n, part in enumerate(chunks(files.items(), 100))}
    usual = detect(put(scratch / "tar", shards), scratch / "out-tar", "--model", "voc-fast").rate
    with website({f"/{name}": data for name, data in files.items()}, DELAY) as site:
        (scratch / "urls.txt").write_text("".join(f"{site.address}/{name}\n" for name in files))
        rate = detect(scratch / "urls.txt", scratch / "out-urls", "--model", "voc-fast").rate
    show(f"voc-fast, {URLS:,} URLs, 30 ms each", f"{rate:5.1f}/s, {rate / usual:.0%} of local tar")


def planning(scratch: Path) -> None:
    """The files are hard links to a few empty ones, since planning does not read them."""
    paths = [f"many/{n // 1000:03}/{n:07}.jpg" for n in range(ROWS)]
    for first, *others in chunks((f"{scratch}/{path}" for path in paths), 1000):
        os.makedirs(os.path.dirname(first))
        Path(first).touch()
        for other in others:
            os.link(first, other)
    for kind, start in (("URLs", "http://127.0.0.1:9/"), ("local files", "")):
        rows = (f"{n:07},{start}{path},camera {n % 50}\n" for n, path in enumerate(paths))
        (scratch / "rows.csv").write_text("id,path,site\n" + "".join(rows))
        took = lookonce("detect", scratch / "rows.csv", scratch / "out-rows", "--dry-run")
        show(f"Planning {ROWS:,} {kind}", f"{took.seconds:5.1f} s, {took.driver_mb:.0f} MB")


def run(photos: Path, scratch: Path) -> None:
    against_tar(photos, scratch)
    planning(scratch)
