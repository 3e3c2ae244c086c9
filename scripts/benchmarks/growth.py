"""Whole commands on a head of many classes, on large images, and on an NMS with no score threshold."""

import tempfile
from pathlib import Path

import click
import numpy as np
import onnx
from onnx.helper import make_node, make_tensor_value_info
from onnx.numpy_helper import from_array, to_array

import deploytool
from benchmarks.memory import cost_of
from deploytool.reports.text import show, table

MANY_CLASSES, STRIDES = 10_000, (8, 16, 32)
SIDE, GROWTH = 640, 4
PHOTOS = 8


def many_classes(path: Path) -> Path:
    """Writes a YOLOv8-style head, [1,10004,8400], after as little of a network as will do."""
    levels = " ".join(
        f"""cells{s} = AveragePool <kernel_shape = [{s}, {s}], strides = [{s}, {s}]> (images)
        map{s} = Conv(cells{s}, weights, bias)  list{s} = Reshape(map{s}, listed)"""
        for s in STRIDES
    )
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[1,3,{SIDE},{SIDE}] images) => (float[1,{4 + MANY_CLASSES},N] output) {{
            {levels}  logits = Concat <axis = 2> (list8, list16, list32)
            scores = Sigmoid(logits)  output = Concat <axis = 1> (boxes, scores) }}""")
    centres = np.hstack(
        [(np.mgrid[: SIDE // s, : SIDE // s][::-1].reshape(2, -1) + 0.5) * s for s in STRIDES]
    )
    constants = {
        "weights": np.random.default_rng(0).normal(0, 0.3, (MANY_CLASSES, 3, 1, 1)).astype(np.float32),
        "bias": np.full(MANY_CLASSES, -8, np.float32),
        "listed": np.array([1, MANY_CLASSES, -1]),
        "boxes": np.vstack([centres, np.full_like(centres, 30)])[None].astype(np.float32),
    }
    model.graph.initializer.extend(from_array(values, name) for name, values in constants.items())
    onnx.save(model, path)
    return path


def for_large_images(yolov5: Path, path: Path, batch: int | str) -> Path:
    """Writes the model with its grids and reshapes grown from 640 px to 2560."""
    model = onnx.load(yolov5)
    constants = (node.attribute[0].t for node in model.graph.node if node.op_type == "Constant")
    for tensor in (*model.graph.initializer, *constants):
        values = to_array(tensor)
        if values.dtype == np.int64 and values.size == 5:  # [B,anchors,channels,H,W]
            values = values * [1, 1, 1, GROWTH, GROWTH]
        elif values.dtype == np.int64 and values.size == 3 and values[0] == -1:  # [B,N,channels]
            values = values * [1, GROWTH**2, 1]
        elif values.ndim == 3 and values.shape[2] == 2:  # the cells, [H,W,2]
            side = len(values) * GROWTH
            values = np.mgrid[:side, :side][::-1].transpose(1, 2, 0).astype(np.float32) + values[0, 0]
        tensor.CopyFrom(from_array(values, tensor.name))
    image, head = model.graph.input[0], model.graph.output[0]
    image.CopyFrom(_floats(image.name, [batch, 3, SIDE * GROWTH, SIDE * GROWTH]))
    head.CopyFrom(_floats(head.name, [batch, "anchors", "channels"]))
    onnx.save(model, path)
    return path


def with_unthresholded_nms(yolov5: Path, path: Path) -> Path:
    """Writes the model with a `NonMaxSuppression` for each class that has no score threshold and no cap."""
    model = onnx.load(yolov5)
    graph = model.graph
    constants = {
        "widths": np.array([4, 1, 80]),
        "most": np.array([2**31]),
        "iou": np.array([0.45], np.float32),
    }
    graph.initializer.extend(from_array(values, name) for name, values in constants.items())
    graph.node.extend(
        [
            make_node("Split", [graph.output[0].name, "widths"], ["boxes", "objectness", "classes"], axis=2),
            make_node("Mul", ["classes", "objectness"], ["scores"]),
            make_node("Transpose", ["scores"], ["by_class"], perm=[0, 2, 1]),
            make_node(
                "NonMaxSuppression", ["boxes", "by_class", "most", "iou"], ["kept"], center_point_box=1
            ),
        ]
    )
    graph.output[0].CopyFrom(make_tensor_value_info("kept", onnx.TensorProto.INT64, ["boxes", 3]))
    onnx.save(model, path)
    return path


def _floats(name: str, shape: list[int | str]) -> onnx.ValueInfoProto:
    return make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


@click.command()
@click.argument("model", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("images", type=click.Path(exists=True, resolve_path=True, path_type=Path))
def main(model: Path, images: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        output, photos = folder / "out.onnx", folder / "photos.txt"
        photos.write_text("\n".join(map(str, sorted(images.glob("*.jpg"))[:PHOTOS])))
        wide, tailed = many_classes(folder / "wide.onnx"), with_unthresholded_nms(model, folder / "nms.onnx")
        costs = {
            "export of 10,000 classes": cost_of("export", wide, output),
            "export --replace, no score threshold": cost_of("export", tailed, output, replace=True),
        }
        for batch in (1, "free"):
            large = for_large_images(model, folder / "large.onnx", batch)
            deploytool.export(large, output)
            costs[f"verify at 2560 px, batch {batch}"] = cost_of(
                "verify", large, output, photos, shows="passed"
            )
    rows = [[work, f"{peak:.0f}", f"{seconds:.1f}"] for work, (peak, seconds) in costs.items()]
    show([table(["command", "peak MB", "CPU seconds"], rows)])


if __name__ == "__main__":
    main()
