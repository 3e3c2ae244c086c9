"""`inspect`: which head is this, does it need NMS, has it one, and is that one sound?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from typing_extensions import Unpack

from deploytool.audit.findings import Finding
from deploytool.audit.rules import CODES, audit, audit_engine
from deploytool.data.images import find_images
from deploytool.files import PathLike
from deploytool.graph.opset import opset_of
from deploytool.heads.asked import Asked, asked_for
from deploytool.heads.detector import Detector
from deploytool.heads.probe import choose_shape
from deploytool.heads.recognise import Reading
from deploytool.heads.settings import settle
from deploytool.heads.starter import starting_description
from deploytool.heads.survey import NmsState, nms_in_engine, nms_in_graph, survey
from deploytool.progress import Progress
from deploytool.release.conversion import unloaded_onnx
from deploytool.runtimes.engines.plan import is_engine, read_plan
from deploytool.runtimes.model import Model
from deploytool.runtimes.ort import OnnxModel
from deploytool.runtimes.sources import open_models, refuse_prefix, without_prefix
from deploytool.spec.contract import Contract, read_contract
from deploytool.spec.engine import EngineContract
from deploytool.spec.options import ModelOptions, Request, parse_options, require_choice
from deploytool.spec.preprocess import Preprocess
from deploytool.spec.tensors import Precision, TensorInfo

if TYPE_CHECKING:
    from deploytool.analysis.tryout import Tryout


@dataclass(frozen=True)
class Inspection:
    model: str
    opset: int | None  # an engine has none
    precision: Precision | None
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    nms: NmsState
    contract: Contract | None
    reading: Reading | None = None
    unrecognised: str | None = None  # why a model without NMS has no reading
    preprocess: Preprocess | None = None
    preprocess_origin: str | None = None
    names: tuple[str, ...] | None = None
    engine: EngineContract | None = None
    findings: tuple[Finding, ...] = ()
    description: str | None = None  # TOML to start from, for a head that was not recognised
    tryout: "Tryout | None" = None


def inspect(
    model: PathLike,
    *,
    images: PathLike | None = None,
    ignore: Sequence[str] = (),
    progress: Progress | None = None,
    **options: Unpack[ModelOptions],
) -> Inspection:
    """A PyTorch model is inspected as the ONNX graph that it exports to.

    With `images`, it is also run on some of them under each plausible preprocessing.
    Findings with a code in `ignore` are left out. `--strict` is exit 1 when any remain.
    """
    for code in ignore:
        require_choice("ignore", code, CODES)
    request = parse_options(options)
    found, graph = _described(model, request)
    findings = audit(found.nms, found.contract, graph.proto if isinstance(graph, OnnxModel) else None)
    findings += audit_engine(found.engine, found.contract) if found.engine else []
    if images is not None and not found.unrecognised:
        found = _tried_out(found, graph or open_models([model], request)[0], request, images, progress)
        findings += found.tryout.findings(found.nms) if found.tryout else []
    return replace(found, findings=tuple(each for each in findings if each.code not in ignore))


def _described(model: PathLike, request: Request) -> tuple[Inspection, Model | None]:
    asked = asked_for(request)
    path = Path(without_prefix(str(model))[1])
    if not is_engine(path):
        refuse_prefix(model, "inspect")
    elif engine := read_plan(path).contract:
        return _built(str(model), engine), None
    (source,) = open_models([model], request)
    graph = source
    if not source.outputs:
        graph = unloaded_onnx(
            source, choose_shape(source, request.input_shape).dims, None, None
        ).within_supported_opset()
    found = Inspection(
        model=source.label,
        opset=opset_of(graph.proto) if isinstance(graph, OnnxModel) else None,
        precision=graph.precision,
        inputs=graph.inputs,
        outputs=graph.outputs,
        nms=nms_in_graph(graph),
        contract=graph.contract,
    )
    # An NMS may be a plugin that cannot run here, and nothing more needs finding out.
    if found.nms.status == "present":
        return found, graph
    if isinstance(graph, OnnxModel):
        graph.drop_stale_shapes()
    runnable = graph.within_supported_opset() if isinstance(graph, OnnxModel) else graph
    return _probed(found, runnable, asked, request), graph


def _built(label: str, engine: EngineContract) -> Inspection:
    """From its contract alone, which needs no GPU."""
    return Inspection(
        model=label,
        opset=None,
        precision=engine.precision,
        inputs=engine.inputs,
        outputs=engine.outputs,
        nms=nms_in_engine(engine),
        contract=read_contract(engine.metadata, label),
        engine=engine,
    )


def _probed(found: Inspection, graph: Model, asked: Asked, request: Request) -> Inspection:
    surveyed = survey(graph, choose_shape(graph, request.input_shape), asked)
    # Exporters leave sizes unnamed or stale, so the probe's are shown, except for the batch.
    outputs = tuple(
        replace(each, shape=(*graph.input.shape[:1], *tensor.shape[1:]))
        if (tensor := surveyed.probed.get(each.name)) is not None
        and tensor.shape[:1] == surveyed.shape.dims[:1]
        else each
        for each in graph.outputs
    )
    found = replace(found, outputs=outputs, nms=surveyed.nms, reading=surveyed.reading)
    if surveyed.reading is None:
        if not surveyed.refusal or surveyed.nms.status == "present":
            return found
        description = starting_description(surveyed.probed, surveyed.shape.size, surveyed.shape.dims[0])
        return replace(found, unrecognised=str(surveyed.refusal), description=description)
    settings = settle(request, graph, surveyed.reading.head)
    return replace(
        found,
        preprocess=settings.preprocess,
        preprocess_origin=settings.origins["preprocess"],
        names=settings.names,
    )


def _tried_out(
    found: Inspection, graph: Model, request: Request, images: PathLike, progress: Progress | None
) -> Inspection:
    from deploytool.analysis.tryout import try_out  # loads OpenCV

    runnable = graph.within_supported_opset() if isinstance(graph, OnnxModel) else graph
    detector = Detector(survey(runnable, choose_shape(runnable, request.input_shape), asked_for(request)))
    head = found.reading.head if found.reading else found.contract.head if found.contract else None
    settings = settle(request, graph, head, found.contract)
    return replace(
        found,
        preprocess=settings.preprocess,
        preprocess_origin=settings.origins["preprocess"],
        tryout=try_out(detector, settings.preprocess, find_images(images, request.pixel_range), progress),
    )
