"""A finding that makes the boxes wrong stops every command that would use them, and no other does."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, quantize_static

import deploytool
from deploytool.audit.defects import defects
from deploytool.runtimes.ort import OnnxModel
from tests.builders import edited, with_batch
from tests.tails import V8, best_class, graph_of, with_tail

TABLE = "float[M,7] table"
FIRST_IMAGE = V8.replace("(head)", "(first)").replace("rows =", "first = Slice(head, i0, i1, i0)  rows =", 1)
NAMED = ("shared-int8-scale at ", "scale made for boxes", "quantise again")


def quantised(source, path, form=QuantFormat.QDQ, **options):
    class Noise(CalibrationDataReader):
        feeds = iter([{"images": np.random.default_rng(0).random((1, 3, 256, 256), np.float32)}])

        def get_next(self):
            return next(self.feeds, None)

    quantize_static(source, path, Noise(), form, **options)
    return path


@pytest.fixture(scope="module")
def broken(raw, tmp_path_factory):
    return quantised(raw, tmp_path_factory.mktemp("broken") / "int8.onnx")


def with_nms(source, path, head=V8, limits=", i50, iou, conf", **constants):
    text = f"{head} {best_class(limits=limits)}"
    return edited(source, path, with_tail(TABLE, text, **{"offset": 300.0, **constants}))


@pytest.mark.parametrize("flags", [[], ["--replace"], ["--strip"]], ids=str)
def test_export_writes_nothing_of_a_broken_network(cli, broken, flags, tmp_path):
    source = with_nms(broken, tmp_path / "m.onnx") if flags else broken
    assert cli("export", source, "-o", tmp_path / "out.onnx", *flags).refused(*NAMED)
    assert not (tmp_path / "out.onnx").exists()


def test_no_command_goes_on_with_it(cli, broken, scenes, tmp_path):
    for command, *more in (
        ["predict"],
        ["diagnose"],
        ["tune", "--labels", scenes / "instances.json"],
        ["record", "-o", tmp_path / "m.rec"],
        ["verify", broken],
    ):
        assert cli(command, broken, *more, "--images", scenes).refused(*NAMED)
    assert cli("build", broken, "-o", tmp_path / "m.engine").refused(*NAMED)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("has_nms", [False, True])
def test_verify_names_it_first(raw, broken, scenes, has_nms, tmp_path):
    candidate = with_nms(broken, tmp_path / "m.onnx") if has_nms else broken
    (comparison,) = deploytool.verify(raw, candidate, scenes).comparisons
    assert not comparison.passed
    assert comparison.findings[0].code == comparison.diagnosis[0].code == "shared-int8-scale"


def test_a_candidate_that_finds_nothing_for_no_reason_in_its_graph(raw, scenes, tmp_path):
    text = f"quiet = Mul(head, zero)  {V8.replace('(head)', '(quiet)')} {best_class()}"
    model = edited(raw, tmp_path / "m.onnx", with_tail(TABLE, text, zero=0.0, offset=300.0))
    assert deploytool.verify(raw, model, scenes).comparisons[0].diagnosis[0].code == "no-boxes"


def test_layers_in_int8_under_a_float_tail_are_fine(raw, scenes, tmp_path):
    model = quantised(raw, tmp_path / "m.onnx", op_types_to_quantize=["Conv"])
    done = deploytool.export(model, tmp_path / "out.onnx")
    assert deploytool.verify(model, done.path, scenes).passed


@pytest.mark.parametrize(
    ("scale", "zero", "stops"),
    [
        (2.5, np.uint8(0), True),
        (0.3, np.int8(0), True),
        (0.1, np.uint8(0), False),
        (1.4, np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FN)), False),
    ],
)
def test_only_a_step_that_ruins_the_scores_stops(scale, zero, stops):
    text = """p = Sigmoid(x)  best = ReduceMax <axes = [1]> (p)  both = Concat <axis = 1> (x, best)
        q = QuantizeLinear(both, scale, zero)  y = DequantizeLinear(q, scale, zero)"""
    model = graph_of("float[1,4,9] x", "float[1,5,9] y", text, scale=scale, zero=zero)
    assert bool(defects(OnnxModel("m", model))) == stops


@pytest.mark.parametrize(("rounded", "stops"), [("both", True), ("boxes", False)])
def test_scores_that_are_cut_from_a_table_again(rounded, stops):
    text = f"""p = Sigmoid(x)  pixels = Mul(p, side)  rows = Concat <axis = 1> (pixels, p)
        boxes = Slice(rows, i0, i4, i1)  any = Slice(rows, i4, i5, i1)  kinds = Slice(rows, i5, all, i1)
        scores = Mul(any, kinds)  both = Concat <axis = 1> (boxes, scores)
        q = QuantizeLinear({rounded}, scale)  y = DequantizeLinear(q, scale)"""
    outputs = "float[1,7,9] y" if stops else "float[1,4,9] y, float[1,3,9] scores"
    assert (
        bool(defects(OnnxModel("m", graph_of("float[1,4,9] x", outputs, text, scale=1.4, side=320.0))))
        == stops
    )


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("no-iou-threshold", {"limits": ", i50"}),
        ("no-iou-threshold", {"iou": 1.0}),
        ("no-cap", {"limits": ", i0, iou, conf"}),
    ],
    ids=str,
)
def test_a_broken_nms_is_named(cli, raw, scenes, code, fault, tmp_path):
    model = with_nms(raw, tmp_path / "m.onnx", **fault)
    assert cli("predict", model, "--images", scenes).refused(f"{code} at ")
    (comparison,) = deploytool.verify(raw, model, scenes, conf=0.3, iou=0.6).comparisons
    assert comparison.findings[0].code == code


@pytest.mark.parametrize("fault", [{"limits": ", i50"}, {"iou": 1.0}], ids=str)
def test_taking_a_broken_nms_off_cures_it(raw, scenes, fault, tmp_path):
    model = with_nms(raw, tmp_path / "m.onnx", **fault)
    assert deploytool.export(model, tmp_path / "raw.onnx", strip=True).path.exists()
    cured = deploytool.export(model, tmp_path / "out.onnx", replace=True)
    assert deploytool.verify(raw, cured.path, scenes).passed


def test_an_iou_of_1_that_was_asked_for_is_no_defect(raw, tmp_path):
    assert not defects(OnnxModel.load(deploytool.export(raw, tmp_path / "out.onnx", iou=1).path))


def test_an_nms_of_the_first_image_matters_only_for_a_batch(cli, raw, scenes, tmp_path):
    def boxes(model):
        return [
            image.detections.boxes_xyxy.round(1).tolist()
            for image in deploytool.predict(model, scenes).images
        ]

    model = with_nms(raw, tmp_path / "m.onnx", FIRST_IMAGE)
    assert boxes(model) == boxes(with_nms(raw, tmp_path / "whole.onnx"))
    assert cli("predict", model, "--images", scenes, "--input-shape", "2,3,256,256").refused("unrolled-batch")
    assert cli("build", model, "-o", tmp_path / "m.engine").refused("unrolled-batch")
    assert not defects(OnnxModel.load(model), batch=1, on_gpu=True)
    fixed = with_nms(edited(raw, tmp_path / "two.onnx", with_batch(2)), tmp_path / "m.onnx", FIRST_IMAGE)
    assert cli("predict", fixed, "--images", scenes).refused("unrolled-batch")


@pytest.mark.parametrize(("kind", "stops"), [(np.float16, True), (np.float32, False)])
def test_a_class_offset_stops_an_engine_where_it_overflows_in_the_file(kind, stops):
    code, name = (
        onnx.helper.np_dtype_to_tensor_dtype(np.dtype(kind)),
        {2: "float16", 4: "float"}[kind().itemsize],
    )
    text = f"{V8} {best_class()}".replace("to = 1>", f"to = {code}>")
    constants = {"half": kind(0.5), "offset": kind(7680)}
    model = OnnxModel("m", graph_of(f"{name}[1,84,99] head", f"{name}[M,7] table", text, **constants))
    assert not defects(model)
    assert [found.code for found in defects(model, on_gpu=True)] == ["class-offset-fp16"] * stops


def test_replace_guesses_no_threshold_that_the_old_nms_has(cli, raw, tmp_path):
    model = with_nms(raw, tmp_path / "m.onnx", f"{V8} worked_out = Mul(iou, half)", ", i50, worked_out, conf")
    replace = ["export", model, "-o", tmp_path / "out.onnx", "--replace"]
    assert cli(*replace).refused("cannot read --iou")
    assert cli(*replace, "--iou", 0.3).status == 0
