"""Memory and work on large heads and images. These tests count bytes, images and boxes, and time nothing."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import onnx
import onnxruntime
import pytest

import deploytool
from deploytool.boxes.decode import decode_batch
from deploytool.boxes.outputs import read_final
from deploytool.boxes.suppress import postprocess
from deploytool.compare.heads import HeadTable, Level, compare_heads
from deploytool.graph.image_by_image import image_by_image
from deploytool.graph.select import HeadFacts
from deploytool.graph.splice import postprocessing_alone
from deploytool.heads.families import YOLOV5, YOLOV8
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.suppression import Suppression
from deploytool.spec.tolerances import TOLERANCES
from tests.builders import FACTORY, WEIGHTS, edited
from tests.tails import V8, graph_of, per_class, with_tail

CLASSES, ANCHORS, STRIDES = 1200, 8400, (8, 16, 32)
HEAD_BYTES = 4 * (4 + CLASSES) * ANCHORS


def wide_model(path, batch):
    """A YOLOv8-style head that is just large. Its first class follows the brightness of each cell."""
    levels = " ".join(
        f"""cells{s} = AveragePool <kernel_shape = [{s}, {s}], strides = [{s}, {s}]> (images)
        map{s} = Conv(cells{s}, weights, bias)  list{s} = Reshape(map{s}, listed)"""
        for s in STRIDES
    )
    text = f"""{levels} all_levels = Concat <axis = 2> (list8, list16, list32)  values = Sigmoid(all_levels)
        offsets = Slice(values, i0, i4, i1)  boxes = Add(offsets, grid)  scores = Slice(values, i4, all, i1)
        output = Concat <axis = 1> (boxes, scores)"""
    centres = np.hstack([(np.mgrid[: 640 // s, : 640 // s][::-1].reshape(2, -1) + 0.5) * s for s in STRIDES])
    weights = np.random.default_rng(0).normal(0, 0.1, (4 + CLASSES, 3, 1, 1)).astype(np.float32)
    weights[4] = 4
    model = graph_of(
        f"float[{batch},3,640,640] images",
        f"float[{batch},{4 + CLASSES},{ANCHORS}] output",
        text,
        weights=weights,
        bias=np.full(4 + CLASSES, -9, np.float32),
        listed=np.array([0, 4 + CLASSES, -1]),
        grid=np.vstack([centres, np.full_like(centres, 30)])[None].astype(np.float32),
    )
    onnx.save(model, path)
    return path


@contextmanager
def numpy_stays_under(most_bytes):
    """The outputs of ONNX Runtime are not counted, but each copy of them is."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()


@pytest.fixture
def runs(monkeypatch):
    """Each run of ONNX Runtime: whether it had an arena, its inputs and its outputs, by their shapes."""
    seen, run = [], onnxruntime.InferenceSession.run

    def spy(session, names, feed):
        outputs = run(session, names, feed)
        arena = session.get_session_options().enable_cpu_mem_arena
        seen.append((arena, [value.shape for value in feed.values()], [value.shape for value in outputs]))
        return outputs

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", spy)
    return seen


def test_export_makes_a_large_head_sparse_with_few_copies_of_it(tmp_path):
    source = wide_model(tmp_path / "wide.onnx", 1)
    with numpy_stays_under(3 * HEAD_BYTES):
        assert deploytool.export(source, tmp_path / "out.onnx").optimized


def test_strip_takes_the_large_tensors_one_at_a_time(tmp_path, runs):
    deploytool.export(wide_model(tmp_path / "wide.onnx", 1), tmp_path / "out.onnx", optimize=False)
    runs.clear()
    stripped = deploytool.export(tmp_path / "out.onnx", tmp_path / "raw.onnx", strip=True)
    assert stripped.reading.head.classes == CLASSES
    assert max(sum(map(np.prod, outputs)) for _, _, outputs in runs) < 4 * CLASSES * ANCHORS


def test_a_large_run_has_no_arena_and_an_ordinary_one_keeps_it(tmp_path, raw, runs):
    wide = OnnxModel.load(wide_model(tmp_path / "wide.onnx", "B"))
    wide.run(np.zeros((2, 3, 640, 640), np.float32))
    OnnxModel.load(raw).run(np.zeros((32, 3, 256, 256), np.float32))
    assert [arena for arena, _, _ in runs] == [False, True]


@pytest.fixture
def every_model_is_large(monkeypatch):
    monkeypatch.setattr("deploytool.heads.detector.LARGE_VALUES", 1)


def wrapping_at_four(model):
    (node,) = (node for node in model.graph.node if "det_boxes" in node.output)
    node.output[0] = "unwrapped"
    text = """shape = Shape(unwrapped)  count = Gather(shape, s0)  places = Range(s0, count, s1)
        wrapped = Mod(places, i4)  det_boxes = Gather(unwrapped, wrapped)"""
    tail = graph_of("", "", text).graph
    model.graph.node.extend(tail.node)
    model.graph.initializer.extend(tail.initializer)


def test_large_images_are_still_probed_in_a_full_batch(
    raw, exported, scenes, tmp_path, runs, every_model_is_large
):
    wrapping = edited(exported, tmp_path / "wrapping.onnx", wrapping_at_four)
    sound, faulty = deploytool.verify(raw, [exported, wrapping], scenes).comparisons
    assert sound.passed
    assert [finding.code for finding in faulty.findings] == ["batch-dependent"]
    assert {inputs[0][0] for _, inputs, _ in runs} == {1, 2, 5}  # only the probe has batches
    assert not any(arena for arena, inputs, _ in runs if inputs[0][0] == 5)


def test_a_full_batch_of_large_images_is_smaller_if_the_size_is_free(
    raw, scenes, tmp_path, runs, every_model_is_large
):
    free = tmp_path / "free.onnx"
    deploytool.export(FACTORY, free, weights=WEIGHTS, input_shape=[256], dynamic="all", conf=0.01)
    runs.clear()
    (faulty,) = deploytool.verify(
        raw, edited(free, tmp_path / "m.onnx", wrapping_at_four), scenes
    ).comparisons
    assert [finding.code for finding in faulty.findings] == ["batch-dependent"]
    assert [inputs[0] for _, inputs, _ in runs if inputs[0][0] == 5] == [(5, 3, 128, 128)]


def scanned_operators(model):
    scans = [node for node in model.graph.node if node.op_type == "Scan"]
    return [node.op_type for scan in scans for node in scan.attribute[0].g.node]


def test_image_by_image_gives_the_same_head(raw):
    model, images = OnnxModel.load(raw), np.random.default_rng(0).random((3, 3, 256, 256), np.float32)
    scanning = model.image_by_image(images.shape)
    assert scanned_operators(scanning.proto).count("Conv") > 3
    np.testing.assert_allclose(
        *(next(iter(each.run(images).values())) for each in (scanning, model)), 1e-4, 1e-5
    )


@pytest.mark.parametrize(
    ("text", "apart"),
    [
        ("y = Slice(x, i0, i1, i1)", True),
        ("y = Concat <axis = -3> (x, x)", True),
        ("y = Transpose <perm = [0, 2, 3, 1]> (x)", True),
        ("y = Resize(x, , scales)", True),
        ("y = Slice(x, i0, i1, i0)", False),
        ("y = Slice(x, i0, i1)", False),
        ("y = Split <axis = -4> (x, i1)", False),
        ("y = Concat <axis = 1> (x, plane)", False),
        ("y = Transpose <perm = [1, 0, 2, 3]> (x)", False),
        ("y = Resize(x, , , sizes)", False),
        ("y = ReduceMean <axes = [0]> (x)", False),
        ("y = Conv(x, x)", False),
    ],
)
def test_only_what_cannot_mix_or_lose_images_runs_image_by_image(text, apart):
    model = graph_of(
        "float[B,1,4,4] images",
        "float[A,C,H,W] output",
        f"x = Relu(images)  {text}  output = Neg(y)",
        scales=np.array([1, 1, 2, 2], np.float32),
        sizes=np.array([1, 1, 8, 8]),
        plane=np.zeros((1, 1, 4, 4), np.float32),
    )
    assert len(scanned_operators(image_by_image(model, "images", (5, 1, 4, 4)))) == 1 + apart


def test_heads_are_compared_without_keeping_copies():
    head = YOLOV5.with_classes(400)
    tables = np.random.default_rng(0).random((4, 20_000, head.channels), np.float32)
    tables[1::2] = tables[::2]
    tables[1::2, :, 12] /= 2
    pairs = [tuple(HeadTable(table, head, None) for table in pair) for pair in (tables[:2], tables[2:])]
    with numpy_stays_under(2 * tables[0].nbytes):
        assert compare_heads(pairs, [Level("", slice(0, 20_000))], TOLERANCES["fp32"]).classes == (7,)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("background", [None, 3])
def test_the_background_of_many_classes_is_not_gathered(multi_label, background):
    head, spec = (
        YOLOV8.with_classes(CLASSES).changed(background=background),
        Suppression(multi_label=multi_label),
    )
    table = np.full((1, head.channels, 100), 0.01, np.float32)
    table[0, :2], table[0, 2:4] = 20 * np.arange(100), 10
    table[0, 4 + 3] = 0.9 if background else 0.01
    table[0, [10, 500, -1], [5, 6, 7]] = 0.8, 0.7, 0.6
    table[0, [4, -1], [5, 6]] = np.nan
    model = postprocessing_alone(HeadFacts(head, 100), "onnxruntime", spec, 17).model
    gathered = next(node.output[0] for node in model.graph.node if node.op_type == "GatherElements")
    model.graph.output.append(onnx.helper.make_tensor_value_info(gathered, onnx.TensorProto.FLOAT, None))
    outputs = dict(OnnxModel("alone", model).run(table))
    assert outputs.pop(gathered).shape == (1, head.channels, 3)
    expected = postprocess(decode_batch(table, head)[0], spec)
    assert len(expected) == (3 if multi_label else 1)
    assert read_final(outputs, 1, {}, form="flat")[0].detections.same_as(expected)


@pytest.mark.parametrize("iou", [0.6, 1.0])
def test_an_old_nms_with_no_score_threshold_is_given_little_to_keep(raw, tmp_path, runs, iou):
    tail = with_tail("int64[M,3] kept", f"{V8} {per_class(limits=', all, iou')}", iou=iou)
    done = deploytool.export(edited(raw, tmp_path / "m.onnx", tail), tmp_path / "out.onnx", replace=True)
    assert done.replaced.explained_boxes
    kept = [outputs[0][0] for _, _, outputs in runs if outputs[0][1:] == (3,)]
    assert 0 < max(kept) <= done.contract.head.classes * (200 if iou == 1 else 10)
