"""What an input's labels are read as."""

import numpy as np

from pipeline.core.pictures import Geometry
from pipeline.inputs.finding import find_input
from pipeline.inputs.slices import read_input
from tests.support.scenes import HEIGHT, WIDTH


def boxes_of(truth):
    fitted = truth and truth.fitted(Geometry(WIDTH, HEIGHT))[0]
    return fitted and [(o.class_name, np.round(o.box, 3).tolist()) for o in fitted.objects]


def objects(path, folders=0, **options):
    """Each image's objects in pixels, by its name and last `folders`. None without labels."""
    return {
        "/".join(sample.image.replace("#", "/").split("/")[-1 - folders :]): boxes_of(sample.truth)
        for sample in read_input(find_input(path, **options))
    }


def account(path, **options):
    """What a run over all of the input says of its labels."""
    found = find_input(path, **options)
    list(read_input(found))
    return "\n".join(found.describe_labels())
