"""Getting the raw head back from a model with an NMS, and proving that it is that NMS's head."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

import onnx

from deploytool.boxes.outputs import Outputs
from deploytool.errors import InputError
from deploytool.graph.audit import NmsNode, agreed, differences, is_plugin, nms_steps
from deploytool.graph.caps import own_cap, read_caps
from deploytool.graph.cut import Cut, dense_tensors, up_to, with_head
from deploytool.graph.filters import fractions
from deploytool.graph.flow import Flow, Step
from deploytool.graph.shapes import with_shapes
from deploytool.graph.strip import as_dense, without_postprocessing
from deploytool.graph.surgery import inlined
from deploytool.graph.targets.efficientnms import OPERATOR
from deploytool.heads import evidence
from deploytool.heads.asked import Asked
from deploytool.heads.clues import Clues
from deploytool.heads.cuts import declared_cut, outline_of, possible_cuts
from deploytool.heads.fitting import Fit
from deploytool.heads.probe import InputShape, probe_tensor
from deploytool.heads.recognise import Reading, obey, recognise
from deploytool.heads.settings import Layer, Settings, settle
from deploytool.heads.survey import nms_in_graph
from deploytool.release.conversion import other_shapes
from deploytool.release.old_nms import OldNms
from deploytool.runtimes.model import LARGE_VALUES
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.contract import Contract
from deploytool.spec.frozen import flag
from deploytool.spec.head import Family, Head
from deploytool.spec.metadata import read_notes, without_nms_claims
from deploytool.spec.options import Request
from deploytool.spec.suppression import MOST_BOXES, TENSORRT_TOPK_LIMIT, Suppression

MOST_CUTS = 24  # each takes a run to try, and a real graph has a handful
MOST_TRIED_STEPS = 3000  # of post-processing, over all tries, where a proof is optional
FROM_THE_SOURCE = "export the model from its framework without NMS"


@dataclass(frozen=True)
class Removal:
    operators: tuple[str, ...]
    settings: Mapping[str, float | str]  # as its graph shows them, or as it behaved
    cut: str
    explained_boxes: int


@dataclass(frozen=True)
class Recovered:
    model: OnnxModel
    reading: Reading
    removal: Removal
    contract: Contract | None
    crowd_max_det: int | None = (
        None  # where the old NMS has no cap per image, and allows more than the default
    )

    def settle(self, request: Request) -> Settings:
        """The settings for a new NMS: the old one's, unless they are given or would switch it off."""
        usable = {
            name: value
            for name, value in self.removal.settings.items()
            if name not in ("conf", "iou") or (isinstance(value, float) and 0 < value < 1)
        }
        found: list[Layer] = [
            ("graph", usable),
            ("the old NMS allows a crowd", {"max_det": self.crowd_max_det}),
        ]
        settings = settle(request, self.model, self.reading.head, self.contract, found)
        spec, given = settings.suppression, settings.given()
        if "max_det" in given and "max_candidates" not in given and spec.most_boxes < spec.max_det:
            raise InputError(
                f"--max-det {spec.max_det} cannot be reached under the contract's "
                f"--max-candidates {spec.max_candidates}",
                hint="state --max-candidates too, or export from the source, which has no cap",
            )
        return settings

    def doubts(self, settings: Settings) -> Iterator[str]:
        """Where the new NMS may differ from the old one without having been asked to."""
        old, spec = self.removal.settings, settings.suppression
        for name in differences(old, spec):
            if settings.origins[name] == "contract":
                yield f"the old graph had {flag(name)} {old[name]}, but its contract's value is used"
        for name in ("conf", "iou", "max_det"):
            if name in spec.in_effect() and not settings.is_stated(name):
                yield f"the old NMS shows no usable {flag(name)}, so {getattr(spec, name)} is used"


def _crowd_max_det(old: OldNms, flow: Flow, steps: Iterable[Step]) -> int | None:
    """Returns the number of boxes of one class that the old NMS allows, up to what every target can serve."""
    unbounded = all((own_cap(flow, step) or 0) > MOST_BOXES for step in steps)
    allowed = old.other_caps.get("max_per_class", MOST_BOXES if unbounded else 0)
    return min(allowed, TENSORRT_TOPK_LIMIT) if allowed > Suppression().max_det else None


def recover_head(source: OnnxModel, shape: InputShape, asked: Asked) -> Recovered | None:
    """None if there is nothing to take off."""
    contract, nms = source.contract, nms_in_graph(source)
    ours = without_postprocessing(source.proto, contract.head) if contract else None
    if contract and ours and not _has_plain_boxes(contract):
        return _by_its_contract(source, ours, contract, shape, asked)
    _refuse_unsupported(source, nms.nodes)
    if nms.status != "present" and ours is None:
        return None
    old, flow, steps = _opened(source, shape)
    declared = (ours.graph.output[0].name, contract.head) if ours and contract else None
    cut, explained = _proven_cut(old, _closed_cuts(old, flow, declared)[:MOST_CUTS])

    raw = with_head(old.proto, cut)
    model = _without_claims(source, raw)
    _require_every_image(model, shape)
    named = asked.forms or (
        [contract.head]
        if contract and _alike(contract.head, cut.head) and contract.head.classes == cut.head.classes
        else []
    )
    settings = dict(nms.settings)
    if not contract:
        shown = {
            **settings,
            "conf": old.score_threshold(cut),
            "max_det": old.cap or settings.get("max_det"),
            **old.habits(cut),
        }
        settings = {name: value for name, value in shown.items() if value is not None}
    crowd_max_det = _crowd_max_det(old, flow, steps)
    removal = Removal(tuple(dict.fromkeys(step.op for step in steps)), settings, str(cut), explained)
    return Recovered(model, _reading(model, shape, cut.head, named), removal, contract, crowd_max_det)


def earliest_cut(source: OnnxModel, shape: InputShape) -> tuple[onnx.ModelProto, Cut]:
    """Returns a proven cut and the form of the model that it refers to, or raises `InputError`.

    Just before an NMS, scores may already be masked and boxes clipped, so the cut is moved back from there.
    """
    _refuse_unsupported(source, nms_in_graph(source).nodes)
    old, flow, _ = _opened(source, shape)
    cuts = _closed_cuts(old, flow, None)
    tries = min(MOST_CUTS, max(4, MOST_TRIED_STEPS // len(flow.after_the_network(flow.outputs.values()))))
    cut, _ = _proven_cut(old, cuts[:tries])
    for fixed in range(2 if len(cut.parts) == 2 else 0):
        # Pairs are listed from the NMS back.
        earlier = [
            other
            for other in reversed(cuts[cuts.index(cut) + 1 :])
            if other.head == cut.head and other.parts[fixed] == cut.parts[fixed]
        ]
        cut = next(filter(old.explained_boxes, earlier[:tries]), cut)
    return old.proto, cut


def _opened(source: OnnxModel, shape: InputShape) -> tuple[OldNms, Flow, dict[Step, NmsNode]]:
    proto = with_shapes(inlined(as_dense(source.proto), ours_too=False))
    flow = Flow(proto)
    steps = nms_steps(flow, source.outputs)
    return _old_nms(source, proto, flow, steps, shape), flow, steps


def _has_plain_boxes(contract: Contract) -> bool:
    """Only such a head can be told from the tensors around it by planting boxes."""
    return contract.head.is_plain and contract.outputs == "tensors" and not contract.embedded_input


def _by_its_contract(
    source: OnnxModel, network: onnx.ModelProto, contract: Contract, shape: InputShape, asked: Asked
) -> Recovered:
    """Our own nodes are known by their names, and what they started from is the source's own outputs."""
    model, nms = _without_claims(source, network), nms_in_graph(source)
    reading = obey(asked.forms or [contract.head], _clues(model, shape))
    outputs = " and ".join(f"'{each.name}'" for each in model.outputs)
    removal = Removal(tuple(dict.fromkeys(node.op for node in nms.nodes)), nms.settings, outputs, 0)
    return Recovered(model, reading, removal, contract)


def _without_claims(source: OnnxModel, network: onnx.ModelProto) -> OnnxModel:
    onnx.helper.set_model_props(network, without_nms_claims(source.metadata))
    return OnnxModel(source.label, network, source.files).within_supported_opset()


def _clues(model: OnnxModel, shape: InputShape) -> Clues:
    return Clues(model, model.run(probe_tensor(shape.dims)), shape.size, shape.dims[0], None)


def _refusal(label: str, *causes: str, hint: str = FROM_THE_SOURCE) -> InputError:
    return InputError(f"cannot take the NMS off '{label}'", *causes, hint=hint)


def _refuse_unsupported(source: OnnxModel, nodes: tuple[NmsNode, ...]) -> None:
    notes = read_notes(source.metadata)
    if (nodes or notes.embedded_nms) and notes.task not in (None, "detect"):
        raise _refusal(source.label, f"its task is {notes.task}, and only plain boxes would be left")
    if any(not node.final for node in nodes):
        raise _refusal(
            source.label,
            "it has two stages: learned layers follow an NMS, so there is no one head to give back",
            hint="verify it as it is",
        )


def _old_nms(
    source: OnnxModel, proto: onnx.ModelProto, flow: Flow, steps: Mapping[Step, NmsNode], shape: InputShape
) -> OldNms:
    label, contract = source.label, source.contract
    if plugin := next((step.op for step in steps if is_plugin(step) and step.op != OPERATOR), None):
        raise _refusal(label, f"{plugin} cannot be run here, so no cut can be proved")
    spec = contract.suppression if contract else None
    thresholds = {
        spec.conf if spec else 0,
        *(node.settings.get("conf") for node in steps.values()),
        *(flow.scalar(step.input(4)) for step in steps),
        *(limit for _, limit in fractions(flow, flow.after_the_network(flow.outputs.values()))),
    }
    in_graph = read_caps(flow, source.outputs)
    caps = [in_graph.pop("max_det", None), *([spec.most_boxes] if spec else [])]
    operators = [step for step in steps if step.op == "NonMaxSuppression"]
    return OldNms(
        label,
        proto,
        shape,
        limits=tuple(sorted(each for each in thresholds if isinstance(each, float) and 0 < each < 1)),
        min_area=spec.min_area if spec else 0,
        cap=min(filter(None, caps), default=None),
        other_caps=in_graph,
        takes_centres=agreed(step.attribute("center_point_box") for step in operators) == 1,
        bare=next((step for step in operators if _is_bare(flow, step)), None),
    )


def _is_bare(flow: Flow, nms: Step) -> bool:
    is_output = nms.outputs[0] in flow.outputs.values()
    return is_output and all(flow.depends_on_input([nms.input(index)]) for index in (0, 1))


def _closed_cuts(old: OldNms, flow: Flow, declared: tuple[str, Head] | None) -> list[Cut]:
    """Returns the possible cuts that nothing from the image goes around. There is at least one."""
    dense = dense_tensors(flow)
    tensors = _on_the_probe(old, flow, dense)
    possible = chain(
        declared_cut(tensors, *declared) if declared else (), possible_cuts(tensors, old.shape.dims[0])
    )
    cuts = list(islice(possible, MOST_CUTS**2))
    if not cuts:
        raise _refusal(
            old.label, "no tensor before it holds a box and the scores for every anchor of every image"
        )
    closed = {
        parts
        for parts in {cut.parts for cut in cuts}
        if not flow.depends_on_input(flow.outputs.values(), {dense[part.name] for part in parts})
    }
    if not closed:
        raise _refusal(
            old.label,
            "its outputs take more from the network than boxes and scores, as masks and keypoints do",
        )
    return [cut for cut in cuts if cut.parts in closed]


def _on_the_probe(old: OldNms, flow: Flow, dense: Mapping[str, str]) -> Outputs:
    """Returns the dense tensors. Each large one takes a run of its own, and only its outline is kept."""

    def run(names: Sequence[str]) -> Outputs:
        network = OnnxModel(old.label, up_to(old.proto, names)).within_supported_opset()
        return network.run(probe_tensor(old.shape.dims))

    sizes = {
        name: math.prod(size for size in flow.shape(own)[1:] if isinstance(size, int))
        for name, own in dense.items()
    }
    small = [name for name in dense if sizes[name] <= LARGE_VALUES]
    tensors = dict(run(small)) if small else {}
    for name in dense.keys() - small:
        tensors |= {output: outline_of(tensor) for output, tensor in run([name]).items()}
    return {name: tensors[name] for name in dense if name in tensors}


def _proven_cut(old: OldNms, cuts: Sequence[Cut]) -> tuple[Cut, int]:
    for cut in cuts:
        if explained := old.explained_boxes(cut):
            return cut, explained
    raise _refusal(
        old.label, f"no reading of '{cuts[0].parts[0].name}' gives its final boxes, scores and classes"
    )


def _require_every_image(model: OnnxModel, shape: InputShape) -> None:
    for dims in other_shapes(model, shape):
        try:
            (raw,) = model.run(probe_tensor(dims)).values()
        except InputError:  # a source that declares a free size and then fails on it is not ours to refuse
            continue
        if len(raw) != dims[0]:
            raise _refusal(model.label, f"its head holds {len(raw)} of the {dims[0]} images in a batch")


def _reading(model: OnnxModel, shape: InputShape, proven: Head, named: Sequence[Family]) -> Reading:
    """An NMS passes boxes through in any unit or order of axes, so the head's values must agree too."""
    clues = _clues(model, shape)
    if alike := [form for form in named if _alike(form, proven)]:
        return obey(alike, clues)
    if named:
        raise _refusal(
            model.label,
            f"its head is {proven.name} {proven.pattern}, not {named[0].name} {named[0].pattern}",
            hint="leave --head out",
        )
    with suppress(InputError):
        reading = recognise(clues)
        if _alike(reading.head, proven):
            return reading
    (name,) = clues.outputs
    fit = Fit(proven.as_one_table(name), clues.outputs, shape.size)
    objections = evidence.objections(fit.table, fit.head, shape.size)
    if (
        doubt := objections[0]
        if objections
        else shape.size and evidence.coverage_doubt(fit.decoded.boxes_xyxy, shape.size)
    ):
        raise _refusal(model.label, f"what goes into it is not a decoded head: {doubt}")
    return Reading(name, fit.head, ("the old NMS read it this way",))


def _alike(first: Family, second: Family) -> bool:
    how = ("parts", "layout", "centre", "size", "powers", "background")
    return all(getattr(first, name) == getattr(second, name) for name in how)
