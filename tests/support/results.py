"""Reading results as a user would."""

import subprocess
import sys

import pandas as pd

_VOLATILE = ["run", "labelled_at", "night"]


def table(output, name):
    return pd.read_parquet(f"{output}/{name}")


def lasting(output, name, root=""):
    """A table without its run ids and times, and without `root` in its URIs, in a fixed order."""
    frame = table(output, name).drop(columns=_VOLATILE, errors="ignore")
    for column in {"image", "source"} & set(frame):
        frame[column] = frame[column].str.removeprefix(str(root))
    return frame.sort_values(list(frame)).reset_index(drop=True)


def assert_same_results(output, expected, root="", expected_root=""):
    for name in ("detections", "images", "matches", "ap"):
        pd.testing.assert_frame_equal(
            lasting(output, name, root), lasting(expected, name, expected_root)
        )


def command(*arguments):
    return [sys.executable, "-m", "pipeline", *map(str, arguments)]


def lookonce(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)
