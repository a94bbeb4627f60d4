"""With this folder on PYTHONPATH, an image that ends in CRASH takes its decoder's process down."""

import os
import resource

from PIL import Image

_open = Image.open


def _open_or_crash(file, *arguments, **options):
    if hasattr(file, "getvalue") and file.getvalue().endswith(b"CRASH"):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    return _open(file, *arguments, **options)


Image.open = _open_or_crash
