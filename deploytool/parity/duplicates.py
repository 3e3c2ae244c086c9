"""Duplicates that both sides agree on, because the reference is given the candidate's thresholds."""

from collections import Counter
from collections.abc import Iterator

from deploytool.boxes.detections import Detections
from deploytool.boxes.twins import FEW_TWINS, TWIN_IOU, count_twins, too_many_twins
from deploytool.heads.settings import Settings
from deploytool.parity.results import Finding
from deploytool.spec.frozen import flag

# Of the boxes. Hard NMS at a usual threshold leaves no duplicate, and Soft-NMS leaves some with lower scores.
MOST_SHARE, MOST_SHARE_WITH_SOFT_NMS = 0.4, 0.5


class DuplicateTally:
    def __init__(self, settings: Settings) -> None:
        self._spec, self._counts = settings.suppression, Counter[bool]()
        # Boxes may overlap as far as the command itself says.
        given = settings.given()
        accepts_all = given.get("nms") == "none" or "sigma" in given
        self._overlap = (
            1 if accepts_all else max(TWIN_IOU, given.get("iou", 0), given.get("small_box_iou") or 0)
        )

    def add(self, actual: Detections) -> None:
        self._counts += count_twins(actual, self._overlap)

    def findings(self) -> Iterator[Finding]:
        spec, duplicates, boxes = self._spec, self._counts[True], self._counts.total()
        share = MOST_SHARE_WITH_SOFT_NMS if spec.nms.startswith("soft") else MOST_SHARE
        if spec.nms == "none":
            if message := too_many_twins(duplicates, boxes):
                hint = "export it with --nms hard, or state --nms none here to accept them"
                yield Finding("nms-missing", message, hint)
        elif duplicates > max(FEW_TWINS, share * boxes):
            name = "small_box_iou" if (spec.small_box_iou or 0) > spec.iou else "iou"
            name = "sigma" if spec.nms == "soft-gaussian" else name
            yield Finding(
                "mostly-duplicates",
                f"{duplicates} of its {boxes} boxes overlap a better one by over {self._overlap}",
                f"export it with a lower {flag(name)}, or accept it with {flag(name)} {getattr(spec, name)}",
            )
