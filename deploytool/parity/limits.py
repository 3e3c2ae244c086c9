"""Settings that a candidate's boxes break by themselves. A reference's final boxes may break them too."""

from collections.abc import Iterator

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.twins import overlap_with_an_earlier_rival
from deploytool.compare.closeness import overlap_slack, score_slack
from deploytool.heads.settings import Settings
from deploytool.spec.tolerances import Tolerances

OUTPUT_SHARE = 0.25  # of the tolerances: between the NMS and the outputs, only the outputs are rounded


def broken_limits(
    found: Detections, settings: Settings, tolerances: Tolerances, input_size: tuple[int, int]
) -> Iterator[tuple[str, str]]:
    """Each setting, with what shows it."""
    spec = settings.suppression
    if settings.is_stated("max_det") and len(found) > spec.max_det:
        yield "max_det", f"{len(found)} boxes"
    if settings.is_stated("conf") and (
        lowest := found.scores.min(initial=1)
    ) < spec.conf - OUTPUT_SHARE * score_slack(spec.conf, tolerances):
        yield "conf", f"a score of {lowest:.4g}"
    if settings.is_stated("iou") and spec.nms == "hard" and spec.merge_iou is None:
        # Clipping after the NMS raises overlaps, so boxes that end on the border show nothing.
        edges, boxes = np.tile(input_size[::-1], 2), found.boxes_xyxy
        inner = found[~((boxes == 0) | (boxes == edges) | (boxes == edges - 1) | ~np.isfinite(boxes)).any(1)]
        overlap = overlap_with_an_earlier_rival(inner, spec)
        too_high = overlap > max(spec.iou, spec.small_box_iou or 0) + 2 * OUTPUT_SHARE * overlap_slack(
            inner.boxes_xyxy, tolerances
        )
        if too_high.any():
            yield "iou", f"two boxes that compete and overlap by {overlap[too_high].max():.4g}"
