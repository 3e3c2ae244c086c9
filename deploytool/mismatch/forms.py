"""What boxes and scores show of their form without being matched to others."""

import numpy as np

from deploytool.boxes.geometry import Doubles, sides
from deploytool.mismatch.sets import BoxSet, Mismatch

AS_COCO = "a bbox of left, top, width and height, in the pixels of the original image"
LARGEST_SHARE = 3  # of an image's side, which an unclipped box in shares does not reach
HIGHEST_FUSED_SCORE = 10  # a fused score stays under the number of files
FEWEST_NEAR_LIMIT = 8
FEWEST_ON_EDGE, ON_EDGE = 4, 0.011  # pixels, which may be rounded to two places
FAR_OUT, MANY_FAR_OUT, FEWEST_FAR_OUT = 1.1, 0.2, 3


def normalised(boxes: BoxSet) -> Mismatch | None:
    if not len(boxes) or (farthest := boxes.confident.boxes_xyxy.max()) > LARGEST_SHARE:
        return None
    return Mismatch(
        f"{boxes.name} has normalised boxes, not pixels",
        f"they reach no farther than {farthest:.3g}",
        AS_COCO,
    )


def percent(boxes: BoxSet) -> Mismatch | None:
    if (highest := boxes.scores.max(initial=0)) <= HIGHEST_FUSED_SCORE:
        return None
    return Mismatch(
        f"{boxes.name} has scores in percent, or on another scale than 0 to 1",
        f"the highest is {highest:.4g}",
        "scores from 0 to 1",
    )


def may_be_corners(boxes: BoxSet) -> bool:
    """A right edge that was taken for a width is beyond the left edge, and likewise the bottom."""
    return bool((sides(boxes.boxes_xyxy) >= boxes.boxes_xyxy[:, :2]).all())


def not_sized(boxes: BoxSet) -> Mismatch | None:
    """Whether the values are not a corner and a size, going by them alone."""
    return _corners(boxes) or _centres(boxes)


def _corners(boxes: BoxSet) -> Mismatch | None:
    """Large objects may also all be wider than their left edge, but do not crowd up to that limit."""
    if not may_be_corners(boxes):
        return None
    shares = boxes.boxes_xyxy[:, :2] / sides(boxes.boxes_xyxy)
    # Boxes in one place, as a fixed camera gives them, count once.
    near_limit = np.unique((20 * shares[(shares.max(1) > 0.7) & (shares.max(1) < 1)]).round(), axis=0)
    if len(near_limit) < FEWEST_NEAR_LIMIT:
        return None
    return Mismatch(
        f"{boxes.name} has corners (x1, y1, x2, y2) for its boxes",
        f"in all {len(boxes)}, the third value is beyond the first and the fourth beyond the second",
        AS_COCO,
    )


def _centres(boxes: BoxSet) -> Mismatch | None:
    """The centre of a box that was clipped to the image is half its size from the edge, and never less."""
    margins = boxes.boxes_xyxy[:, :2] - sides(boxes.boxes_xyxy) / 2
    on_edge = len(np.unique(boxes.boxes_xyxy[:, :2][np.abs(margins) < ON_EDGE].round()))
    if on_edge < FEWEST_ON_EDGE or (margins < -ON_EDGE).any() or normalised(boxes):
        return None
    return Mismatch(
        f"{boxes.name} has centres (cx, cy, width, height) for its boxes",
        "no box starts before half its size, and several start exactly there",
        AS_COCO,
    )


def outside(boxes: BoxSet, picture_sizes: Doubles) -> Mismatch | None:
    """`picture_sizes` has the width and height of each box's image."""
    far_out = int((boxes.boxes_xyxy[:, 2:] > FAR_OUT * picture_sizes).any(1).sum())
    if far_out < max(FEWEST_FAR_OUT, MANY_FAR_OUT * len(boxes)):
        return None
    form = "corners (x1, y1, x2, y2)" if may_be_corners(boxes) else "centres, or another image scale,"
    return Mismatch(
        f"{boxes.name} has {form} for its boxes",
        f"{far_out} of {len(boxes)} reach far out of their image",
        AS_COCO,
    )
