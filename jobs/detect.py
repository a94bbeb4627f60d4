#!/usr/bin/env python3
"""`lookonce detect` for `ray job submit`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # an uploaded copy needs no install

from pipeline.cli import main

main("detect")
