"""What `scripts/bench` runs."""

from deploytool.spec.suppression import Method

METHODS: tuple[Method, ...] = ("hard", "diou", "soft-linear", "soft-gaussian")
CONFS = (0.25, 0.001)
IOU = 0.45
CLASSES, ANCHORS = 80, 8400
WHOLE_MODELS = ("yolo11n", "yolov8n", "yolo11n-seg", "yolo11n-pose")
BATCHES = (1, 8)
CANDIDATES = 60
# Photos by their place in the folder. Nothing was set or tuned on those that are timed.
CALIBRATED_ON, TIMED_ON = slice(0, 96, 6), slice(100, 132)
