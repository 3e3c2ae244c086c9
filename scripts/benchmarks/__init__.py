"""What `scripts/bench` runs."""

CONFS = (0.25, 0.001)
IOU = 0.45
CLASSES, ANCHORS = 80, 8400
