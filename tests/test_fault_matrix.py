"""Faults planted in YOLOv5n under an unchanged contract, and honest exports that must pass."""

import shutil

import onnx
import onnxruntime
import pytest

import deploytool
from deploytool.graph.select import HeadFacts
from deploytool.graph.splice import embed_contract
from deploytool.heads.families import YOLOV5
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.contract import Contract
from deploytool.spec.preprocess import PRESETS
from deploytool.spec.suppression import Suppression
from tests.faults import FAULTS, HARD, planted, rounded_to_half
from tests.heads import METHODS, head_of

HEAD = head_of(YOLOV5, 80)


@pytest.fixture(scope="module")
def yolov5n(data):
    return data / "models" / "yolov5n" / "yolov5n.onnx"


@pytest.fixture(scope="module")
def export(yolov5n, tmp_path_factory):
    network = onnx.load(yolov5n)

    def write(fault, spec):
        model, path = fault(network, HeadFacts(HEAD), spec), tmp_path_factory.mktemp("fault") / "m.onnx"
        claim = {"preprocess": PRESETS["yolo"], "input_size": (640, 640), "names": None, "source_sha256": ""}
        embed_contract(model, Contract(target="onnxruntime", head=HEAD, suppression=spec, **claim))
        onnx.save(model, path)
        return path

    return write


def recorded(model, images, folder, **options):
    return deploytool.record(model, images, folder / f"{model.stem}.rec", **options).path, images


@pytest.fixture(scope="module")
def some_photos(yolov5n, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for photo in sorted((data / "coco").glob("*.jpg"))[::6]:
        shutil.copy(photo, folder)
    return recorded(yolov5n, folder, folder, conf=0.001)


@pytest.fixture(scope="module")
def halves(yolov5n, data, tmp_path_factory):
    """Every other photo, and the rest. The cases of a test take turns with them."""
    folders = [tmp_path_factory.mktemp("half") for _ in range(2)]
    for place, photo in enumerate(sorted((data / "coco").glob("*.jpg"))):
        shutil.copy(photo, folders[place % 2])
    return [recorded(yolov5n.with_suffix(".torchscript"), each, each, input_shape=[640]) for each in folders]


@pytest.fixture(scope="module")
def all_photos(yolov5n, data, tmp_path_factory):
    """Within fp16's tolerances, a slightly lower IoU threshold shows on only three of them."""
    return recorded(yolov5n, data / "coco", tmp_path_factory.mktemp("all"))


@pytest.fixture
def photos(halves, request):
    return halves[max(request.node.callspec.indices.values()) % 2]


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.slow
def test_each_fault_fails_with_its_cause(cli, export, some_photos, name):
    spec, fault, code, value = FAULTS[name]
    outcome = cli("verify", some_photos[0], export(fault, spec), "--images", some_photos[1], "--json")
    assert outcome.status == 1, outcome.err
    (comparison,) = outcome.json["comparisons"]
    causes = comparison["diagnosis"]
    assert " ".join(cause["code"] for cause in causes) == code, causes
    assert value is None or causes[0]["value"] == pytest.approx(value, rel=0.1)
    if code == "network-drift":
        assert comparison["fault_in"] == ["network"]
    elif code not in ("no-boxes", "empty-image"):
        assert "network" not in comparison["fault_in"]


@pytest.mark.parametrize(
    "name",
    [
        "a higher score threshold",
        "a lower score threshold",
        "a higher IoU threshold",
        "agnostic",
        "multi-label",
        "a background class",
        "normalised",
    ],
)
@pytest.mark.slow
def test_final_boxes_alone_name_the_cause_too(export, some_photos, name):
    spec, fault, code, _ = FAULTS[name]
    (comparison,) = deploytool.verify(
        export(planted(), spec), export(fault, spec), some_photos[1]
    ).comparisons
    assert (comparison.passed, comparison.judged_by) == (False, "final boxes")
    assert [cause.code for cause in comparison.diagnosis] == [code]


@pytest.mark.parametrize("shift", [{"conf": 0.28}, {"conf": 0.22}, {"iou": 0.5}, {"iou": 0.4}], ids=str)
@pytest.mark.slow
def test_a_slightly_shifted_threshold_shows_in_the_boxes(export, all_photos, shift, tmp_path):
    ((name, value),) = shift.items()
    candidate, _ = recorded(export(planted(**shift), HARD), all_photos[1], tmp_path)
    for precision in ("fp32", "fp16"):
        (comparison,) = deploytool.verify(all_photos[0], candidate, precision=precision).comparisons
        assert "boxes-differ" in [finding.code for finding in comparison.findings]
        assert [(cause.code, cause.value) for cause in comparison.diagnosis] == [
            ({"conf": "score-threshold", "iou": "iou-threshold"}[name], value)
        ]


@pytest.mark.parametrize("method", METHODS[:4])
@pytest.mark.slow
def test_no_false_alarm_in_half_precision(export, photos, method, tmp_path):
    spec = Suppression(nms=method)
    candidate, _ = recorded(export(planted(network=rounded_to_half), spec), photos[1], tmp_path)
    (comparison,) = deploytool.verify(photos[0], candidate, precision="fp16").comparisons
    assert comparison.findings == ()
    assert comparison.counts.excused > 0
    assert comparison.drift.score > 0.003


@pytest.mark.parametrize(
    ("method", "threads", "level"),
    [
        ("hard", 1, "DISABLE_ALL"),
        ("diou", 3, "ENABLE_BASIC"),
        ("soft-linear", 1, "ENABLE_EXTENDED"),
        ("soft-gaussian", 4, "ENABLE_ALL"),
    ],
)
@pytest.mark.slow
def test_no_false_alarm_from_threads_or_optimisation(export, photos, method, threads, level, monkeypatch):
    def start(_self, content, options):
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{level}")
        return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])

    monkeypatch.setattr(OnnxModel, "_start", start)
    candidate = export(planted(), Suppression(nms=method))
    (comparison,) = deploytool.verify(photos[0], candidate, photos[1]).comparisons
    assert (comparison.precision, comparison.findings) == ("fp32", ())
    assert comparison.counts.matched > 400
