"""What each cause means, and what to do about it."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from deploytool.analysis.doubles.results import BINS, Confusion, Kind, StridePair
from deploytool.boxes.pairs import HIGH_SCORE, NEAR, TINY_SIDE, Cause
from deploytool.data.names import spelled
from deploytool.spec.suppression import Suppression

MEANINGS: dict[Cause, str] = {
    "weak-duplicate": f"same class and centre, and the second score is under {HIGH_SCORE}",
    "strong-duplicate": "same class and centre, and both scores are high",
    "class-confusion": "different classes on one object",
    "neighbours": "centres apart: each box reaches past the other",
    "split": "one large box over several small ones of its class",
    "nested": "a box inside a larger one of its class",
    "tiny": f"boxes under {TINY_SIDE} px, where rounding the corners changes what NMS does",
}
IN_TRAINING: dict[Cause, str] = {
    "strong-duplicate": "Label assignment rewards several anchors for an object, and leaves NMS to pick. "
    "A one-to-one head needs none. If two strides disagree, give each its own range of anchor sizes.",
    "class-confusion": "Check that these classes are labelled consistently, or join them into one.",
    "split": "Label groups in one way: each member, or one box that is marked as a crowd.",
    "nested": "Label partly hidden objects in one way: what is visible, or the whole.",
    "tiny": "A larger input or a finer stride gives these objects more pixels.",
}


LOOSE = " If the weak boxes are unwanted anyway, the score threshold is too loose: tune finds a --conf."
FEWEST_PAIRS = 3
FEW = " So few pairs are no ground to change a setting: look at more images first."
BY_ID = " These are the file's category ids; a model takes its own class names or indices."
UNCHECKED = " Objects that really lie on each other would lose a box; labels of both can rule that out."


@dataclass(frozen=True)
class Advisor:
    kind: Kind
    spec: Suppression
    strides: Sequence[StridePair] | None
    groups: Sequence[Sequence[int]]
    confusions: Sequence[Confusion]
    names: Sequence[str] | None  # the model's own
    name: Callable[[int], str]

    @property
    def flag_values(self) -> list[str]:
        return [",".join(map(str, spelled(group, self.names))) for group in self.groups]

    def advice(self, cause: Cause, pairs: int, surviving: int, on_two_objects: int | None) -> str:
        advice = self._about(cause, pairs, surviving, on_two_objects)
        if cause == "class-confusion":
            return advice
        grounds = surviving if cause in ("weak-duplicate", "strong-duplicate") else max(pairs, surviving)
        return advice + FEW * (0 < grounds < FEWEST_PAIRS)

    def _about(self, cause: Cause, pairs: int, surviving: int, on_two_objects: int | None) -> str:
        match cause:
            case "weak-duplicate":
                loose = "" if self.kind == "export" and not surviving else LOOSE
                return self._about_nms(surviving) + loose
            case "strong-duplicate":
                return f"{self._which_strides()} {self._about_nms(surviving)}"
            case "class-confusion":
                return self._about_classes(surviving)
            case "neighbours":
                return _about_neighbours(pairs, on_two_objects)
            case "split" | "nested":
                return _about_nesting(pairs, on_two_objects)
            case "tiny":
                return "Round only after NMS. --small-box and --small-box-iou give them their own threshold."

    def _about_nms(self, surviving: int) -> str:
        if surviving:
            softly = self.spec.nms.startswith("soft")
            cure = "--nms hard" if softly or self.spec.nms == "none" else "a lower --iou"
            return f"Suppression leaves {surviving} of these pairs: try {cure}."
        return {
            "raw": "The model has no NMS. deploytool export adds one, which removes them all.",
            "export": "The model's NMS removes them all.",
            "final": "NMS is absent, or its IoU threshold is high: the one tried here removes them all.",
        }[self.kind]

    def _which_strides(self) -> str:
        if not self.strides:
            return "Several anchors answer for one object."
        total = sum(each.pairs for each in self.strides)
        shares = (f"{describe_strides(each)} ({each.pairs / total:.0%})" for each in self.strides[:4])
        return f"Several anchors answer for one object: {', '.join(shares)}."

    def _about_classes(self, surviving: int) -> str:
        if not surviving:
            return "Suppression removes them all."
        offers = " --no-multi-label gives each anchor one class." if self.spec.multi_label else ""
        if not self.groups:
            return f"No two are confused often enough, and seldom both real, for a new --class-group.{offers}"
        flags = " ".join(f"--class-group {shlex.quote(group)}" for group in self.flag_values)
        joined = ", ".join(" with ".join(map(self.name, group)) for group in self.groups)
        unchecked = any(
            each.labelled_together is None and {*each.classes} <= {*group}
            for each in self.confusions
            for group in self.groups
        )
        by_id = self.kind == "final" and bool(self.names) and all(map(str.isdecimal, self.names or ()))
        notes = f"{BY_ID * by_id}{offers}{UNCHECKED * unchecked}"
        return f"NMS compares boxes within a class. Join {joined}: {flags}.{notes}"


def describe_strides(pair: StridePair) -> str:
    low, high = pair.strides
    return f"within stride {low}" if low == high else f"strides {low} and {high}"


def _about_nesting(pairs: int, on_two_objects: int | None) -> str:
    share = (on_two_objects or 0) / max(1, pairs)
    real = f" By the labels, {share:.0%} are two real objects." if on_two_objects else ""
    real = " The inner box may be a real object behind the other." if on_two_objects is None else real
    cure = "Leave them." if share > 0.5 else "A higher --conf drops the weaker of the others."
    return f"Their IoU is low, so no threshold that spares neighbours removes them all.{real} {cure}"


def _about_neighbours(pairs: int, on_two_objects: int | None) -> str:
    cure = "which a lower --iou would destroy. Let tune try a higher one, --nms diou and Soft-NMS."
    if on_two_objects is None:
        return f"Unless --labels shows badly placed boxes, these are true neighbours, {cure}"
    share = on_two_objects / max(1, pairs)
    if share < 0.25:
        return (
            f"By the labels, only {share:.0%} are two objects. The rest are badly placed, for NMS to remove."
        )
    return f"By the labels, {share:.0%} are two objects, {cure}"


def reading_of(overlaps: Sequence[int]) -> str:
    """Of the IoU of pairs of one class."""
    if not (total := sum(overlaps)):
        return f"no two boxes of a class overlap by more than {NEAR}"
    high, middle = (
        sum(overlaps[round(low * BINS) : round(top * BINS)]) / total for low, top in ((0.7, 1), (0.4, 0.6))
    )
    if high > 0.5:
        return f"{high:.0%} of the pairs are above 0.7: plain duplicates, which NMS tells from neighbours"
    if middle > 0.5:
        return (
            f"{middle:.0%} of the pairs are at 0.4 to 0.6, where NMS cannot tell duplicates from neighbours"
        )
    return f"{high:.0%} of the pairs are above 0.7, and {middle:.0%} at 0.4 to 0.6, where NMS has to guess"
