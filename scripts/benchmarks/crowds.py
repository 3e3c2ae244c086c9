"""How the time of post-processing grows with a crowd."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks import METHODS
from benchmarks.contenders import session_for
from deploytool.boxes.decode import decode_batch
from deploytool.boxes.geometry import Floats
from deploytool.boxes.suppress import postprocess
from deploytool.graph.select import HeadFacts
from deploytool.graph.splice import postprocessing_alone
from deploytool.heads.families import YOLOV8
from deploytool.reports.text import show, table
from deploytool.spec.suppression import Suppression

HEAD = YOLOV8.with_classes(1)
OBJECTS, CANDIDATES = (1500, 6000, 24_000), 9
SIDE, PITCH = 20, 18  # neighbours overlap a little


def crowd(objects: int) -> Floats:
    rng, count = np.random.default_rng(0), objects * CANDIDATES
    centres = np.stack(np.divmod(np.arange(objects), round(objects**0.5))) * PITCH
    boxes = np.vstack([centres.repeat(CANDIDATES, 1), np.full((2, count), SIDE)]) + rng.uniform(
        -1, 1, (4, count)
    )
    scores = rng.uniform(0.4, 0.9, objects).repeat(CANDIDATES) + rng.uniform(0, 0.05, count)
    return np.vstack([boxes, scores])[None].astype(np.float32)


def least_ms(work: Callable[[], object]) -> str:
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return f"{1000 * min(seconds):.0f}"


def main() -> None:
    rows = []
    for method in METHODS:
        in_graph, in_reference = [], []
        for objects in OBJECTS:
            raw, spec = crowd(objects), Suppression(nms=method, max_det=objects * 5 // 4)
            model = postprocessing_alone(HeadFacts(HEAD), "onnxruntime", spec, opset=17).model
            in_graph.append(least_ms(partial(session_for(model.SerializeToString(), threads=1), raw)))
            in_reference.append(least_ms(partial(postprocess, decode_batch(raw, HEAD)[0], spec)))
        rows += [[method, "onnxruntime", *in_graph], [method, "reference", *in_reference]]
    show(
        [
            f"ms for objects of {CANDIDATES} candidates each",
            table(["method", "", *map(str, OBJECTS)], rows),
            "",
        ]
    )


if __name__ == "__main__":
    main()
