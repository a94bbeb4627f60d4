"""Which photo a re-encoded copy was made from.

An export turns some photos upright, which changes their content hash. The copy names its original
in a comment in its own header, so that the link survives renaming, packing and new label files.
"""

import re
from io import BytesIO

from PIL import Image, PngImagePlugin

from pipeline.core.digest import content_hash

_MARK = "lookonce copy of "
_FIND_MARK = re.compile(_MARK.encode() + rb"([0-9a-f]{16})").search
_HEADER_BYTES = 1 << 17  # a tool may put EXIF and a colour profile before the comment
_LONGEST_JPEG_SIDE = 65_500


def copied_from(data: bytes) -> str | None:
    """The content hash of the photo that this file is a re-encoded copy of, if it is one."""
    found = _FIND_MARK(data, 0, _HEADER_BYTES)
    return found[1].decode() if found else None


def original_hash(data: bytes) -> str:
    """A content hash that a photo shares with its re-encoded copies."""
    return copied_from(data) or content_hash(data)


def encode_copy(picture: Image.Image, original: str) -> tuple[bytes, str]:
    """A file that names its `original` hash, and its suffix: JPEG, or PNG if too long for that."""
    buffer = BytesIO()
    if max(picture.size) <= _LONGEST_JPEG_SIDE:
        picture.save(buffer, "JPEG", quality=95, comment=_MARK + original)
        return buffer.getvalue(), "jpg"
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", _MARK + original)
    picture.save(buffer, "PNG", pnginfo=text, icc_profile=None, compress_level=1)
    return buffer.getvalue(), "png"
