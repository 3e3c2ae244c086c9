"""What `scripts/bench` runs."""

from deploytool.spec.suppression import Method

METHODS: tuple[Method, ...] = ("hard", "diou", "soft-linear", "soft-gaussian")
CONFS = (0.25, 0.001)
IOU = 0.45
CLASSES, ANCHORS = 80, 8400
