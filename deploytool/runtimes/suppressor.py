"""Suppression on ONNX Runtime, for work that needs it many times over."""

from dataclasses import replace

import numpy as np
import onnxruntime

from deploytool.boxes.detections import Detections
from deploytool.graph.alone import suppression_alone
from deploytool.runtimes.ort import session_options
from deploytool.spec.head import Head
from deploytool.spec.suppression import Suppression

FIRST_DEPTH, DEPTH_GROWTH = 4096, 4  # candidates, from the best down


class Suppressor:
    """The nodes that `export` splices in, on one thread. Other Python threads run while it does."""

    def __init__(self, head: Head, spec: Suppression) -> None:
        options = session_options()
        options.intra_op_num_threads = 1
        self._conf, self._max_det = np.float32(spec.conf), spec.max_det
        self._session = onnxruntime.InferenceSession(
            suppression_alone(head, spec).SerializeToString(), options, providers=["CPUExecutionProvider"]
        )

    def __call__(self, ranked: Detections) -> Detections:
        """Of candidates that have no extras but angles."""
        ranked = ranked[: np.count_nonzero(ranked.scores > self._conf)]
        if not len(ranked):
            return replace(ranked, classes=np.empty(0, np.intp))
        # The operator gets a row of every candidate for each class, so it is given no more than it needs.
        depth = FIRST_DEPTH
        while True:
            kept = self._run(ranked[:depth])
            if depth >= len(ranked) or np.count_nonzero(kept.scores > ranked.scores[depth]) >= self._max_det:
                return kept
            depth *= DEPTH_GROWTH

    def _run(self, ranked: Detections) -> Detections:
        feed = {
            "boxes": ranked.boxes_xyxy[None],
            "scores": ranked.scores[None],
            "classes": ranked.classes[None].astype(np.int64),
        }
        feed |= {name: values[None, :, None] for name, values in ranked.extras.items()}
        count, *results = self._session.run(None, feed)
        boxes, scores, classes, *angles = (each[0, : count[0, 0]].copy() for each in results)
        return Detections(
            boxes, scores, classes.astype(np.intp), {"angles": angles[0][:, 0]} if angles else {}
        )
