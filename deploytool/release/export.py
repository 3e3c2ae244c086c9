"""`export`: convert, splice, check, write."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args, overload

from typing_extensions import Unpack

from deploytool.audit.defects import blaming_the_network, refuse_defects
from deploytool.audit.thresholds import require_old_thresholds
from deploytool.data.names import names_files
from deploytool.drafts import Drafts
from deploytool.errors import CheckFailedError, InputError
from deploytool.files import PathLike, refuse_model_name, refuse_to_overwrite, sha256
from deploytool.graph.builder import LOWEST_OPSET
from deploytool.graph.external import ONE_FILE_BYTES
from deploytool.graph.flow import Flow
from deploytool.graph.half import in_precision
from deploytool.graph.load import describe, inputs_of
from deploytool.graph.misread import OLDER_OPSET, for_tensorrt, still_misread
from deploytool.graph.opset import opset_of, with_opset
from deploytool.graph.order import in_order
from deploytool.graph.precision import precision_of
from deploytool.graph.save import save_onnx
from deploytool.graph.sparse.rewrite import Moved
from deploytool.graph.weights import is_large, weights_folder
from deploytool.heads.asked import Asked, asked_for
from deploytool.heads.detector import not_for_images
from deploytool.heads.probe import InputShape, choose_shape
from deploytool.heads.recognise import Reading
from deploytool.heads.settings import Settings, settle
from deploytool.heads.survey import NmsState, Survey, nms_in_graph, survey
from deploytool.ownership import sealed
from deploytool.release.conversion import Dynamic, at_any_size, other_shapes, runs_on, unloaded_onnx
from deploytool.release.earlier import require_replaceable_model
from deploytool.release.form import Form, doubts_of_consumers
from deploytool.release.free_axes import Faults, try_free_axes, with_faulty_axes_fixed
from deploytool.release.recovery import Recovered, Removal, recover_head
from deploytool.release.splicing import probed_facts, spliced_and_checked
from deploytool.release.strip import Stripped, refuse_idle_options, write_raw_head
from deploytool.release.triton import require_config_path, triton_config
from deploytool.release.written import Written
from deploytool.runtimes.engines.plan import is_engine
from deploytool.runtimes.model import Model
from deploytool.runtimes.ort import OnnxModel
from deploytool.runtimes.sources import factory_in, open_models, refuse_prefix
from deploytool.spec.contract import METADATA_KEY, Contract
from deploytool.spec.head import Head
from deploytool.spec.options import Options, Request, parse_options, require_choice
from deploytool.spec.preprocess import ChannelOrder
from deploytool.spec.targets import Target
from deploytool.spec.tensors import OutputForm, WrittenPrecision, bracketed

NO_WEIGHTS = "no --weights were given, so the model is untrained unless the factory loads its own"
STALE_SHAPES = "the shape annotations did not fit the input, and were worked out again"
BARE_PIXELS = "feed it whole pixels: the mean and std below are taken to be in its graph"
OLDER_EXPORT = f"to avoid that, export the network from its framework with opset {OLDER_OPSET}"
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
    triton_config: Path | None = None
    optimized: Moved | None = None
    not_optimized: str | None = None  # why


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
    precision: WrittenPrecision | None = None,
    outputs: OutputForm | None = None,
    embed_preprocess: bool | ChannelOrder | None = None,
    triton_config: PathLike | None = None,
    optimize: bool = True,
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
    precision: WrittenPrecision | None = None,
    outputs: OutputForm | None = None,
    embed_preprocess: bool | ChannelOrder | None = None,
    triton_config: PathLike | None = None,
    optimize: bool = True,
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
    require_choice("precision", precision, get_args(WrittenPrecision))
    require_choice("dynamic", dynamic, get_args(Dynamic))
    require_choice("outputs", outputs, get_args(OutputForm))
    require_choice(
        "embed_preprocess",
        embed_preprocess if isinstance(embed_preprocess, str) else None,
        get_args(ChannelOrder),
    )
    form = Form(
        target,
        precision,
        outputs,
        "rgb" if embed_preprocess is True else embed_preprocess,
        Path(triton_config) if triton_config else None,
    )
    asked = asked_for(request)
    if strip:
        refuse_idle_options(request, **vars(form), replace=replace)
    if form.triton_config:
        require_config_path(form.triton_config, path)
    source = _open(model, path, request)
    stale = isinstance(source, OnnxModel) and source.drop_stale_shapes()
    if not (replace or strip):
        _refuse_second_nms(source, nms_in_graph(source))
    shape = choose_shape(source, request.input_shape)
    _refuse_other_batch(source, shape)

    # An ONNX file's old NMS may be one that ONNX Runtime cannot load, so it comes off before anything runs.
    graph = unloaded_onnx(source, shape.dims, dynamic, opset)
    with blaming_the_network(graph):
        recovered = recover_head(graph, shape, asked) if replace or strip else None
    converted = recovered.model if recovered else graph
    refuse_defects(converted)
    if strip:
        return write_raw_head(source.label, recovered, shape, request, path)
    if recovered:
        require_old_thresholds(graph, recovered.settle(request))
    warnings = (
        *([NO_WEIGHTS] if factory_in(source.label) and not request.weights else []),
        *([STALE_SHAPES] if stale else []),
        *([NOTHING_TO_REPLACE] if replace and not recovered else []),
    )
    # Converting to half precision needs the weights at hand.
    light = is_large(converted.proto) and not (precision or recovered)
    with weights_folder() if light else nullcontext():
        if light:
            converted.move_weights_out()
        raw = _Network(source, converted.within_supported_opset(), shape, dynamic, recovered, warnings)
        return _write(raw, request, asked, form, optimize, path)


def _open(model: PathLike, path: Path, request: Request) -> Model:
    refuse_prefix(model, "export")
    if is_engine(Path(model)):
        raise InputError(
            f"'{model}' is an engine, which holds no graph", hint="the model that it was built from"
        )
    (source,) = open_models([model], request)
    refuse_to_overwrite([path], [*source.files, *source.imported, *names_files(request.names)])
    refuse_model_name(path, own=".onnx")
    require_replaceable_model(path)
    _refuse_large(source)
    return source


def _write(raw: _Network, request: Request, asked: Asked, form: Form, optimize: bool, path: Path) -> Export:
    source, converted, shape, recovered = raw.source, raw.converted, raw.shape, raw.recovered
    surveyed = _survey(converted, shape, Asked((recovered.reading.head,)) if recovered else asked)
    reading = recovered.reading if recovered else _reading(surveyed)
    settings = recovered.settle(request) if recovered else settle(request, converted, reading.head)
    settings.suppression.require_sense()
    _refuse_lost_batch(source, reading.head, shape)
    facts, surveyed = probed_facts(surveyed, reading.head), surveyed.without_head_values()
    faults = try_free_axes(converted, reading.head, shape, settings.preprocess)
    if faults.batch or faults.size:
        _refuse_to_fix_dynamic_axes(raw, faults)
        converted = with_faulty_axes_fixed(converted, surveyed, reading.head, faults)
    head, odd_shapes = at_any_size(converted, reading.head, shape)
    contract = _contract(raw, head, settings, form)
    network = in_precision(in_order(converted.proto), form.precision, source.label)
    network = with_opset(network, max(opset_of(network), LOWEST_OPSET))
    is_for_tensorrt = contract.target != "onnxruntime"
    network = for_tensorrt(network) if is_for_tensorrt else network
    misread = still_misread(network) if is_for_tensorrt else []
    original = converted if source.flow or recovered else source
    # A source may work at every size that was tried and still have limits, as an exported program does.
    shapes = [
        shape.dims,
        *(dims for dims in other_shapes(converted, shape) if raw.dynamic or runs_on(original, dims)),
        *odd_shapes,
    ]
    ready = converted if network is converted.proto else OnnxModel(source.label, network)
    spliced, boxes, why_dense = spliced_and_checked(original, ready, facts, contract, shapes, optimize)

    inputs, outputs = inputs_of(spliced.model), describe(spliced.model.graph.output)
    opset = opset_of(spliced.model)
    with Drafts() as drafts:
        data = save_onnx(spliced.model, path, drafts)
        if form.triton_config:
            drafts.write(form.triton_config, sealed(triton_config(inputs, outputs, contract).encode()))

    return Export(
        source=source.label,
        path=path,
        data_file=data,
        opset=opset,
        precision=precision_of(Flow(spliced.model)),
        input=next(each for each in inputs if each.name == converted.input.name),
        outputs=outputs,
        dropped_outputs=tuple(name for name in surveyed.probed if name not in head.output_names),
        reading=reading,
        settings=settings,
        size_origin=shape.origin,
        contract=contract,
        checked_shapes=tuple(shapes),
        checked_boxes=boxes,
        warnings=(
            *raw.warnings,
            *faults.warnings(shape),
            *(recovered.doubts(settings) if recovered else ()),
            *([BARE_PIXELS] if converted.takes_bare_pixels else []),
            *doubts_of_consumers(contract, inputs),
            *dict.fromkeys(f"{found.message}; {OLDER_EXPORT}" for found in misread),
        ),
        replaced=recovered.removal if recovered else None,
        triton_config=form.triton_config,
        optimized=spliced.moved,
        not_optimized=why_dense,
    )


def _contract(raw: _Network, head: Head, settings: Settings, form: Form) -> Contract:
    earlier = raw.recovered.contract if raw.recovered else None
    embedded = earlier and earlier.embedded_input if form.embed_preprocess is None else form.embed_preprocess
    if embedded and not raw.shape.is_image:
        raise not_for_images(raw.converted)
    if embedded and (raw.converted.is_channels_last or raw.converted.takes_bare_pixels):
        raise InputError(
            f"--embed-preprocess is for a float input of [B,3,H,W], not {raw.converted.input}",
            hint="leave it out",
        )
    return Contract(
        target=form.target or (earlier.target if earlier else "onnxruntime"),
        head=head,
        preprocess=settings.preprocess,
        input_size=raw.shape.size,
        suppression=settings.suppression,
        names=settings.names,
        source_sha256=sha256(raw.source.files),
        outputs=form.outputs or (earlier.outputs if earlier else "tensors"),
        embedded_input=embedded or None,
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


def _survey(network: OnnxModel, shape: InputShape, asked: Asked) -> Survey:
    """Surveys the network, and says so if it fails only at a size that nobody has stated."""
    try:
        return survey(network, shape, asked)
    except InputError as error:
        if shape.origin != "assumed" or runs_on(network, shape.dims):
            raise
        raise InputError(
            f"'{network.label}' declares a free image size, but fails at the assumed {bracketed(shape.dims)}",
            *error.details,
            hint="--input-shape H,W with the size that it was exported at",
        ) from error


def _refuse_lost_batch(source: Model, head: Head, shape: InputShape) -> None:
    if not head.is_batched and shape.dims[0] > 1:
        raise InputError(
            f"'{source.label}' takes a batch of {shape.dims[0]}, but its outputs have no axis for it",
            hint="export it with a batch of 1",
        )


def _refuse_to_fix_dynamic_axes(raw: _Network, faults: Faults) -> None:
    if raw.dynamic:
        axis, working = ("batch", "size") if faults.batch else ("image size", "batch")
        raise CheckFailedError(
            f"--dynamic cannot keep the {axis} of '{raw.source.label}' free: {faults.batch or faults.size}",
            hint=f"leave out --dynamic or use --dynamic {working}; tracing fixes sizes that Python computes",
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
    if size > ONE_FILE_BYTES and not isinstance(source, OnnxModel):
        raise InputError(
            f"'{source.label}' is {size / 1e9:.1f} GB, and PyTorch models are converted up to 2 GB",
            hint="torch.onnx.export with external data, then export that file",
        )
