"""Label a few real photos, draw the boxes, and read the results with pandas."""

import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import skimage.data
from PIL import Image

from pipeline.report.drawing import detection_marks, draw

FOLDER = Path("demo")
HEIGHT = 360
PHOTOS = {
    "astronaut": skimage.data.astronaut(),
    "cat": skimage.data.chelsea(),
    "motorcycle": skimage.data.stereo_motorcycle()[0],
}


def lookonce(*arguments: object) -> None:
    print("\n$ lookonce", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "pipeline", *map(str, arguments)], check=True)


def draw_side_by_side(detections: pd.DataFrame, path: Path) -> None:
    pictures = []
    for image, rows in detections.groupby("image"):
        boxes = rows[["x_min", "y_min", "x_max", "y_max"]].to_numpy()
        marks = detection_marks(rows.label, rows.score, boxes)
        pictures.append(draw(Path(image).read_bytes(), marks, HEIGHT))
    strip, left = Image.new("RGB", (sum(picture.width for picture in pictures), HEIGHT)), 0
    for picture in pictures:
        strip.paste(picture, (left, 0))
        left += picture.width
    strip.save(path, quality=88)


shutil.rmtree(FOLDER / "labels", ignore_errors=True)
(FOLDER / "photos").mkdir(parents=True, exist_ok=True)
for name, pixels in PHOTOS.items():
    Image.fromarray(pixels).save(FOLDER / f"photos/{name}.jpg", quality=95)

lookonce("detect", FOLDER / "photos", FOLDER / "labels")

detections = pd.read_parquet(FOLDER / "labels/detections")
shown = detections.assign(image=detections.image.map(lambda image: Path(image).name))
print(shown.loc[:, :"y_max"].to_string(index=False, float_format="%.2f"))
draw_side_by_side(detections, FOLDER / "detections.jpg")
print(f"\nBoxes drawn: {FOLDER}/detections.jpg")

lookonce("report", FOLDER / "labels")
