"""Tiles: where they lie, and how their boxes become one for each object."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pipeline.core import boxes as box
from pipeline.core.errors import ImageError, UsageError
from pipeline.core.pictures import DecodedPicture, EncodedPicture
from pipeline.core.records import Detections, Prediction
from pipeline.core.tiles import OVERLAP, tile_windows
from pipeline.detectors.catalogue import open_model
from pipeline.detectors.merging import merge_views
from pipeline.detectors.tiling import TiledDetector, tile_of
from pipeline.workflows.promote import promote
from pipeline.yolov1.spec import ModelCard
from pipeline.yolov1.weights import save_network
from tests.support.models import colour_network
from tests.support.scenes import encoded, scene, stored_with

seeds = st.integers(0, 2**32 - 1)


def views_of(width, height, tile):
    return np.vstack([(0, 0, width, height), tile_windows(width, height, tile)])


def seen_through(windows, objects, scores=0.9, whole_picture=False):
    """What a perfect detector finds in each window: whatever part of each object lies inside."""
    objects, found = np.array(objects, float), []
    for number, window in enumerate(windows):
        corner = window[[0, 1, 0, 1]]
        parts = objects.clip(corner, window[[2, 3, 2, 3]]) - corner
        shown = (box.area(parts) > 0) & bool(number or whole_picture)
        own = np.broadcast_to(np.float32(scores), len(objects))[shown]
        found.append(Detections(parts[shown].astype(np.float32), own, np.zeros(len(own), int)))
    return found


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(64, 2000))
def test_tiles_cover_the_picture_and_overlap(width, height, tile):
    windows = tile_windows(width, height, tile)
    for axis, length in enumerate((width, height)):
        starts, ends = np.unique(windows[:, [axis, axis + 2]], axis=0).T
        assert starts[0] == 0 and ends[-1] == length and (ends - starts == min(tile, length)).all()
        assert (ends[:-1] - starts[1:] >= OVERLAP * tile - 1).all()


@given(seeds, st.booleans())
def test_an_object_of_any_size_and_place_is_one_box(seed, whole_picture):
    random, windows = np.random.default_rng(seed), views_of(2400, 1800, 640)
    size = np.exp(random.uniform(np.log(8), np.log(1700), 2))
    corner = random.uniform(0, (2400, 1800) - size)
    thing = [*corner, *(corner + size)]
    merged = merge_views(seen_through(windows, [thing], 0.9, whole_picture), windows, 0.01)
    np.testing.assert_allclose(merged.boxes, [thing], atol=0.01)


def test_objects_of_one_class_stay_apart_side_by_side_or_one_before_another():
    windows = views_of(1120, 640, 640)  # seams at 240, 480, 640 and 880
    things = [[100, 50, 1000, 600], [500, 300, 560, 400], [560, 300, 700, 400], [400, 0, 900, 40]]
    merged = merge_views(seen_through(windows, things, [0.9, 0.8, 0.7, 0.6]), windows, 0.2)
    np.testing.assert_allclose(merged.boxes, things, atol=0.01)


@given(seeds)
def test_the_floor_only_drops_rows(seed):
    """Labelled images are run to a lower floor than others, and must get the same detections."""
    random, windows = np.random.default_rng(seed), views_of(300, 200, 128)
    corners = random.uniform(0, 150, (12, 2))
    things = np.hstack([corners, corners + random.uniform(5, 50, (12, 2))])
    found = [
        Detections(own.boxes, random.random(len(own.scores), np.float32) ** 3, own.classes)
        for own in seen_through(windows, things, whole_picture=True)
    ]

    class Replay:
        def predict(self, views, floor):
            for own in found:
                kept = own.scores >= floor
                yield Prediction(
                    None, Detections(own.boxes[kept], own.scores[kept], own.classes[kept])
                )

    tiled, picture = TiledDetector(Replay(), 128, 64), DecodedPicture(Image.new("RGB", (300, 200)))
    low, high = (next(tiled.predict([picture], floor)).detections for floor in (0.001, 0.2))
    np.testing.assert_array_equal(high.boxes, low.boxes[low.scores >= 0.2])
    np.testing.assert_array_equal(high.scores, low.scores[low.scores >= 0.2])


@pytest.mark.parametrize("views_at_once", [1, 5, 64])
def test_tiles_find_what_the_whole_picture_misses_among_broken_and_small_files(
    model, views_at_once
):
    described = open_model(model)
    described.pin()
    plain = described.open("cpu", "int8", 2)
    large = Image.new("RGB", (640, 256))
    large.paste("lime", (576, 224, 608, 256))  # a cell of the last tile
    small = scene(0).picture.resize((128, 96))
    files = [b"", stored_with(6, large, "PNG"), b"?", b"?", encoded(small), encoded(large), b""]
    pictures = [EncodedPicture(data) for data in files]

    results = list(TiledDetector(plain, 128, views_at_once).predict(pictures, 0.3))
    untiled = list(plain.predict(pictures, 0.3))
    assert [isinstance(result, ImageError) for result in results] == [len(f) < 2 for f in files]
    for n in (1, 5):
        assert results[n].geometry == untiled[n].geometry and not len(untiled[n].detections.scores)
        np.testing.assert_allclose(results[n].detections.boxes, [[576, 224, 608, 256]], atol=0.5)
    np.testing.assert_allclose(results[4].detections.boxes, untiled[4].detections.boxes, atol=1e-4)
    np.testing.assert_array_equal(results[4].detections.scores, untiled[4].detections.scores)


def test_a_model_that_learnt_from_tiles_runs_on_them_unless_told(tmp_path):
    save_network(str(tmp_path / "m"), colour_network(), ModelCard(name="m", tile=128))
    assert [tile_of(open_model(tmp_path / "m", tile=t)) for t in (None, 256, 0)] == [128, 256, 0]
    promote(tmp_path / "registry", tmp_path / "m", tile=0)
    assert tile_of(open_model(tmp_path / "registry")) == 0


def test_tiling_is_part_of_a_models_id_however_it_is_put_together():
    both = open_model(classes="dog", tile=640)
    assert both.id == open_model(open_model(classes="dog"), tile=640).id
    assert both.id == open_model(open_model(tile=320), classes="dog", tile=640).id
    assert len({open_model(tile=tile).id for tile in (None, 0, 320, 640)}) == 3
    assert open_model(both, tile=0).id == open_model(classes="dog").id
    with pytest.raises(UsageError, match="at least 64"):
        open_model(tile=4)
