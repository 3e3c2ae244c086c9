"""Appending post-processing to a model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from deploytool.boxes.grid import Grid
from deploytool.boxes.table import joined
from deploytool.graph.builder import LOWEST_OPSET, Builder, Value
from deploytool.graph.consumers import in_form
from deploytool.graph.inputs import embed_preprocessing, image_of
from deploytool.graph.load import inputs_of, metadata_of
from deploytool.graph.opset import opset_of, with_opset
from deploytool.graph.select import HeadFacts, decode_among, promising
from deploytool.graph.sparse.rewrite import Moved, Plan, sparse_head
from deploytool.graph.split_convs import split_convolutions
from deploytool.graph.strip import IMAGE_SIZE, MOVED_ASIDE, TABLE
from deploytool.graph.surgery import empty_model, export_like
from deploytool.graph.targets import onnxruntime
from deploytool.spec.contract import METADATA_KEY, Contract
from deploytool.spec.head import Head
from deploytool.spec.metadata import for_packed_outputs
from deploytool.spec.suppression import Suppression
from deploytool.spec.targets import Target, as_run_on, require_expressible, require_fit_for_head, require_room
from deploytool.spec.tensors import OutputForm, channels_come_last


@dataclass(frozen=True)
class Spliced:
    model: onnx.ModelProto
    head: Head
    spec: Suppression
    head_tensor: str  # the float32 table that selection starts from
    moved: Moved | None = None


def under_contract(
    source: onnx.ModelProto, facts: HeadFacts, contract: Contract, plan: Plan | None = None
) -> Spliced:
    """All that the contract describes, and the contract itself."""
    spliced = splice(source, facts, contract.target, contract.suppression, contract.outputs, plan)
    if contract.outputs == "packed":
        metadata = metadata_of(source)
        onnx.helper.set_model_props(
            spliced.model, for_packed_outputs(metadata, contract, inputs_of(source)[0].shape)
        )
    if contract.embedded_input:
        spliced = replace(
            spliced, model=embed_preprocessing(spliced.model, contract.preprocess, contract.embedded_input)
        )
    embed_contract(spliced.model, contract)
    return spliced


def splice(
    source: onnx.ModelProto,
    facts: HeadFacts,
    target: Target,
    spec: Suppression,
    form: OutputForm = "tensors",
    plan: Plan | None = None,
) -> Spliced:
    """Replaces the model's outputs by the detections in them. The source is left as it is.

    With a `plan`, the head is made sparse, or `UnprovenError` says why not.
    """
    head = facts.head
    require_expressible(target, spec)
    spec = as_run_on(target, spec)
    require_fit_for_head(spec, head)
    require_room(target, head, form)
    graph = gs.import_onnx(with_opset(source, max(opset_of(source), LOWEST_OPSET)))
    builder, image = Builder(graph, for_tensorrt=target != "onnxruntime"), image_of(graph)
    outputs = {each.name: Value(builder, each, np.dtype(each.dtype)) for each in graph.outputs}

    if head.needs_size and not facts.size:
        size = (
            Value(builder, image, np.dtype(image.dtype))
            .shape()
            .pick([2, 1] if channels_come_last(image.shape or ()) else [3, 2], axis=0)
        )
        size.tensor.name, facts = IMAGE_SIZE, replace(facts, image=size)
    if plan:
        (channels, index), moved = sparse_head(
            builder, outputs, head, spec, plan, lambda: promising(_table(outputs, facts), head, spec.conf)
        )
        moved = replace(moved, splits=split_convolutions(graph, plan.observed))
        raw, packed = channels, onnxruntime.lower_decoded(decode_among(channels, index, facts), facts, spec)
    else:
        raw, moved = _table(outputs, facts), None
        packed = import_module(f"deploytool.graph.targets.{target}").lower(raw, facts, spec)
    prototypes = outputs[head.prototypes] if head.prototypes else None
    results = in_form(form, packed, prototypes, head, spec, _batch_size(image))

    _free_names(builder, results)
    for name, result in results.items():
        result.tensor.name, result.tensor.dtype = name, result.dtype
    graph.outputs = [result.tensor for result in results.values()]
    return Spliced(export_like(source, graph), head, spec, raw.tensor.name, moved)


def postprocessing_alone(
    facts: HeadFacts, target: Target, spec: Suppression, opset: int, form: OutputForm = "tensors"
) -> Spliced:
    """A model that takes the head's table as its input, `head`."""
    shape: list[int | str] = ["batch", facts.anchors or "anchors"]
    shape.insert(facts.head.channel_axis, facts.head.channels)
    raw = onnx.helper.make_tensor_value_info("head", onnx.TensorProto.FLOAT, shape)
    empty = empty_model([raw], opset)
    return splice(empty, replace(facts, head=facts.head.as_one_table("head")), target, spec, form)


def embed_contract(model: onnx.ModelProto, contract: Contract) -> None:
    metadata = metadata_of(model)
    onnx.helper.set_model_props(model, metadata | {METADATA_KEY: contract.model_dump_json()})


def _table(outputs: Mapping[str, Value], facts: HeadFacts) -> Value:
    raw: Value = joined(outputs, facts.head, next(iter(outputs.values())).builder)
    if facts.image and facts.head.has_grid:
        raw = _on_its_grid(raw, facts)
    if raw not in outputs.values():
        raw.tensor.name = TABLE
    return raw


def _on_its_grid(raw: Value, facts: HeadFacts) -> Value:
    """At a size where the network has other anchors than its strides give, the model then fails."""
    builder = raw.builder
    shape = [builder.constant([0]), Grid(facts.head, facts.image, builder).anchors]
    shape.insert(facts.head.channel_axis, builder.constant([facts.head.channels]))
    return raw.reshape(builder.concat(shape, axis=0))


def _free_names(builder: Builder, wanted: Mapping[str, Value]) -> None:
    for graph in (builder.graph, *builder.graph.subgraphs(recursive=True)):
        for name, tensor in graph.tensors().items():
            if name in wanted:
                tensor.name = MOVED_ASIDE + name


def _batch_size(image: gs.Variable) -> int | str:
    shape = image.shape
    return shape[0] if shape and shape[0] and shape[0] != -1 else "batch"
