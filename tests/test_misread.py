"""What TensorRT's parser misreads, imitated on ONNX Runtime after its source. No TensorRT engine is run."""

import importlib.util
import subprocess
import sys
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import deploytool
from deploytool.graph.emulate import emulated
from deploytool.graph.misread import for_tensorrt
from deploytool.graph.opset import opset_of
from deploytool.graph.select import HeadFacts
from deploytool.graph.splice import postprocessing_alone
from deploytool.runtimes.engines.backends import Library
from deploytool.runtimes.engines.compiler import Compiled
from deploytool.runtimes.engines.worker import mend
from deploytool.runtimes.ort import run_unoptimised
from deploytool.spec.suppression import Suppression
from tests.builders import FACTORY, WEIGHTS, edited, to_onnx
from tests.heads import by_reference, head_of, lay_out
from tests.zoo import LAYOUTS, Speaking

needs_rtx = pytest.mark.skipif(
    not importlib.util.find_spec("tensorrt_rtx"), reason="TensorRT-RTX is not installed"
)
READ_AXES = ("ReduceSum", "ReduceLogSum")


def as_tensorrt_8_reads(source):
    def change(nodes):
        for node in nodes:
            attributes = {attribute.name: attribute for attribute in node.attribute}
            if node.op_type == "Shape":
                del node.attribute[:]
            if node.op_type.startswith("Reduce") and node.op_type not in READ_AXES:
                del node.input[1:]
            if node.op_type == "Trilu" and "upper" not in attributes:
                node.attribute.append(onnx.helper.make_attribute("upper", 0))
            if node.op_type == "GridSample" and "mode" in attributes and attributes["mode"].s[:2] != b"bi":
                attributes["mode"].s = b"nearest"
            for attribute in attributes.values():
                change(attribute.g.node)

    model = deepcopy(source)
    for holder in (model.graph, *model.functions):
        change(holder.node)
    return model


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-4, strict=True)


@pytest.mark.parametrize("opset", [12, 15, 18, 22])
@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("portable", {}),
        ("portable", {"nms": "soft-linear", "min_area": 900}),
        ("tensorrt", {"nms": "diou", "small_box": 30, "small_box_iou": 0.1, "multi_label": True}),
        ("tensorrt", {"merge_iou": 0.2, "iou": 0.7}),
        ("plugin", {"nms": "soft-gaussian"}),
        ("efficientnms", {"merge_iou": 0.2, "min_area": 900}),
    ],
    ids=str,
)
def test_every_target_gives_the_reference_as_tensorrt_8_reads_it(target, options, opset):
    head, spec, rng = head_of(), Suppression(**options), np.random.default_rng(0)
    boxes = np.concatenate([rng.uniform(100, 160, (2, 60, 2)), rng.uniform(15, 60, (2, 60, 2))], 2)
    raw = lay_out(head, boxes, rng.random((2, 60, 3)))
    model = as_tensorrt_8_reads(postprocessing_alone(HeadFacts(head), target, spec, opset).model)
    outputs = run_unoptimised(emulated(model) if target == "efficientnms" else model, {"head": raw})
    for image, expected in enumerate(by_reference(raw, head, spec)):
        count = outputs["num_dets"][image, 0]
        assert count == len(expected) > 0
        np.testing.assert_allclose(outputs["det_boxes"][image, :count], expected.boxes_xyxy, atol=1e-4)
        np.testing.assert_allclose(outputs["det_scores"][image, :count], expected.scores, atol=1e-5)


@pytest.mark.parametrize("name", ["v5, RKNN", "v8 OBB, Hailo"])
def test_decoding_and_embedded_preprocessing_are_read_too(name, tmp_path):
    layout, free = LAYOUTS[name], {"images": {0: "n", 2: "h", 3: "w"}}
    source = to_onnx(Speaking(layout.outputs), tmp_path / "m.onnx", opset=18, dynamic_axes=free)
    head = {"head": layout.head, "anchors": layout.anchors, "preprocess": "yolo", "input_shape": [256]}
    done = deploytool.export(
        source, tmp_path / "out.onnx", target="portable", embed_preprocess="bgr", conf=0.001, **head
    )
    feed = {"images": np.random.default_rng(0).integers(0, 256, (2, 256, 256, 3), np.uint8)}
    model = onnx.load(done.path)
    expected = run_unoptimised(model, feed)
    assert expected["num_dets"].all()
    assert_same(run_unoptimised(as_tensorrt_8_reads(model), feed), expected)


def network(text, opset=20, functions=""):
    return onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": {opset}, "local": 1]>
        g (float[n,4,6,2] x) => (float[a,b,c,d] y) <int64[1] one = {{1}}, int64[2] both = {{2, -1}}>
        {{ {text} }} {functions}"""
    )


FEED = {"x": np.random.default_rng(0).uniform(-1, 1, (3, 4, 6, 2)).astype(np.float32)}
MEAN = "y = ReduceMean <noop_with_empty_axes = 0> (x, both)"
SIZES = "s = Shape <start = -3, end = -1> (x)  t = Cast <to = 1> (s)  u = ReduceProd(t)  y = Mul(x, u)"
GRID = 'y = GridSample <mode = "{}"> (x, x)'
NEEDS_OPSET_20 = "z = Gelu(x)  y = ReduceMax(z, one)"
MISREAD = {
    **{
        kind: network(f"y = Reduce{kind}(x, one)") for kind in ("Max", "Min", "Prod", "L1", "L2", "LogSumExp")
    },
    "mean": network(MEAN, opset=18),
    "shape": network(SIZES, opset=15),
    "triangle": network("y = Trilu(x)", opset=14),
    "linear": network(GRID.format("linear")),
    "cubic": network(GRID.format("cubic")),
    "among newer operators": network(
        """a, b = Split <axis = 1, num_outputs = 2> (x)  c = Cast <to = 1, saturate = 1> (b)
        k = Constant <value_floats = [1.0, 1.0, 2.0, 2.0]> ()  d = Resize <antialias = 0> (c, , k)
        y = ReduceMax(d, one)"""
    ),
    "in a body": network(
        f"""go = Constant <value = bool {{1}}> ()  y = If (go) <
        then_branch = a () => (float[a,b,c,d] z) {{ {SIZES.replace("y =", "v =")}  z = ReduceMin(v, one) }},
        else_branch = b () => (float[a,b,c,d] z) {{ z = Identity(x) }}>"""
    ),
    "in a function": network(
        "y = local.Best(x, one)",
        functions='<domain: "local", opset_import: ["": 20]> Best (p, q) => (r) { r = ReduceMax(p, q) }',
    ),
}


@pytest.mark.parametrize("source", MISREAD.values(), ids=MISREAD)
def test_a_network_is_rewritten_in_valid_forms_that_are_read(source):
    expected, mended = run_unoptimised(source, FEED), for_tensorrt(source)
    assert not np.array_equal(run_unoptimised(as_tensorrt_8_reads(source), FEED)["y"], expected["y"])
    onnx.checker.check_model(mended, full_check=True)
    assert_same(run_unoptimised(as_tensorrt_8_reads(mended), FEED), expected)


@pytest.mark.parametrize(
    "text",
    [
        NEEDS_OPSET_20,
        "a, b, c = Split <axis = 1, num_outputs = 3> (x)  y = ReduceMax(a, one)",
        'k = Constant <value_ints = [0, 0, 1, 1, 0, 0, 1, 1]> ()  z = Pad <mode = "wrap"> (x, k)'
        "  y = ReduceMax(z, one)",
        "k = Constant <value_floats = [0.5]> ()  z = Resize <axes = [2]> (x, , k)  y = ReduceMax(z, one)",
        "k = Add(one, one)  y = ReduceMax(x, k)",
    ],
)
def test_a_network_that_needs_its_opset_keeps_it(text):
    assert opset_of(for_tensorrt(network(text))) == 20


def mended_for(version, model, folder):
    library = SimpleNamespace(backend="tensorrt", version=version)
    library.older_than = lambda *release: Library.older_than(library, *release)
    onnx.save(model, folder / "m.onnx")
    mend(folder / "m.onnx", library)
    return onnx.load(folder / "m.onnx")


def test_the_builder_mends_what_its_own_version_misreads_or_refuses(tmp_path):
    old = mended_for("8.6.2", MISREAD["mean"], tmp_path)
    assert_same(run_unoptimised(as_tensorrt_8_reads(old), FEED), run_unoptimised(MISREAD["mean"], FEED))
    assert mended_for("10.3.0", network(NEEDS_OPSET_20), tmp_path) == network(NEEDS_OPSET_20)
    with pytest.raises(deploytool.InputError, match=r"(?s)wrong engine.*axes input of ReduceMax.*opset 17"):
        mended_for("9.3.0", network(NEEDS_OPSET_20), tmp_path)


def with_misread_nodes(model):
    """Nodes as PyTorch's newer exporter writes them, which leave the head as it is if they are read."""
    tail = onnx.parser.parse_graph(
        f"""g () => () <int64[1] last = {{3}}> {{ deep = Unsqueeze(head, last)  flat = ReduceMean
        <keepdims = 0> (deep, last)  size = Shape <end = 3> (deep)
        {model.graph.output[0].name} = Reshape(flat, size) }}"""
    )
    model.graph.node[-1].output[0] = "head"
    model.graph.node.extend(tail.node)
    model.graph.initializer.extend(tail.initializer)


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("newer")
    done = deploytool.export(FACTORY, folder / "m.onnx", weights=WEIGHTS, input_shape=[256], opset=18)
    return edited(
        deploytool.export(done.path, folder / "raw.onnx", strip=True).path, done.path, with_misread_nodes
    )


def codes(path):
    return [finding.code for finding in deploytool.inspect(path).findings]


def test_a_users_network_is_reported_and_exported_readable(newer, tmp_path):
    assert codes(newer) == ["nms-missing", "tensorrt-misreads", "tensorrt-misreads"]
    done = deploytool.export(newer, tmp_path / "out.onnx", target="portable", conf=0.001)
    assert (done.opset, done.warnings, codes(done.path)) == (17, (), [])
    feed, model = (
        {"images": np.random.default_rng(0).random((1, 3, 256, 256), np.float32)},
        onnx.load(done.path),
    )
    assert_same(run_unoptimised(as_tensorrt_8_reads(model), feed), run_unoptimised(model, feed))
    assert deploytool.export(done.path, tmp_path / "again.onnx", replace=True).contract.target == "portable"

    default = deploytool.export(newer, tmp_path / "default.onnx")
    assert (default.opset, codes(default.path)) == (18, [])


def test_export_warns_of_what_it_cannot_rewrite(newer, tmp_path):
    def with_computed_axes(model):
        model.graph.node.insert(0, onnx.helper.make_node("Abs", ["last"], ["computed"]))
        next(node for node in model.graph.node if node.output[0] == "flat").input[1] = "computed"

    source = edited(newer, tmp_path / "m.onnx", with_computed_axes)
    done = deploytool.export(source, tmp_path / "out.onnx", target="tensorrt")
    assert (done.opset, codes(done.path)) == (18, ["tensorrt-misreads"])
    assert "ignore the axes input of ReduceMean" in done.warnings[0]


def as_an_earlier_release_wrote(model):
    """One node for `Shape` and `Gather`, in the function that suppresses."""
    (function,) = model.functions
    shape = next(node for node in function.node if node.op_type == "Shape")
    gather = next(node for node in function.node if shape.output[0] in node.input)
    shape.output[:] = gather.output
    shape.attribute.extend(onnx.helper.make_attribute(*pair) for pair in (("start", 1), ("end", 2)))
    function.node.remove(gather)


def test_an_earlier_export_is_reported_and_mended(raw, tmp_path):
    path = deploytool.export(raw, tmp_path / "out.onnx", target="portable", conf=0.001).path
    old = onnx.load(edited(path, path, as_an_earlier_release_wrote))
    assert codes(path) == ["tensorrt-misreads"]
    feed = {"images": np.random.default_rng(0).random((1, 3, 256, 256), np.float32)}
    expected = run_unoptimised(old, feed)
    assert not np.array_equal(
        run_unoptimised(as_tensorrt_8_reads(old), feed)["det_boxes"], expected["det_boxes"]
    )
    mended = mended_for("8.6.2", onnx.inliner.inline_local_functions(old), tmp_path)
    assert_same(run_unoptimised(as_tensorrt_8_reads(mended), feed), expected)


def test_an_engine_that_an_earlier_release_built_on_tensorrt_8_is_reported(exported, tmp_path, monkeypatch):
    build = importlib.import_module("deploytool.release.build")
    monkeypatch.setattr(build, "require_builder", lambda *_: ())
    monkeypatch.setattr(build, "compile_engine", lambda *_: Compiled(b"plan", "8.6.2", ("8.7",), None, ()))
    for target, expected in (("portable", ["tensorrt-misreads"]), ("tensorrt", [])):
        done = deploytool.build(exported, tmp_path / "m.engine", target=target)
        assert codes(done.path) == []
        del done.engine.metadata["deploytool.misreads_mended"]
        done.contract_path.write_text(done.engine.model_dump_json())
        assert codes(done.path) == expected


GRID_MODE = """
import sys, tensorrt_rtx as trt
logger = trt.Logger(trt.Logger.ERROR)
builder = trt.Builder(logger)
network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
parser = trt.OnnxParser(network, logger)
assert parser.parse_from_file(sys.argv[1])
(layer,) = (layer for layer in network if layer.type == trt.LayerType.GRID_SAMPLE)
layer.__class__ = trt.IGridSampleLayer
print(layer.interpolation_mode.name)
"""


@needs_rtx
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_nvidias_own_parser_reads_a_mended_grid_sample(mode, tmp_path):
    mended_for("11.1.0", MISREAD[mode], tmp_path)
    read = subprocess.check_output([sys.executable, "-c", GRID_MODE, tmp_path / "m.onnx"], text=True)
    assert read.strip() == mode.upper()
