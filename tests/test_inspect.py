import onnx
import pytest
import torch

import deploytool
from deploytool.heads.survey import nms_in_graph
from deploytool.runtimes.ort import OnnxModel
from tests.builders import (
    Then,
    anonymous,
    as_yolov5,
    contract_of,
    edited,
    parsed,
    to_onnx,
    with_contract,
    with_metadata,
)
from tests.tails import corners

NMS = """most = Constant <value = int64[1] {9}> ()
iou = Constant <value = float[1] {0.6}> ()
conf = Constant <value = float[1] {0.3}> ()
kept = NonMaxSuppression(boxes, scores, most, iou, conf)"""
SIGNATURE = "(float[1,9,4] boxes, float[1,1,9] scores, bool go)"
PLACES = {
    "top": (f"g {SIGNATURE} => (int64[n,3] kept) {{ {NMS} }}", "", "NonMaxSuppression selects"),
    "if": (
        f"""g {SIGNATURE} => (int64[n,3] out) {{
            out = If <then_branch = a () => (int64[n,3] z) {{ z = Constant <value_ints = [0]> () }},
                      else_branch = b () => (int64[n,3] kept) {{ {NMS} }}> (go) }}""",
        "",
        "inside If",
    ),
    "loop": (
        f"""g {SIGNATURE} => (int64[1,n,3] out) {{ once = Constant <value = int64 {{1}}> ()
            out = Loop <body = b (int64 i, bool c) => (bool d, int64[n,3] kept) {{
                d = Identity(c) {NMS} }}> (once, go) }}""",
        "",
        "inside Loop",
    ),
    "function": (
        f"g {SIGNATURE} => (int64[n,3] out) {{ out = local.Finish <limit = [0.6]> (boxes, scores) }}",
        '<domain: "local", opset_import: ["": 17]> Finish <limit> (boxes, scores) => (kept) { '
        + NMS.replace("value = float[1] {0.6}", "value_floats: floats = @limit")
        + " }",
        "inside function Finish",
    ),
}


def with_loose_background(head):
    return torch.cat([head[:, :4], 0.95 - head[:, 4:].amax(1, keepdim=True) / 2, head[:, 4:]], 1)


def like_retinanet(head):
    sizes = (head[:, 2:4] + 1e-6).log().exp()
    return torch.cat([head[:, :2], sizes, head[:, 4:].clamp(min=0.002)], 1).transpose(1, 2)


def test_a_yolov8_head_is_recognised_without_names(cli, raw, tmp_path):
    found = cli("inspect", edited(raw, tmp_path / "m.onnx", anonymous), "--json").json
    assert found["schema_version"] == 1
    assert found["nms"]["status"] == "missing"
    assert (found["reading"]["head"]["name"], found["reading"]["head"]["classes"]) == ("yolov8", 3)
    assert found["outputs"][0]["shape"] == ["n", 7, 1344]
    assert any("strides 8, 16, 32" in line for line in found["reading"]["evidence"])


@pytest.mark.parametrize(
    ("layout", "name", "classes"),
    [
        (as_yolov5, "yolov5", 3),
        (lambda head: as_yolov5(head[:, :5]), "yolov5", 1),
        (lambda head: head[:, :5], "yolov8", 1),
        (
            lambda head: torch.cat([head[:, :4], head[:, :1] * 0 + 1, head[:, 4:]], 1).transpose(1, 2),
            "yolov5",
            3,
        ),
        (lambda head: (head[:, 4:] * 2 - 1, head), "yolov8", 3),
    ],
    ids=["v5", "v5 one class", "v8 one class", "v6", "second of two outputs"],
)
def test_layouts_are_told_apart(tmp_path, layout, name, classes):
    head = deploytool.inspect(to_onnx(Then(layout), tmp_path / "m.onnx")).reading.head
    assert (head.name, head.classes) == (name, classes)


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        (lambda head: as_yolov5(head).transpose(1, 2), "--head yolov5-transposed"),
        (lambda head: torch.cat([head[:, :4], (head[:, 4:] + 1e-9).log()], 1), "not all probabilities"),
        (lambda head: torch.cat([head, head[:, 2:4]], 1), "not all probabilities"),
        (lambda head: head[:, [1, 0, 3, 2, 4, 5, 6]], "y came before x"),
        (lambda head: (head, head + 0), "could be the head"),
        (with_loose_background, "background class"),
        (like_retinanet, "--head yolov8-transposed"),
    ],
    ids=[
        "v5 transposed",
        "logits",
        "other extras",
        "yx",
        "two heads",
        "ssd",
        "retinanet",
    ],
)
def test_a_lookalike_is_refused_with_its_reason(cli, tmp_path, layout, reason):
    model = to_onnx(Then(layout), tmp_path / "m.onnx")
    found = deploytool.inspect(model)
    assert (found.reading, found.nms.status) == (None, "missing")
    assert cli("export", model, "-o", tmp_path / "out.onnx").refused(reason)


def test_a_decoded_yolox_gets_its_own_preprocessing(tmp_path):
    def with_exp(head):
        return as_yolov5(torch.cat([head[:, :2], (head[:, 2:4] + 1e-6).log().exp(), head[:, 4:]], 1))

    found = deploytool.inspect(to_onnx(Then(with_exp), tmp_path / "m.onnx"))
    assert (found.reading.head.name, found.preprocess.channels) == ("yolox-decoded", "bgr")


@pytest.mark.parametrize("place", PLACES)
def test_nms_is_found_wherever_it_is(tmp_path, place):
    graph, functions, evidence = PLACES[place]
    nms = deploytool.inspect(parsed(tmp_path / "m.onnx", graph, functions)).nms
    assert (nms.status, nms.settings["conf"], nms.settings["iou"]) == ("present", 0.3, 0.6)
    assert evidence in nms.evidence[0]


def test_a_plugin_is_found_without_running_it(cli, tmp_path):
    text = """g (float[1,9,4] b, float[1,9,2] s) => (int32[1,1] n, float[1,5,4] x, float[1,5] y, int32[1,5] z)
        { n, x, y, z = EfficientNMS_TRT <score_threshold = 0.2, iou_threshold = 0.65> (b, s) }"""
    model = parsed(tmp_path / "m.onnx", text)
    nms = deploytool.inspect(model).nms
    assert (nms.status, nms.settings["conf"], nms.settings["iou"]) == ("present", 0.2, 0.65)
    assert cli("export", model, "-o", tmp_path / "out.onnx").refused("already has NMS")


def test_an_nms_for_proposals_is_not_the_final_one(tmp_path):
    text = f"""g (float[1,3,4,4] images)
        => (float[1,n,4] refined, float[1,n,2] classes, float[1,n,4] proposals) {{
        wide = Constant <value = int64[3] {{1, 12, 4}}> ()  boxes = Reshape(images, wide)
        mean = ReduceMean <axes = [2]> (boxes)  scores = Transpose <perm = [0, 2, 1]> (mean)
        {NMS}
        last = Constant <value = int64 {{2}}> ()  rows = Gather <axis = 1> (kept, last)
        proposals = Gather <axis = 1> (boxes, rows)
        w = Constant <value = float[4,4] {{{",".join("1" * 16)}}}> ()  shift = MatMul(proposals, w)
        v = Constant <value = float[4,2] {{{",".join("1" * 8)}}}> ()  classes = MatMul(proposals, v)
        refined = Add(proposals, shift) }}"""
    nms = deploytool.inspect(parsed(tmp_path / "m.onnx", text)).nms
    assert nms.status == "missing"
    assert "only selects proposals" in nms.evidence[0]


def test_an_nms_that_feeds_no_output_does_not_count(raw, tmp_path):
    def dangle(model):
        head = model.graph.output[0].name
        model.graph.node.extend(
            [
                onnx.helper.make_node("Transpose", [head], ["rows"], perm=[0, 2, 1]),
                onnx.helper.make_node("NonMaxSuppression", ["rows", head], ["unused"]),
            ]
        )

    assert nms_in_graph(OnnxModel.load(edited(raw, tmp_path / "m.onnx", dangle))).status == "missing"


def test_metadata_cannot_claim_an_nms(raw, exported, tmp_path):
    claims = with_contract(contract_of(exported)), with_metadata(args="{'nms': True}", end2end="True")
    assert deploytool.inspect(edited(raw, tmp_path / "m.onnx", *claims)).nms.status == "missing"


def test_a_topk_filter_still_needs_nms(tmp_path):
    def best_rows(head):
        scores, classes = head[:, 4:].max(1, keepdim=True)
        rows = torch.cat([corners(head)[:, :4], scores, classes.float()], 1)
        for count in (200, 100):
            rows = rows.gather(2, rows[:, 4:5].topk(count).indices.expand(-1, 6, -1))
        return rows.transpose(1, 2)

    assert deploytool.inspect(to_onnx(Then(best_rows), tmp_path / "m.onnx")).nms.status == "missing"


def test_our_own_export_shows_its_thresholds_and_contract(cli, exported):
    shown = cli("inspect", exported)
    assert shown.status == 0
    assert all(
        phrase in shown.out for phrase in ("present", "--conf 0.25", "--iou 0.45", "yolov8, 3 classes")
    )


def test_names_stay_text_and_metadata_is_not_evaluated(cli, raw, tmp_path):
    marker = tmp_path / "ran"
    hostile = with_metadata(
        names=repr({0: "[bold]a[/red]", 1: "\x1b[2J", 2: ":smile:"}), args=f"open({str(marker)!r}, 'w')"
    )
    shown = cli("inspect", edited(raw, tmp_path / "m.onnx", hostile)).out
    assert r"[bold]a[/red], \x1b[2J, :smile:" in shown
    assert not marker.exists()
