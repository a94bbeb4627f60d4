"""Labelled pictures of coloured squares, and the containers that people keep images in."""

import io
import json
import tarfile
import zipfile
from typing import NamedTuple

import numpy as np
from PIL import Image

COLOURS = ("red", "green", "blue")
WIDTH, HEIGHT = 160, 96  # not square, so that swapped axes show


class Scene(NamedTuple):
    picture: Image.Image
    objects: list  # of (label, [x_min, y_min, x_max, y_max])

    def png(self):
        return encoded(self.picture)

    def xml(self):
        return voc_xml(self.objects)

    def yolo(self):
        lines = (
            f"{COLOURS.index(label)} {(a + c) / 2 / WIDTH} {(b + d) / 2 / HEIGHT} "
            f"{(c - a) / WIDTH} {(d - b) / HEIGHT}\n"
            for label, (a, b, c, d) in self.objects
        )
        return "".join(lines).encode()


def scene(seed, decoys=0):
    """Three labelled squares, each filling a cell, and `decoys` dimmer, unlabelled ones."""
    random = np.random.default_rng(seed)
    pixels, objects = np.zeros((HEIGHT, WIDTH, 3), np.uint8), []
    for number, cell in enumerate(random.permutation(16)[: 3 + decoys].tolist()):
        left, top, channel = cell % 4 * 40, cell // 4 * 24, int(random.integers(3))
        brightness = random.integers(130, 256) if number < 3 else random.integers(70, 180)
        pixels[top : top + 24, left : left + 40, channel] = brightness
        if number < 3:
            objects.append((COLOURS[channel], [left, top, left + 40, top + 24]))
    return Scene(Image.fromarray(pixels), objects)


def encoded(picture, format="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, format, **options)
    return buffer.getvalue()


def voc_xml(objects, size=(WIDTH, HEIGHT)):
    listed = "".join(
        f"<object><name>{label}</name><bndbox><xmin>{a + 1}</xmin><ymin>{b + 1}</ymin>"
        f"<xmax>{c}</xmax><ymax>{d}</ymax></bndbox></object>"
        for label, (a, b, c, d) in objects
    )
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{sides}{listed}</annotation>".encode()


def coco_json(scenes, image_id=lambda n: n + 1, category_id=lambda n: n + 1):
    """`scenes` by file name."""
    images, annotations = [], []
    for number, (name, shown) in enumerate(scenes.items()):
        images.append({"id": image_id(number), "file_name": name, "width": WIDTH, "height": HEIGHT})
        for label, (a, b, c, d) in shown.objects:
            ids = {"image_id": image_id(number), "category_id": category_id(COLOURS.index(label))}
            annotations.append({"id": len(annotations), "bbox": [a, b, c - a, d - b], **ids})
    categories = [{"id": category_id(n), "name": name} for n, name in enumerate(COLOURS)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    return json.dumps(content).encode()


def labelled_files(seeds, decoys=0):
    files = {}
    for seed in seeds:
        shown = scene(seed, decoys)
        files |= {f"{seed:05}.png": shown.png(), f"{seed:05}.xml": shown.xml()}
    return files


def tar_bytes(files, compression=""):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as tar:
        for name, data in files.items() if isinstance(files, dict) else files:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def zip_bytes(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, data in files.items():
            zipped.writestr(name, data)
    return buffer.getvalue()


def shard(seeds, decoys=0):
    return tar_bytes(labelled_files(seeds, decoys))


def put(folder, files):
    """Write files under a local folder or an s3:// prefix."""
    from pipeline import storage

    for name, data in files.items():
        storage.write(f"{folder}/{name}", data)
    return folder


T = Image.Transpose
#: What a camera does to the upright picture before it stores it with each orientation.
STORED_AS = {
    2: T.FLIP_LEFT_RIGHT,
    3: T.ROTATE_180,
    4: T.FLIP_TOP_BOTTOM,
    5: T.TRANSPOSE,
    6: T.ROTATE_90,
    7: T.TRANSVERSE,
    8: T.ROTATE_270,
}


def stored_with(orientation, picture, format="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    turned = picture.transpose(STORED_AS[orientation]) if orientation > 1 else picture
    return encoded(
        turned, format, exif=exif.tobytes(), **({"quality": 98} if format != "TIFF" else {})
    )
