"""The `plugin` target: one node, which is the fused kernel to TensorRT and a function to other runtimes."""

from collections.abc import Mapping

import numpy as np

from deploytool.graph.builder import DOMAIN, Value
from deploytool.graph.methods import competing_groups, final_scores, used_settings
from deploytool.graph.one_by_one import suppress_one_by_one
from deploytool.graph.pack import finish, finish_ranked, pack
from deploytool.graph.select import Candidates, HeadFacts, offer_fixed, select_fixed
from deploytool.spec.fused import FUSED_NAMES, KernelSettings
from deploytool.spec.suppression import Suppression


def lower(raw: Value, facts: HeadFacts, spec: Suppression) -> list[Value]:
    if spec.nms == "none":
        return finish(select_fixed(raw, facts, spec), spec)
    # The kernel ranks for itself, which spares TensorRT a TopK over every anchor.
    offers = offer_fixed(raw, facts, spec)
    kernel = KernelSettings.of(spec)._replace(max_det=spec.most_boxes)
    rows = min(offers.rows or 0, kernel.max_candidates)

    def body(boxes: Value, scores: Value, groups: Value, settings: Mapping[str, Value]) -> list[Value]:
        scores, order = scores.top([rows])
        boxes, groups = boxes.take_rows(order), groups.take(order, axis=1)
        scores = final_scores(boxes, scores, groups, spec, settings, suppress_one_by_one)
        survivors = Candidates(boxes, scores, order, rows)
        count, _, scores, indices = pack(survivors.best(kernel.max_det), kernel.max_det)
        workspace = count.expand([1, kernel.max_candidates]) * 0
        return [count, scores, indices, workspace]

    groups = competing_groups(offers.classes, facts.head.classes, spec)[0].cast(np.int32)
    _, scores, indices, _ = raw.builder.call(
        FUSED_NAMES[spec.nms],
        [offers.boxes_xyxy, offers.scores, groups],
        used_settings(spec),
        body,
        others={**kernel._asdict(), "plugin_namespace": DOMAIN, "plugin_version": "1", "aot": 1},
    )
    indices = indices.cast(np.int64)
    return finish_ranked(
        offers.at(indices, scores, offers.classes.take(indices, axis=1), kernel.max_det), spec
    )
