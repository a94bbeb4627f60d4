"""Sizes past which input is refused. Each is far above what real data sets hold."""

MIB = 1 << 20

MAX_PIXELS = 178_956_970  # Pillow's own limit
MAX_SIDE = 1_000_000  # resizing takes memory for each column and row, however thin the image
MAX_FRAME_PIXELS = 1 << 26  # twice 8K. A decoder holds up to 16 frames
MAX_VIDEO_FRAMES = 20_000_000  # a week at 30 a second
MAX_IMAGE_BYTES = 512 * MIB
MAX_DOWNLOAD_BYTES = 64 * MIB  # an image at a URL
MAX_MANIFEST_BYTES = 2048 * MIB
MAX_IMAGE_LABEL_BYTES = 16 * MIB  # a VOC or YOLO file, a class list, a settings file
MAX_DATASET_LABEL_BYTES = 2048 * MIB  # a COCO or Label Studio file, a split list
MAX_EXPANSION = 100  # how many times its own size a compressed shard may unpack to
FREE_EXPANSION_BYTES = 256 * MIB  # below this, any ratio is allowed


def unpacked_limit(packed_bytes: int) -> int:
    return max(FREE_EXPANSION_BYTES, MAX_EXPANSION * packed_bytes)
