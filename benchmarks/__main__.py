"""python -m benchmarks PHOTOS [NAME ...]

PHOTOS is a folder of tar shards of labelled VOC photos. With no NAME, `peers` runs.
"""

import argparse
import importlib
import os
import tempfile
import time
from pathlib import Path

NAMES = sorted(
    path.stem for path in Path(__file__).parent.glob("*.py") if "\ndef run(" in path.read_text()
)

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("photos", type=Path)
parser.add_argument("names", nargs="*", metavar="|".join(NAMES))
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(NAMES):
    parser.error(f"there is no benchmark called {unknown.pop()}")

for name in arguments.names or ["peers"]:
    print(f"\n== {name}, on {os.cpu_count()} cores ==", flush=True)
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        importlib.import_module(f"benchmarks.{name}").run(arguments.photos.resolve(), Path(scratch))
    print(f"{name} took {time.perf_counter() - started:.0f} s", flush=True)
