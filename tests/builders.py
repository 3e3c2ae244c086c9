"""Models for tests, made with PyTorch and ONNX directly and not through deploytool."""

import contextlib
import io
import json
import warnings
from pathlib import Path

import onnx
import torch

from models.detector import Detector

ROOT = Path(__file__).parents[1]
FACTORY = f"{ROOT / 'models' / 'detector.py'}:Detector"
WEIGHTS = ROOT / "models" / "weights.pt"
CONFIG = ROOT / "models" / "detector.toml"
EXAMPLE = torch.zeros(1, 3, 256, 256)


def trained():
    model = Detector()
    model.load_state_dict(torch.load(WEIGHTS))
    return model.eval().requires_grad_(False)


class Then(torch.nn.Module):
    """The trained detector, followed by a function of its [B,7,N] output."""

    def __init__(self, function):
        super().__init__()
        self.detector, self.function = trained(), function

    def forward(self, images):
        return self.function(self.detector(images))


def as_yolov5(head):
    """The same boxes and scores, as [B,N,5+C] with an objectness."""
    objectness = head[:, 4:].sum(1, keepdim=True).clamp(1e-12, 1)
    return torch.cat([head[:, :4], objectness, (head[:, 4:] / objectness).clamp(0, 1)], 1).transpose(1, 2)


def to_onnx(module, path, example=EXAMPLE, opset=17, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            (example,),
            path,
            dynamo=False,
            opset_version=opset,
            input_names=["images"],
            **options,
        )
    return path


def to_torchscript(module, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.save(torch.jit.trace(module.eval(), EXAMPLE), path, **options)
    return path


def edited(source, path, *edits):
    model = onnx.load(source)
    for edit in edits:
        edit(model)
    onnx.save(model, path)
    return path


def metadata_of(model):
    return {entry.key: entry.value for entry in model.metadata_props}


def with_metadata(**entries):
    return lambda model: onnx.helper.set_model_props(model, metadata_of(model) | entries)


def without_metadata(model):
    del model.metadata_props[:]


def contract_of(path):
    return json.loads(metadata_of(onnx.load(path))["deploytool.contract"])


def with_contract(contract):
    return with_metadata(**{"deploytool.contract": json.dumps(contract)})


def anonymous(model):
    """No metadata, and no name that says anything."""
    without_metadata(model)
    names = {"": ""}

    def rename(graph):
        for part in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            part.name = names.setdefault(part.name, f"t{len(names)}")
        for node in graph.node:
            node.name = ""
            for tensors in (node.input, node.output):
                tensors[:] = [names.setdefault(name, f"t{len(names)}") for name in tensors]
            for attribute in (each for each in node.attribute if each.HasField("g")):
                rename(attribute.g)

    rename(model.graph)


def parsed(path, text, functions=""):
    header = '<ir_version: 8, opset_import: ["": 17, "local": 1]>'
    onnx.save(onnx.parser.parse_model(f"{header}\n{text}\n{functions}"), path)
    return path


def average_precision(labels, results, max_dets=None):
    """AP, AP50 and AP75 by pycocotools, with its default maxDets or the given one."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(labels)
        evaluation = COCOeval(truth, truth.loadRes(str(results)), "bbox")
        if max_dets:
            evaluation.params.maxDets = [1, 10, max_dets]
            evaluation.params.areaRng = evaluation.params.areaRng[:1]
        evaluation.evaluate()
        evaluation.accumulate()
        if max_dets:
            table = evaluation.eval["precision"][:, :, :, 0, -1]
            return tuple(part[part > -1].mean() for part in (table, table[0], table[5]))
        evaluation.summarize()
    return tuple(evaluation.stats[:3])


def with_batch(size):
    def edit(model):
        del model.graph.value_info[:]
        for value in (*model.graph.input, *model.graph.output):
            setattr(
                value.type.tensor_type.shape.dim[0],
                "dim_value" if isinstance(size, int) else "dim_param",
                size,
            )

    return edit
