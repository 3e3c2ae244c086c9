"""The heads that deploytool can read."""

from deploytool.errors import InputError
from deploytool.spec.head import Family

YOLOV5 = Family(name="yolov5", layout="channels-last", objectness=True)
YOLOV8 = Family(name="yolov8", layout="channels-first", objectness=False)
YOLOX_DECODED = Family(name="yolox-decoded", layout="channels-last", objectness=True)
YOLOV5_TRANSPOSED = Family(name="yolov5-transposed", layout="channels-first", objectness=True)
YOLOV8_TRANSPOSED = Family(name="yolov8-transposed", layout="channels-last", objectness=False)

# One for each way to decode a tensor. The others differ from these only in their preprocessing.
DECODINGS = (YOLOV5, YOLOV8, YOLOV5_TRANSPOSED, YOLOV8_TRANSPOSED)
FAMILIES = {family.name: family for family in (*DECODINGS, YOLOX_DECODED)}
PRESET_NAMES = {YOLOX_DECODED.name: "yolox"}


def family_named(name: str | None) -> Family | None:
    if name is None:
        return None
    if name not in FAMILIES:
        raise InputError(f"this version has no head called '{name}'", hint=f"--head {', '.join(FAMILIES)}")
    return FAMILIES[name]


def usual_preset(head: Family | None) -> str:
    return PRESET_NAMES.get(head.name if head else "", "yolo")
