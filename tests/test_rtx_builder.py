"""NVIDIA's real parser and builder, TensorRT-RTX, take our graphs. No engine is run here."""

import importlib.util
import subprocess
import sys

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

import deploytool
from deploytool.graph.builder import Builder, Value
from deploytool.runtimes.engines.compiler import run_job
from deploytool.runtimes.engines.job import Job
from deploytool.spec.engine import Profile
from tests.builders import FACTORY, WEIGHTS, edited, parsed, to_onnx, with_batch, without_metadata
from tests.heads import METHODS
from tests.zoo import LAYOUTS, Speaking

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("tensorrt_rtx"), reason="TensorRT-RTX is not installed"
)
batches = pytest.mark.parametrize("batch", [1, "n"])
precisions = pytest.mark.parametrize("precision", ["fp32", "fp16"])


@pytest.fixture(params=["reference", "yolov5n"])
def detector(request, raw):
    if request.param == "reference":
        return raw
    return request.getfixturevalue("data") / "models" / "yolov5n" / "yolov5n.onnx"


def built(model, **options):
    done = deploytool.build(model, model.with_suffix(".engine"), backend="rtx", **options)
    # The weights are in it, so it is no empty shell.
    assert done.path.stat().st_size == done.engine_bytes > model.stat().st_size / 3
    return done


@batches
@precisions
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_every_method_builds_on_portable(detector, method, precision, batch, tmp_path):
    source = edited(detector, tmp_path / "raw.onnx", with_batch(batch))
    out = deploytool.export(source, tmp_path / "out.onnx", target="portable", nms=method, precision=precision)
    done = built(out.path, compute_capability=["7.5", "8.9"])
    assert (done.engine.precision, done.lowered_from) == (precision, None)
    assert done.engine.profile.max[0] == (1 if batch == 1 else 8)


@pytest.mark.parametrize("opset", [12, 18])
@pytest.mark.parametrize(
    "options",
    [
        {"multi_label": True, "min_area": 4, "pixel_offset": True, "max_det": 5000, "max_candidates": 3840},
        {"nms": "diou", "diou_beta": 0.6, "small_box": 9, "small_box_iou": 0.2, "class_group": ["0,2"]},
        {"nms": "soft-linear", "merge_iou": 0.4, "agnostic": True},
    ],
    ids=str,
)
@pytest.mark.slow
def test_rare_options_build_with_a_free_image_size(options, opset, tmp_path):
    source = {"weights": WEIGHTS, "input_shape": [256], "dynamic": "all", "opset": opset}
    out = deploytool.export(FACTORY, tmp_path / "out.onnx", **source, **options)
    profile = built(out.path, precision="fp16", max_shape=[2, 3, 512, 384]).engine.profile
    assert (profile.min, profile.opt, profile.max) == ((1, 3, 128, 128), (1, 3, 256, 256), (2, 3, 512, 384))


@pytest.mark.parametrize(
    ("name", "free", "options"),
    [
        ("YuNet", {}, {}),
        ("v5, RKNN", {0: "n", 2: "h", 3: "w"}, {"embed_preprocess": True}),
        ("v8 seg, Hailo", {0: "n"}, {"outputs": "packed"}),
        ("v8 OBB, Hailo", {0: "n"}, {}),
        ("RetinaFace", {0: "n", 2: "h", 3: "w"}, {"multi_label": True}),
        ("DeepStream-Yolo", {}, {"embed_preprocess": "bgr", "nms": "none"}),
    ],
)
def test_other_heads_and_forms_are_lowered_again_and_build(tmp_path, name, free, options):
    layout = LAYOUTS[name]
    source = to_onnx(Speaking(layout.outputs), tmp_path / "m.onnx", dynamic_axes={"images": free})
    head = {"head": layout.head, "anchors": layout.anchors, "preprocess": "yolo", "input_shape": [256]}
    done = built(deploytool.export(source, tmp_path / "out.onnx", **head, **options).path, precision="fp16")
    assert done.lowered_from == "onnxruntime"
    assert done.engine.profile.opt == (
        (1, 256, 256, 3) if "embed_preprocess" in options else (1, 3, 256, 256)
    )


def stand_in_for_nms(model):
    """Standard operators with the node's input and output shapes, so that nothing around it is dead."""
    graph = gs.import_onnx(model)
    (node,) = (each for each in graph.nodes if each.op in ("NonMaxSuppression", "EfficientNMS_TRT"))
    builder = Builder(graph)
    boxes, scores = (Value(builder, tensor, np.dtype(np.float32)) for tensor in node.inputs[:2])
    if node.op == "NonMaxSuppression":
        results = [(scores * boxes.sum(1, 2)).argmax(2).reshape([-1, 1]) * [0, 0, 1]]
    else:
        best, rows = scores.max(2, keep=False).top([300])
        results = [best.argmax(1).cast(np.int32), boxes.take_rows(rows), best, rows.cast(np.int32)]
    outputs, node.outputs = list(node.outputs), []
    for output, result in zip(outputs, results, strict=True):
        result.apply("Identity").tensor.inputs[0].outputs = [output]
    model.CopyFrom(gs.export_onnx(graph.cleanup().toposort()))


@batches
@precisions
@pytest.mark.parametrize("target", ["tensorrt", "efficientnms"])
@pytest.mark.slow
def test_everything_around_the_nms_node_builds(detector, target, precision, batch, tmp_path):
    source = edited(detector, tmp_path / "raw.onnx", with_batch(batch))
    out = deploytool.export(source, tmp_path / "out.onnx", target=target, precision=precision)
    assert built(edited(out.path, tmp_path / "around.onnx", stand_in_for_nms)).engine.nms_status == "missing"


@pytest.mark.parametrize(
    ("target", "method"), [("tensorrt", "diou"), ("plugin", "hard"), ("plugin", "soft-gaussian")]
)
def test_the_file_itself_builds_with_its_functions(raw, target, method, tmp_path):
    # As trtexec would take it. With no plugin registered, the parser falls back to the function.
    out = deploytool.export(raw, tmp_path / "out.onnx", target=target, nms=method)
    job = Job(backend="rtx", profile=Profile.around(out.input.shape, (1, 3, 256, 256)))
    assert len(run_job(job, onnx.load(out.path), "out.onnx").engine) > 400_000


def test_quantised_layers_pass_through(raw, tmp_path):
    class Images(CalibrationDataReader):
        feeds = iter([{"images": np.random.default_rng(0).random((2, 3, 256, 256), np.float32)}])

        def get_next(self):
            return next(self.feeds, None)

    # TensorRT takes symmetric int8, with the bias left in floating point.
    symmetric = {"ActivationSymmetric": True, "QuantizeBias": False}
    layers = [node.name for node in onnx.load(raw).graph.node if node.op_type == "Conv"]
    int8 = tmp_path / "int8.onnx"
    quantize_static(
        raw,
        int8,
        Images(),
        activation_type=QuantType.QInt8,
        nodes_to_quantize=layers,
        extra_options=symmetric,
    )
    out = deploytool.export(int8, tmp_path / "out.onnx", head="yolov8")
    assert built(out.path).engine.precision == "int8"
    with pytest.raises(deploytool.InputError, match="is int8"):
        built(out.path, precision="fp16")


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("tensorrt", "it has no NonMaxSuppression"),
        ("efficientnms", "it has no such NMS plugin"),
        ("onnxruntime", "cannot build"),
    ],
)
def test_control_an_nms_node_is_rejected(cli, raw, target, cause, tmp_path):
    out = deploytool.export(raw, tmp_path / "out.onnx", target=target)
    foreign = edited(out.path, tmp_path / "foreign.onnx", without_metadata)
    assert cli("build", foreign, "-o", tmp_path / "m.engine", "--backend", "rtx").refused(cause)
    assert not list(tmp_path.glob("m.*"))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("k = Constant<value_ints=[3840]>()  y, i = TopK(x, k)", None),
        ("k = Constant<value_ints=[3841]>()  y, i = TopK(x, k)", "a TopK asks for more than 3840"),
        ("i = NonZero(x)  y = Cast<to=1>(i)", "no implementation of an operator"),
        ("c = IsNaN(x)  y = Compress(x, c)", "no implementation of an operator"),
        ("y = local.Mystery(x)", "Mystery"),
        ("c = Constant<value_floats=[1.0, 2.0]>()  y = Add(x, c)", "broadcast"),
    ],
)
def test_control_graphs_beyond_the_builder_are_rejected(cli, body, cause, tmp_path):
    model = parsed(tmp_path / "m.onnx", f"g (float[1,5000] x) => (float[a,b] y) {{ {body} }}")
    result = cli("build", model, "-o", tmp_path / "m.engine", "--backend", "rtx")
    assert result.refused(cause) if cause else result.status == 0
    assert ".cpp" not in result.err


def test_control_a_profile_that_the_model_cannot_take_is_rejected(cli, tmp_path):
    out = deploytool.export(FACTORY, tmp_path / "out.onnx", weights=WEIGHTS, input_shape=[256], dynamic="all")
    result = cli("build", out.path, "-o", tmp_path / "m.engine", "--backend", "rtx", "--min-shape", 100)
    assert result.refused("does not take every shape of the profile", "--min-shape")


LAYERS_TO_PIN = """
import sys, tensorrt_rtx as trt
from deploytool.runtimes.engines.worker import layers_after
from deploytool.runtimes.ort import OnnxModel
from pathlib import Path
logger = trt.Logger(trt.Logger.ERROR)
builder = trt.Builder(logger)
network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
parser = trt.OnnxParser(network, logger)
assert parser.parse_from_file(sys.argv[1])
learned = OnnxModel.load(Path(sys.argv[1])).flow.learned_outputs()
later = {layer.name for layer in layers_after(network, learned)}
for layer in network:
    print(layer.name in later, layer.type.name, layer.get_output(0).dtype.name if layer.num_outputs else "")
"""


def test_the_layers_that_tensorrt_8_must_keep_in_fp32_are_found_in_a_real_network(raw, tmp_path):
    out = deploytool.export(raw, tmp_path / "out.onnx", target="tensorrt", precision="fp16")
    lines = subprocess.check_output([sys.executable, "-c", LAYERS_TO_PIN, out.path], text=True).splitlines()
    pinned, free = (
        {tuple(line.split()[1:]) for line in lines if line.startswith(word)} for word in ("True", "False")
    )
    assert ("CONVOLUTION", "HALF") in free
    assert not any("FLOAT" in layer for layer in free)
    assert not any("HALF" in layer for layer in pinned)
    assert {"NMS", "TOPK", "SOFTMAX"} <= {layer[0] for layer in pinned}
