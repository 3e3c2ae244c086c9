"""`export`: convert, splice, check, write."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, get_args, overload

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
from deploytool.graph.order import in_order
from deploytool.graph.select import HeadFacts
from deploytool.graph.splice import embed_contract, postprocessing_alone, splice
from deploytool.heads.evidence import are_probabilities
from deploytool.heads.families import family_named
from deploytool.heads.probe import InputShape, choose_shape
from deploytool.heads.recognise import Reading
from deploytool.heads.settings import Settings, settle
from deploytool.heads.survey import NmsState, Survey, nms_in_graph, survey
from deploytool.release.check import CROWD, check_postprocessing, check_whole_model
from deploytool.release.conversion import Dynamic, other_shapes, runs_on, unloaded_onnx
from deploytool.release.recovery import Recovered, Removal, recover_head
from deploytool.release.strip import Stripped, refuse_idle_options, write_raw_head
from deploytool.release.written import Written
from deploytool.runtimes.engines.plan import is_engine
from deploytool.runtimes.model import Model
from deploytool.runtimes.ort import OnnxModel
from deploytool.runtimes.sources import factory_in, open_models, refuse_prefix
from deploytool.spec.contract import METADATA_KEY, Contract
from deploytool.spec.head import BOX_CHANNELS
from deploytool.spec.options import Options, Request, parse_options, require_choice
from deploytool.spec.targets import Target, require_expressible
from deploytool.spec.tensors import Precision

LARGEST_MODEL_BYTES = 2_000_000_000  # one ONNX file cannot hold much more
NO_WEIGHTS = "no --weights were given, so the model is untrained unless the factory loads its own"
NOTHING_TO_REPLACE = "the model had no NMS to replace"


@dataclass(frozen=True)
class Export(Written):
    dropped_outputs: tuple[str, ...]
    reading: Reading
    settings: Settings
    size_origin: str
    contract: Contract
    checked_shapes: tuple[tuple[int, ...], ...]
    checked_boxes: int
    warnings: tuple[str, ...]
    replaced: Removal | None = None


@dataclass(frozen=True)
class _Network:
    """A source as ONNX, with a raw head."""

    source: Model
    converted: OnnxModel
    shape: InputShape
    dynamic: Dynamic | None
    recovered: Recovered | None  # if the source had an NMS
    warnings: tuple[str, ...]


@overload
def export(
    model: PathLike,
    output: PathLike,
    *,
    target: Target | None = None,
    precision: Precision | None = None,
    dynamic: Dynamic | None = None,
    opset: int | None = None,
    replace: bool = False,
    strip: Literal[False] = False,
    **options: Unpack[Options],
) -> Export: ...


@overload
def export(
    model: PathLike,
    output: PathLike,
    *,
    dynamic: Dynamic | None = None,
    opset: int | None = None,
    strip: Literal[True],
    **options: Unpack[Options],
) -> Stripped: ...


def export(
    model: PathLike,
    output: PathLike,
    *,
    target: Target | None = None,
    precision: Precision | None = None,
    dynamic: Dynamic | None = None,
    opset: int | None = None,
    replace: bool = False,
    strip: bool = False,
    **options: Unpack[Options],
) -> Export | Stripped:
    """Writes `model` with post-processing spliced in, after running the result against the reference.

    `replace` first takes off the NMS that is there. `strip` does only that, and writes the raw head.
    """
    request, path = parse_options(options), Path(output)
    require_choice("target", target, get_args(Target))
    require_choice("precision", precision, get_args(Precision))
    require_choice("dynamic", dynamic, get_args(Dynamic))
    if strip:
        refuse_idle_options(request, target=target, precision=precision, replace=replace)
    source = _open(model, path, request)
    if not (replace or strip):
        _refuse_second_nms(source, nms_in_graph(source))
    shape = choose_shape(source, request.input_shape)
    _refuse_other_batch(source, shape)

    # An ONNX file's old NMS may be one that ONNX Runtime cannot load, so it comes off before anything runs.
    graph = unloaded_onnx(source, shape.dims, dynamic, opset)
    recovered = recover_head(graph, shape, request.head) if replace or strip else None
    if strip:
        return write_raw_head(source.label, recovered, shape, request, path)
    converted = recovered.model if recovered else graph.within_supported_opset()
    warnings = (
        *([NO_WEIGHTS] if factory_in(source.label) and not request.weights else []),
        *([NOTHING_TO_REPLACE] if replace and not recovered else []),
    )
    return _write(
        _Network(source, converted, shape, dynamic, recovered, warnings), request, target, precision, path
    )


def _open(model: PathLike, path: Path, request: Request) -> Model:
    refuse_prefix(model, "export")
    if is_engine(Path(model)):
        raise InputError(
            f"'{model}' is an engine, which holds no graph", hint="the model that it was built from"
        )
    (source,) = open_models([model], request)
    refuse_to_overwrite([path], [*source.files, *names_files(request.names)])
    _refuse_large(source)
    return source


def _write(
    raw: _Network, request: Request, target: Target | None, precision: Precision | None, path: Path
) -> Export:
    source, converted, shape, recovered = raw.source, raw.converted, raw.shape, raw.recovered
    surveyed = survey(converted, shape, recovered.reading.head if recovered else family_named(request.head))
    reading = recovered.reading if recovered else _reading(surveyed)
    settings = recovered.settle(request) if recovered else settle(request, converted, reading.head)
    earlier = recovered.contract if recovered else None
    target = target or (earlier.target if earlier else "onnxruntime")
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
    network = in_precision(in_order(converted.proto), precision, source.label)
    splice_with = partial(splice, network, reading.output, facts, target)
    spliced = splice_with(settings.suppression)
    embed_contract(spliced.model, contract)

    original = converted if source.flow or recovered else source
    # A source that declares a free size and then fails on it is not ours to refuse.
    shapes = [
        shape.dims,
        *(dims for dims in other_shapes(converted, shape) if raw.dynamic or runs_on(original, dims)),
    ]
    alone = postprocessing_alone(
        dataclasses.replace(facts, anchors=CROWD), target, spliced.spec, opset_of(spliced.model)
    )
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
        warnings=(*raw.warnings, *(recovered.doubts(settings) if recovered else ())),
        replaced=recovered.removal if recovered else None,
    )


def _reading(surveyed: Survey) -> Reading:
    model = surveyed.model
    _refuse_second_nms(model, surveyed.nms)
    if surveyed.reading is None:
        made_by = "deploytool" if METADATA_KEY in model.metadata else "its exporter"
        raise surveyed.refusal or InputError(
            f"'{model.label}' has no raw head left: {made_by} has already turned it into ranked boxes",
            hint="export from the model that it was made from, or --replace if deploytool made it",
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
            hint="--replace to swap it for a new one, or verify the model as it is",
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
