"""ONNX models, on ONNX Runtime's CPU provider."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from numpy.typing import NDArray

from deploytool.boxes.outputs import Outputs
from deploytool.errors import CannotRunError, DeploytoolError, InputError, gist, run_failure
from deploytool.graph import weights
from deploytool.graph.annotations import drop_stale_shapes
from deploytool.graph.emulate import emulated, needs_emulation
from deploytool.graph.external import for_a_runtime
from deploytool.graph.flow import Flow
from deploytool.graph.image_by_image import image_by_image
from deploytool.graph.load import describe, inputs_of, load_onnx, metadata_of
from deploytool.graph.opset import opset_of, with_opset
from deploytool.graph.precision import precision_of
from deploytool.graph.slicing import most_values
from deploytool.graph.targets.efficientnms import OPERATOR
from deploytool.runtimes.catalogue import Source
from deploytool.runtimes.model import LARGE_VALUES, Model
from deploytool.spec.tensors import TO_CHANNELS_LAST, Precision, bracketed

FATAL_ONLY = 4  # errors are raised anyway, and would be printed twice


class OpsetTooNewError(CannotRunError):
    newest: int


class OnnxModel(Model):
    flow: Flow
    precision: Precision

    def __init__(
        self,
        label: str,
        proto: onnx.ModelProto,
        files: tuple[Path, ...] = (),
        path: Path | None = None,
        allow_emulated: bool = False,
    ) -> None:
        """With a `path`, that very file is what runs."""
        flow = Flow(proto)
        super().__init__(
            label=label,
            runtime="onnxruntime",
            runtime_version=onnxruntime.__version__,
            files=files,
            inputs=inputs_of(proto),
            outputs=describe(proto.graph.output),
            metadata=metadata_of(proto),
            precision=precision_of(flow),
            flow=flow,
            emulated=needs_emulation(proto),
        )
        self.proto, self._path, self._allow_emulated = proto, path, allow_emulated
        self._inferred_values: dict[tuple[int, ...], int] = {}
        self._without_arena = False
        self._pinned: dict[str, NDArray[Any]] = {}

    @classmethod
    def load(cls, path: Path, allow_emulated: bool = False) -> "OnnxModel":
        return cls(str(path), *load_onnx(path), path, allow_emulated)

    def move_weights_out(self) -> None:
        self.proto, self._path = weights.moved_out(self.proto), None
        self.flow = Flow(self.proto)

    def drop_stale_shapes(self) -> bool:
        """Before it has run, and only for a source: a candidate is judged as the file that it is."""
        if stale := drop_stale_shapes(self.proto):
            self._path, self.flow, self.outputs = None, Flow(self.proto), describe(self.proto.graph.output)
        return stale

    def within_supported_opset(self) -> "OnnxModel":
        """ONNX publishes each opset some months before ONNX Runtime runs it."""
        try:
            _ = self._session
        except OpsetTooNewError as error:
            return OnnxModel(self.label, with_opset(self.proto, error.newest), self.files)
        return self

    def pin(self, values: Mapping[str, NDArray[Any]]) -> None:
        """Feeds these values on every run, to those of its inputs that have their names."""
        self._pinned |= {tensor.name: values[tensor.name] for tensor in self.inputs if tensor.name in values}
        self.inputs = tuple(tensor for tensor in self.inputs if tensor.name not in values)

    def image_by_image(self, dims: Sequence[int]) -> "OnnxModel":
        """Returns a copy that takes a free batch of such images in less memory."""
        proto = image_by_image(self.proto, self.input.name, self._in_own_order(dims))
        copy = OnnxModel(self.label, proto, self.files, allow_emulated=self._allow_emulated)
        copy._without_arena = True
        return copy

    def _in_own_order(self, dims: Sequence[int]) -> Sequence[int]:
        return [dims[axis] for axis in TO_CHANNELS_LAST] if self.is_channels_last else dims

    def values_per_image(self, dims: Sequence[int]) -> int:
        batch = self.fixed_batch or 1
        if (image := tuple(dims[1:])) not in self._inferred_values:
            self._inferred_values[image] = (
                most_values(self.proto, self._in_own_order([batch, *image])) // batch
            )
        return max(super().values_per_image(dims), self._inferred_values[image])

    def run(self, tensor: NDArray[Any]) -> Outputs:
        feed = self.feed(tensor) | self._pinned
        self._expect(max(self.values_per_image(tensor.shape), _most_per_image(feed.values())), len(tensor))
        session = self._session
        if self._without_arena:
            weights.give_memory_back()
        try:
            results = session.run(None, feed)
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise run_failure(
                f"'{self.label}' fails on an input of {bracketed(tensor.shape)}",
                gist(error),
                hint="--input-shape with a shape that the model takes",
            ) from error
        if weights.folder.get():
            del self._session  # a large model has room for one at a time
        named = zip(self.outputs, results, strict=True)
        outputs = {output.name: result for output, result in named if output.dtype != "unknown"}
        self._expect(_most_per_image(outputs.values()), len(tensor))
        return outputs

    def _expect(self, values_per_image: int, images: int) -> None:
        """Does without an arena from the first large run on.

        An arena saves up to a third of the time. But it takes twice the memory, and keeps it between runs.
        """
        large = values_per_image > LARGE_VALUES and values_per_image * images > 2 * LARGE_VALUES
        if large and self.runtime == "onnxruntime" and not self._without_arena:
            self._without_arena = True
            vars(self).pop("_session", None)

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        options = session_options(arena=not self._without_arena)
        content = self._content(options)
        try:
            return self._start(content, options)
        except DeploytoolError:
            raise
        except Exception as error:
            raise self._load_error(error) from error

    def _content(self, options: onnxruntime.SessionOptions) -> str | bytes:
        if not self.emulated:
            # ONNX Runtime takes no path that is not UTF-8, and no data file that is a link.
            plain = self._path and str(self._path).isprintable() and len(self.files) == 1
            return str(self._path) if plain else _serialised(self.proto, options)
        if not self._allow_emulated:
            raise CannotRunError(
                f"'{self.label}' holds {OPERATOR}, which only TensorRT runs",
                hint=f"trt:{self.files[0]} on a GPU, or --allow-emulated to have standard operators stand in",
            )
        return _serialised(emulated(self.proto), options)

    def _start(
        self, content: str | bytes, options: onnxruntime.SessionOptions
    ) -> onnxruntime.InferenceSession:
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def _load_error(self, error: Exception) -> Exception:
        problem = f"ONNX Runtime {self.runtime_version} cannot load '{self.label}'"
        if limit := re.search(r"domain ai\.onnx is till opset (\d+)", str(error)):
            too_new = OpsetTooNewError(
                problem,
                f"it runs opsets up to {limit[1]}, not {opset_of(self.proto)}",
                hint="upgrade onnxruntime",
            )
            too_new.newest = int(limit[1])
            return too_new
        if re.search(
            "NOT_IMPLEMENTED|not a registered function|No Op registered|Unsupported model IR", str(error)
        ):
            return CannotRunError(
                problem, gist(error), hint="a newer onnxruntime, or a model of standard operators"
            )
        return run_failure(problem, gist(error), hint="export the model again")


def run_unoptimised(proto: onnx.ModelProto, feed: Mapping[str, NDArray[Any]]) -> Outputs:
    """Once, for a model whose outputs need not declare their types."""
    options = session_options(arena=False)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = False  # reuse trusts stale shape annotations
    # This runs a Shape as soon as it can, so that its tensor is not kept until the end.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    try:
        session = onnxruntime.InferenceSession(
            _serialised(proto, options), options, providers=["CPUExecutionProvider"]
        )
        return dict(zip((each.name for each in proto.graph.output), session.run(None, feed), strict=True))
    except Exception as error:
        raise InputError(
            "ONNX Runtime cannot show the graph's inner tensors", gist(error), hint="--no-optimize"
        ) from error


def open_onnx_file(source: Source) -> OnnxModel:
    return OnnxModel.load(Path(source.name), source.allow_emulated)


def _serialised(proto: onnx.ModelProto, options: onnxruntime.SessionOptions) -> bytes:
    content, folder = for_a_runtime(proto)
    if folder:
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", bytes(folder)
        )
    return content


def _most_per_image(tensors: Iterable[NDArray[Any]]) -> int:
    return max((tensor[0].size for tensor in tensors if tensor.ndim > 2 and tensor.size), default=0)


def session_options(arena: bool = True) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    # Threads left spinning after a run would take cores from the runtime that goes next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if weights.folder.get() or not arena:
        weights.give_memory_back()
        # Any output would keep the whole arena alive, and a pattern takes a run's memory all at once.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    return options
