"""Reading the box forms that lookonce writes."""

import numpy as np


def from_xywh(xywh):
    return np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])


def from_cxcywh(cxcywh):
    half = cxcywh[:, 2:] / 2
    return np.hstack([cxcywh[:, :2] - half, cxcywh[:, :2] + half])
