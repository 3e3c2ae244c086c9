"""A model with an NMS, cut at its head: the network to run on images, and the rest on made-up scenes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from deploytool.boxes.arrays import NUMPY
from deploytool.boxes.decode import decode_batch
from deploytool.boxes.detections import Anchors
from deploytool.boxes.geometry import Floats, from_cxcywh, to_cxcywh
from deploytool.boxes.outputs import FinalBoxes, Outputs
from deploytool.boxes.table import joined, unjoined
from deploytool.errors import DeploytoolError
from deploytool.graph.cut import Cut, with_head
from deploytool.graph.load import describe
from deploytool.graph.slicing import declared, outline, sliced
from deploytool.graph.strip import MOVED_ASIDE, with_dense_branch
from deploytool.heads.probe import InputShape
from deploytool.heads.survey import final_boxes, nms_in_graph
from deploytool.release.old_nms import tensors_at
from deploytool.release.recovery import earliest_cut
from deploytool.release.scenes import TableForm
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.head import BOX_CHANNELS, Head, Size
from deploytool.spec.metadata import without_nms_claims
from deploytool.spec.suppression import Suppression
from deploytool.spec.tensors import TO_CHANNELS_LAST

Scene = Callable[[TableForm, Suppression], Floats | None]


def split_at_head(model: OnnxModel, shape: InputShape) -> "SplitModel | None":
    """Returns None if the model has no post-processing, or if nothing shows where that begins."""
    if model.runtime != "onnxruntime" or shape.size is None:
        return None
    try:
        if (contract := model.contract) and (named := _AtNamedOutputs.of(model, shape, contract.head)):
            return named
        if contract or nms_in_graph(model).status == "present":
            return _AtProvenCut(model, shape, *earliest_cut(model, shape))
    except Exception:  # ONNX's tools have no common error, and a model that they reject can still be judged
        return None
    return None


class SplitModel(ABC):
    head: Head  # how to read the outputs of `network`

    def __init__(self, model: OnnxModel, shape: InputShape, proto: onnx.ModelProto) -> None:
        assert shape.size
        self._model, self._shape, self._proto = model, shape, proto
        self._size: Size = shape.size

    @cached_property
    def network(self) -> OnnxModel:
        """The model up to its raw head. It takes the same input as the whole model."""
        proto = self._up_to_the_head()
        if not self._model.embedded:  # otherwise its contract says how to feed it
            onnx.helper.set_model_props(proto, without_nms_claims(self._model.metadata))
        return OnnxModel(self._model.label, proto, self._model.files)

    @cached_property
    def is_exact(self) -> bool:
        """Whether all that follows the cut computes in float32 or finer."""
        flow = self._postprocessing.flow
        types = {tensor.data_type for tensor in flow.constants.values()}
        types |= {step.attribute("to") for step in flow.steps if step.op == "Cast"}
        halves = {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}
        return self._table_form().dtype.itemsize >= 4 and not types & halves and not flow.is_quantised()

    @abstractmethod
    def _up_to_the_head(self) -> onnx.ModelProto: ...

    @abstractmethod
    def _table_form(self) -> TableForm: ...

    @abstractmethod
    def _planted(self, table: Floats) -> tuple[Outputs, Floats]:
        """Returns the tensors at the cut with the table in every image, and the table as they round it."""

    def run_scene(self, scene: Scene, spec: Suppression) -> tuple[Anchors, FinalBoxes] | None:
        """Returns the scene's head, and the boxes that the post-processing makes of it."""
        try:
            if (table := scene(self._table_form(), spec)) is None:
                return None
            tensors, table = self._planted(table)
            outputs = self._postprocessing.on(tensors, self._model, self._shape)
        except (DeploytoolError, np.linalg.LinAlgError):
            return None
        images = outputs and final_boxes(self._model, outputs, self._shape.dims[0])
        return (decode_batch(table[None], self.head, self._size)[0], images[0]) if images else None

    @cached_property
    def _postprocessing(self) -> "_Postprocessing":
        starts = [declared(name, dtype) for name, dtype in self._types_at_the_cut().items()]
        proto = sliced(self._proto, self._proto.graph.output, starts)
        return _Postprocessing(self._model.label, proto, allow_emulated=True)

    @abstractmethod
    def _types_at_the_cut(self) -> dict[str, np.dtype[Any]]: ...


class _Postprocessing(OnnxModel):
    """It keeps the model's inputs beside the planted ones, because it may read the image's size."""

    _fed: dict[str, NDArray[Any]]

    def on(self, planted: Outputs, whole: OnnxModel, shape: InputShape) -> Outputs | None:
        """Returns None if the image's values also reach the outputs by a way around the cut."""
        read = {name for step in self.flow.upstream(self.flow.outputs.values()) for name in step.inputs}
        if whole.input.name in read:
            return None
        blank = np.zeros(shape.dims, np.float32)
        self._fed = {**whole.feed(blank), **planted}
        return self.run(blank)

    def feed(self, tensor: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return self._fed

    def values_per_image(self, dims: Sequence[int]) -> int:
        """It has no one input to infer sizes from. What it is fed shows them."""
        return 0


class _AtNamedOutputs(SplitModel):
    """An export of deploytool's, whose contract names the tensors that were its source's outputs."""

    def __init__(
        self, model: OnnxModel, shape: InputShape, proto: onnx.ModelProto, head: Head, names: dict[str, str]
    ) -> None:
        """`names` gives the name in the graph for each of the head's outputs."""
        super().__init__(model, shape, proto)
        self.head, self._names = head, names
        dims = [shape.dims[axis] for axis in TO_CHANNELS_LAST] if model.is_channels_last else shape.dims
        inferred = outline(proto, dims)
        values = (value for value in inferred.graph.value_info if value.name in names.values())
        self._inferred = {tensor.name: tensor for tensor in describe(values) if tensor.dtype != "unknown"}

    @classmethod
    def of(cls, model: OnnxModel, shape: InputShape, head: Head) -> "_AtNamedOutputs | None":
        proto = with_dense_branch(model.proto)
        inner = {name for node in proto.graph.node for name in node.output}
        inner -= {value.name for value in proto.graph.output}
        names = {
            name: MOVED_ASIDE + name if MOVED_ASIDE + name in inner else name for name in head.output_names
        }
        if not names or not inner.issuperset(names.values()):
            return None
        split = cls(model, shape, proto, head, names)
        return split if split._fits_the_head() else None

    def _fits_the_head(self) -> bool:
        """A contract is only a claim, and may describe tensors of other shapes."""
        shape, axis = self._table_shape, self.head.channel_axis
        on_its_grid = not self.head.has_grid or shape[3 - axis] == sum(self.head.anchors_by_level(self._size))
        return len(shape) == 3 and shape[axis] == self.head.channels and on_its_grid

    def _types_at_the_cut(self) -> dict[str, np.dtype[Any]]:
        return {
            name: np.dtype(self._inferred[name].dtype if name in self._inferred else np.float32)
            for name in self._names.values()
        }

    def _up_to_the_head(self) -> onnx.ModelProto:
        proto = sliced(self._proto, [declared(*pair) for pair in self._types_at_the_cut().items()])
        for output, name in zip(proto.graph.output, self._names, strict=True):
            if output.name != name:
                proto.graph.node.append(onnx.helper.make_node("Identity", [output.name], [name]))
                output.name = name
        return proto

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of the head's outputs. The network is run only if they cannot be inferred."""
        shapes = {}
        for name, inner in self._names.items():
            shape = self._inferred[inner].shape if inner in self._inferred else ()
            shapes[name] = tuple(size for size in shape if isinstance(size, int))
            if not shape or len(shapes[name]) < len(shape):
                outputs = self.network.run(np.zeros(self._shape.dims, np.float32))
                return {output: tensor.shape for output, tensor in outputs.items()}
        return shapes

    @cached_property
    def _table_shape(self) -> tuple[int, ...]:
        outputs = {name: np.empty(shape, np.float32) for name, shape in self._shapes.items()}
        return tuple(joined(outputs, self.head, NUMPY).shape)

    def _table_form(self) -> TableForm:
        floats = (dtype for dtype in self._types_at_the_cut().values() if dtype.kind == "f")
        coarsest = min(floats, key=lambda dtype: dtype.itemsize, default=np.dtype(np.float32))
        return TableForm(self.head, self._table_shape[3 - self.head.channel_axis], self._size, coarsest)

    def _planted(self, table: Floats) -> tuple[Outputs, Floats]:
        types = self._types_at_the_cut()
        outputs = {
            name: tensor.astype(types[self._names[name]], order="C", copy=False)
            for name, tensor in unjoined(table, self.head, self._shapes).items()
        }
        rounded = joined(outputs, self.head, NUMPY)[0]
        return {self._names[name]: tensor for name, tensor in outputs.items()}, rounded


class _AtProvenCut(SplitModel):
    """Any other model, cut where planted boxes come out of its post-processing as they went in."""

    def __init__(self, model: OnnxModel, shape: InputShape, proto: onnx.ModelProto, cut: Cut) -> None:
        super().__init__(model, shape, proto)
        self._cut, self._raw = cut, with_head(proto, cut)
        self.head = cut.head.as_one_table(self._raw.graph.output[0].name)

    def _types_at_the_cut(self) -> dict[str, np.dtype[Any]]:
        return {part.name: part.dtype for part in self._cut.parts}

    def _up_to_the_head(self) -> onnx.ModelProto:
        return self._raw

    def _table_form(self) -> TableForm:
        return TableForm(self.head, self._cut.parts[0].anchors, self._size, self._cut.parts[-1].dtype)

    def _planted(self, table: Floats) -> tuple[Outputs, Floats]:
        cut = self._cut
        rows = table.T if self.head.channel_axis == 1 else table
        boxes, scores = rows[:, :BOX_CHANNELS], rows[:, BOX_CHANNELS:]
        written = (from_cxcywh(boxes) if cut.corners else boxes).astype(cut.parts[0].dtype).astype(np.float32)
        boxes[:] = to_cxcywh(written) if cut.corners else written
        scores[:] = scores.astype(cut.parts[-1].dtype)
        return tensors_at(cut, np.hstack([written, scores])), table
