"""`export`: convert, splice, check, write."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import get_args

from typing_extensions import Unpack

from deploytool.boxes.decode import channels_first
from deploytool.data.names import names_files
from deploytool.errors import InputError
from deploytool.files import PathLike, refuse_to_overwrite, sha256, write_atomically
from deploytool.graph.audit import precision_of
from deploytool.graph.flow import Flow
from deploytool.graph.half import in_precision
from deploytool.graph.load import describe, inputs_of
from deploytool.graph.opset import opset_of
from deploytool.graph.select import HeadFacts
from deploytool.graph.splice import embed_contract, postprocessing_alone, splice
from deploytool.heads.evidence import are_probabilities
from deploytool.heads.families import family_named
from deploytool.heads.probe import InputShape, choose_shape
from deploytool.heads.recognise import Reading
from deploytool.heads.settings import Settings, settle
from deploytool.heads.survey import NmsState, Survey, nms_in_graph, survey
from deploytool.release.check import CROWD, check_postprocessing, check_whole_model
from deploytool.release.conversion import Dynamic, as_onnx, other_shapes, runs_on
from deploytool.runtimes.engines.plan import is_engine
from deploytool.runtimes.model import Model
from deploytool.runtimes.sources import factory_in, open_models, refuse_prefix
from deploytool.spec.contract import METADATA_KEY, Contract
from deploytool.spec.head import BOX_CHANNELS
from deploytool.spec.options import Options, parse_options, require_choice
from deploytool.spec.targets import Target, require_expressible
from deploytool.spec.tensors import Precision, TensorInfo

LARGEST_MODEL_BYTES = 2_000_000_000  # one ONNX file cannot hold much more
NO_WEIGHTS = "no --weights were given, so the model is untrained unless the factory loads its own"


@dataclass(frozen=True)
class Export:
    source: str
    path: Path
    opset: int
    precision: Precision
    input: TensorInfo
    outputs: tuple[TensorInfo, ...]
    dropped_outputs: tuple[str, ...]
    reading: Reading
    settings: Settings
    size_origin: str
    contract: Contract
    checked_shapes: tuple[tuple[int, ...], ...]
    checked_boxes: int
    warnings: tuple[str, ...]


def export(
    model: PathLike,
    output: PathLike,
    *,
    target: Target = "onnxruntime",
    precision: Precision | None = None,
    dynamic: Dynamic | None = None,
    opset: int | None = None,
    **options: Unpack[Options],
) -> Export:
    """Writes `model` with post-processing spliced in, after running the result against the reference."""
    request, path = parse_options(options), Path(output)
    require_choice("target", target, get_args(Target))
    require_choice("precision", precision, get_args(Precision))
    require_choice("dynamic", dynamic, get_args(Dynamic))
    refuse_prefix(model, "export")
    if is_engine(Path(model)):
        raise InputError(
            f"'{model}' is an engine, which holds no graph", hint="the model that it was built from"
        )
    (source,) = open_models([model], request)
    refuse_to_overwrite([path], [*source.files, *names_files(request.names)])
    _refuse_large(source)
    _refuse_second_nms(source, nms_in_graph(source))

    shape = choose_shape(source, request.input_shape)
    _refuse_other_batch(source, shape)
    converted = as_onnx(source, shape.dims, dynamic, opset)
    surveyed = survey(converted, shape, family_named(request.head))
    reading = _reading(surveyed)
    settings = settle(request, converted, reading.head)
    settings.suppression.require_sense()
    require_expressible(target, settings.suppression)
    contract = Contract(
        target=target,
        head=reading.head,
        preprocess=settings.preprocess,
        input_size=shape.size,
        suppression=settings.suppression,
        names=settings.names,
        source_sha256=sha256(source.files),
    )
    facts = _facts(surveyed, reading)
    network = in_precision(converted.proto, precision, source.label)
    splice_with = partial(splice, network, reading.output, facts, target)
    spliced = splice_with(settings.suppression)
    embed_contract(spliced.model, contract)

    original = converted if source.flow else source
    # A source that declares a free size and then fails on it is not ours to refuse.
    shapes = [
        shape.dims,
        *(dims for dims in other_shapes(converted, shape) if dynamic or runs_on(original, dims)),
    ]
    alone = postprocessing_alone(replace(facts, anchors=CROWD), target, spliced.spec, opset_of(spliced.model))
    boxes = check_whole_model(original, spliced, splice_with, shapes) + check_postprocessing(alone)
    write_atomically(path, spliced.model.SerializeToString(deterministic=True))
    return Export(
        source=source.label,
        path=path,
        opset=opset_of(spliced.model),
        precision=precision_of(Flow(network)),
        input=inputs_of(spliced.model)[0],
        outputs=describe(spliced.model.graph.output),
        dropped_outputs=tuple(name for name in surveyed.probed if name != reading.output),
        reading=reading,
        settings=settings,
        size_origin=shape.origin,
        contract=contract,
        checked_shapes=tuple(shapes),
        checked_boxes=boxes,
        warnings=(NO_WEIGHTS,) if factory_in(source.label) and not request.weights else (),
    )


def _reading(surveyed: Survey) -> Reading:
    model = surveyed.model
    _refuse_second_nms(model, surveyed.nms)
    if surveyed.reading is None:
        made_by = "deploytool" if METADATA_KEY in model.metadata else "its exporter"
        raise surveyed.refusal or InputError(
            f"'{model.label}' has no raw head left: {made_by} has already turned it into ranked boxes",
            hint="export from the model that it was made from",
        )
    return surveyed.reading


def _facts(surveyed: Survey, reading: Reading) -> HeadFacts:
    channels = channels_first(surveyed.probed[reading.output], reading.head)
    fixed = all(isinstance(size, int) for size in surveyed.model.input.shape[1:] or ["unknown"])
    return HeadFacts(
        reading.head, channels.shape[2] if fixed else None, are_probabilities(channels[:, BOX_CHANNELS:])
    )


def _refuse_second_nms(model: Model, nms: NmsState) -> None:
    if nms.status == "present":
        raise InputError(
            f"'{model.label}' already has NMS, and a second one would drop real boxes",
            *nms.evidence,
            hint="verify it as it is, or export from the model without NMS",
        )


def _refuse_other_batch(source: Model, shape: InputShape) -> None:
    if shape.given_batch not in (None, shape.dims[0]):
        raise InputError(
            f"--input-shape asks for a batch of {shape.given_batch}, but '{source.label}' has {source.input}",
            hint="export from TorchScript, a factory or ultralytics:FILE.pt",
        )


def _refuse_large(source: Model) -> None:
    size = sum(file.stat().st_size for file in source.files)
    if size > LARGEST_MODEL_BYTES:
        raise InputError(
            f"'{source.label}' is {size / 1e9:.1f} GB, and export writes one file of up to 2 GB",
            hint="the model in half precision",
        )
