"""Which of the seven columns of a flat table are the box, the score and the class."""

import numpy as np
import pytest

from deploytool.boxes.outputs import read_final
from deploytool.heads.survey import final_boxes, unknown_layout
from deploytool.runtimes.ort import OnnxModel
from tests.builders import contract_of, edited, with_contract

# Also a class of 0 and a score of 0.125, before a box from (0.5, 0.625) to (0.875, 1).
AMBIGUOUS = {"rows": np.array([[0, 0, 0.125, 0.5, 0.625, 0.875, 1]], np.float32)}


@pytest.mark.parametrize("row", [[0, 0, 0, 50.5, 50.5, 0.875, 3], [0, 5, 6, 70, 80, 1, 0]])
@pytest.mark.parametrize("form", ["flat", None])
def test_inverted_boxes_and_zero_scores_rule_an_order_out(row, form):
    (image,) = read_final({"rows": np.array([row], np.float32)}, 1, form=form)
    boxes = image.detections
    assert [*boxes.boxes_xyxy[0], *boxes.scores, *boxes.classes] == row[1:]


def test_a_contract_settles_what_the_values_do_not(exported, tmp_path):
    flat = edited(exported, tmp_path / "m.onnx", with_contract(contract_of(exported) | {"outputs": "flat"}))
    (image,) = final_boxes(OnnxModel.load(flat), AMBIGUOUS, 1)
    assert image.detections.scores.tolist() == [0.875]


def test_without_one_the_ambiguity_is_named(raw):
    model = OnnxModel.load(raw)
    assert final_boxes(model, AMBIGUOUS, 1) is None
    assert "(box, score, class) and (class, score, box)" in unknown_layout(model, AMBIGUOUS).details[0]


def test_columns_in_another_order_than_the_contracts_are_not_read_in_theirs():
    swapped = {"rows": np.array([[0, 5, 6, 70, 80, 2, 0.5]], np.float32)}
    assert read_final(swapped, 1)
    assert read_final(swapped, 1, form="flat") is None
